"""Small random models with many features on at once, for the soak, the fuzzer and the kill benchmark.

The engine refuses LoRA with speculation, and pipeline stages with images or kept memory. So no one setup has them all.
Each is in float32, where an output can be checked closely.
"""

import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tests import families
from tests.images import models as image_models
from tests.lora.support import save_adapter
from tests.text_models import change_json, save_byte_level
from tests.workers.speculation.heads import Mtp
from tests.workers.speculation.support import disturbed
from vattn import LoRARequest

CONTEXT = 768
GEMMA_IMAGE_TOKEN = 256 + image_models.SPECIAL.index("<start_of_image>")
PICTURES = [image_models.picture(20 + 9 * seed, 60 - 7 * seed, seed) for seed in range(6)]
PICTURE_TOKENS = 40  # None of them takes more.
# With only two tokens to choose from, even a random drafter is often right.
TWO_TOKENS: dict[str, Any] = {"temperature": 5, "logit_bias": {5: 100, 6: 100}}
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}[assistant]"


@dataclass(frozen=True)
class Setup:
    model: str
    settings: dict[str, Any]  # the engine's
    adapters: list[LoRARequest] = field(default_factory=list)
    image_token: int | None = None  # A prompt has it once for each of its images.
    vocabulary: int = 256  # Prompts are drawn from these tokens, none of which stands for an image.

    def prompt(self, tokens: list[int]) -> list[int] | dict[str, Any]:
        """What the engine takes for token ids among which some are a `picture_marker`."""
        if not (pictures := [PICTURES[token] for token in tokens if token < 0]):
            return tokens
        token_ids = [self.image_token if token < 0 else token for token in tokens]
        return {"prompt_token_ids": token_ids, "multi_modal_data": {"image": pictures}}

    def as_prompt(self, output: list[int]) -> list[int]:
        """An output up to any image token in it, for which a prompt would need an image."""
        return list(itertools.takewhile(lambda token: token != self.image_token, output))


def picture_marker(rng: random.Random) -> int:
    """A negative number, which stands for one of the pictures in a list of token ids."""
    return rng.randrange(-len(PICTURES), 0)


def _with_vision(folder: Path, model_type: str) -> str:
    model = image_models.save_model(folder, model_type, max_position_embeddings=CONTEXT)
    change_json(folder / "tokenizer_config.json", eos_token="<end_of_utterance>")  # A grammar needs one.
    return model


def _text_only(folder: Path, model_type: str) -> str:
    folder.mkdir(parents=True)
    size = save_byte_level(folder).get_vocab_size()
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return families.save_family(folder, model_type, vocab_size=size, max_position_embeddings=CONTEXT)


def _speculation(method: str, **more: object) -> dict[str, Any]:
    return {"speculative_config": {"method": method, "num_speculative_tokens": 3, **more}}


def hybrid_mtp(folder: Path) -> Setup:
    """Qwen3.5 with experts, images, an MTP head, offloading and kept memory."""
    from transformers import AutoConfig

    model = _with_vision(folder / "model", "qwen3_5_moe")
    Mtp(SimpleNamespace(config=AutoConfig.from_pretrained(model).text_config), model).save()
    settings = _speculation("mtp", adaptive=False) | {"kv_offloading_size": "4MiB", "keep_memory_on_restart": True}
    return Setup(model, settings, image_token=image_models.IMAGE_TOKEN)


def hybrid_lora(folder: Path) -> Setup:
    """Qwen3.5 with images, more adapters than fit the device, two data-parallel replicas and kept memory."""
    from transformers import AutoModelForImageTextToText

    base = AutoModelForImageTextToText.from_pretrained(model := _with_vision(folder / "model", "qwen3_5"))
    targets = ("q_proj", "v_proj", "in_proj_qkv", "out_proj", "down_proj")
    adapters = [save_adapter(folder / f"adapter{seed}", base, seed, 2 << seed, targets)[0] for seed in range(3)]
    settings = {"enable_lora": True, "max_loras": 2, "data_parallel_size": 2, "keep_memory_on_restart": True}
    settings["kv_cache_memory"] = "1MiB"  # Each replica has half of the load.
    settings["lora_modules"] = [f"{each.lora_name}={each.lora_path}" for each in adapters]
    return Setup(model, settings, adapters, image_models.IMAGE_TOKEN)


def window_draft(folder: Path) -> Setup:
    """Gemma 3 with sliding windows, images, a draft model that the engine turns on and off, and kept memory."""
    model = _with_vision(folder / "model", "gemma3")
    settings = _speculation("draft_model", model=disturbed(model, folder / "draft"))
    return Setup(model, settings | {"keep_memory_on_restart": True}, image_token=GEMMA_IMAGE_TOKEN)


def stages_ngram(folder: Path) -> Setup:
    """gpt-oss with sliding windows and experts, in two pipeline stages, with n-gram drafts and offloading."""
    settings = _speculation("ngram", adaptive=False) | {"pipeline_parallel_size": 2, "kv_offloading_size": "4MiB"}
    return Setup(_text_only(folder / "model", "gpt_oss"), settings)


SETUPS: dict[str, Callable[[Path], Setup]] = {
    "hybrid-mtp": hybrid_mtp,
    "hybrid-lora": hybrid_lora,
    "window-draft": window_draft,
    "stages-ngram": stages_ngram,
}
# The pool holds only a few of the longest requests, so that some are preempted and cached prefixes are evicted.
COMMON: dict[str, Any] = {"device": "cpu", "dtype": "float32", "distributed_executor_backend": "mp"}
COMMON |= {"page_size": 4096, "kv_cache_memory": "3MiB", "max_model_len": CONTEXT, "max_num_batched_tokens": 192}


def save_setup(name: str, folder: Path) -> Setup:
    setup = SETUPS[name](folder)
    return replace(setup, settings=COMMON | setup.settings)
