"""The models and the servers that benchmarks/fuzz.py sends its cases to."""

import contextlib
import json
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.fuzz_cases import Names
from benchmarks.setups import CONTEXT, SETUPS, Setup, save_setup
from tests.families import save_family
from tests.pooling import models as pooling_models
from tests.text_models import save_byte_level

HANG_SECONDS = 120
STARTED = re.compile(r"(http://\S+), and gRPC at (\S+)\.\n.*Only this machine can connect.*\n")
EXPECTED_LOG_LINE = re.compile(r"Ignoring the unknown request field|^vattn: [\d.]+ [A-Z]+ [\w/.{}]+ \d+ [\d.]+ s$")
ONE_TIME_NOTICE = re.compile(r"has no format for tool calls|A tool's result has \w+ content")
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SERVERS = [*SETUPS, "several"]


@dataclass(frozen=True)
class Server:
    generating: dict[str, Setup]  # by served name
    pooling: dict[str, Setup] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # the server's own

    @property
    def adapters(self) -> dict[str, str]:
        """Their folders, by name."""
        return {each.lora_name: str(each.lora_path) for setup in self.generating.values() for each in setup.adapters}

    @property
    def names(self) -> Names:
        take_images = any(setup.image_token for setup in self.generating.values())
        return Names([*self.generating, *self.adapters], [*self.pooling], take_images)


def save_server(name: str | None, folder: Path) -> Server:
    """One of SERVERS, or without a name, a plain Llama's."""
    if name == "several":
        return _several_models(folder)
    return Server({"first": save_setup(name, folder) if name else Setup(save_model(folder), {"device": "cpu"})})


def _several_models(folder: Path) -> Server:
    """Two setups, a hybrid that embeds and a cross-encoder, of which not all can be awake or in host memory at once."""
    generating = {name: save_setup(name, folder / name) for name in ("hybrid-lora", "window-draft")}
    for setup in generating.values():  # Workers in the server's own process start sooner.
        setup.settings.update(distributed_executor_backend="uni", data_parallel_size=1, keep_memory_on_restart=False)
    embedder, reranker = folder / "embedder", folder / "reranker"
    for each in embedder, reranker:
        each.mkdir()
        sizes = {"vocab_size": save_byte_level(each).get_vocab_size(), "max_position_embeddings": CONTEXT}
    save_family(embedder, "qwen3_5_text", is_matryoshka=True, **sizes)
    pooling_models.save_model(reranker, "bert", "AutoModelForSequenceClassification", **sizes)
    common = {"device": "cpu", "max_num_batched_tokens": CONTEXT}
    pooling = {
        "embedder": Setup(str(embedder), common | {"runner": "pooling"}),
        "reranker": Setup(str(reranker), common),
    }
    return Server(
        generating, pooling, {"max_awake_weights": "6MiB", "max_host_weights": "4MiB", "model_turn_seconds": 0.05}
    )


def save_model(folder: Path) -> str:
    """One layer, a token for each byte, and a chat template."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    pieces = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    whole = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=special[-1], chat_template=TEMPLATE)
    whole.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(pieces), max_position_embeddings=768, initializer_range=0.2, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


@contextlib.contextmanager
def serving(served: Server, folder: Path) -> Iterator[tuple[str, str]]:
    """The HTTP and gRPC addresses of a server, which must exit cleanly and log only what is expected of it."""
    models = [
        {"model": setup.model, "served_model_name": name, **setup.settings}
        for name, setup in (served.generating | served.pooling).items()
    ]
    settings = served.settings | {"allow_runtime_lora_updating": bool(served.adapters), "models": models}
    config, log = folder / "server.yaml", folder / "log"
    config.write_text(json.dumps(settings))
    command = [sys.executable, "-m", "vattn", "serve", "--config", str(config), "--port", "0", "--grpc-port", "0"]
    with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out) as server:
        try:
            while not (found := STARTED.search(log.read_text())):
                assert server.poll() is None, log.read_text()
                time.sleep(0.1)
            yield found[1], found[2]
            lines = Counter(log.read_text()[found.end() :].splitlines())
            lines -= Counter(set(filter(ONE_TIME_NOTICE.search, lines)))
            assert not (odd := [line for line in lines if not EXPECTED_LOG_LINE.search(line)]), odd
            server.terminate()
            assert server.wait(HANG_SECONDS) == 0
        except BaseException:
            print(log.read_text(), file=sys.stderr)
            raise
        finally:
            server.kill()
