"""The model and the heavy clients of benchmarks/heavy_clients.py. Each case is a function of the scale, 1 or 10."""

import json
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from benchmarks.servers import write_tokenizer
from vattn.protos.v1 import inference_pb2 as pb

VOCAB_SIZE, MAX_NUM_SEQS = 2000, 128
# A token takes 1 KiB of cache, so the pool holds 16,384 tokens.
ENGINE = {"device": "cpu", "kv_cache_memory": "16MiB", "max_model_len": 16000, "max_num_seqs": MAX_NUM_SEQS}

Call = tuple[str, dict[str, Any]]  # An HTTP route and its body.
COMPLETIONS = "/v1/completions"
LIGHT: Call = COMPLETIONS, {"prompt": [[5, 6, 7]], "max_tokens": 2, "ignore_eos": True}
TOKENIZE: Call = "/tokenize", {"prompt": "Hello"}
SCORING = {"max_tokens": 1, "echo": True, "logprobs": 20}
_rng = random.Random(0)


class Case(NamedTuple):
    heavy: Sequence[Call]  # These are sent all at once.
    seconds: float  # After this long, those that have not been answered disconnect.
    running_first: Sequence[Call] = ()  # These are generating before the heavy calls are sent.
    queued_requests: int = 0  # The seconds count from when this many requests wait in the engine.

    @property
    def sleeps(self) -> bool:
        return self.heavy[0][0] == "/sleep"


class Message(NamedTuple):
    path: str  # An HTTP route or a gRPC method.
    data: bytes | None = None


def save_model(folder: str) -> str:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=VOCAB_SIZE, max_position_embeddings=16384, **sizes)).save_pretrained(folder)
    return write_tokenizer(folder, VOCAB_SIZE)


def completion(num_prompts: int, length: int, **fields: Any) -> Call:
    """The prompts differ from their first tokens on, so the prefix cache does not help."""
    rest = _rng.choices(range(VOCAB_SIZE), k=length - 3)
    return COMPLETIONS, {"prompt": [_rng.choices(range(VOCAB_SIZE), k=3) + rest for _ in range(num_prompts)], **fields}


def endless(length: int, **fields: Any) -> Call:
    return completion(1, length, max_tokens=10_000, ignore_eos=True, **fields)


def large_schemas(scale: int) -> Case:
    """Each has about 680 KB, and no two are the same. They are sent as text, which the client makes faster."""

    def record(properties: dict[str, Any]) -> dict[str, Any]:
        return {"type": "object", "properties": properties, "required": list(properties)}

    fields = record({f"property_{number:05}": {"type": "string", "minLength": 1} for number in range(100)})
    text = json.dumps(record({f"group_{number}": fields for number in range(94)}))
    schemas = (text.replace("group_0", f"group_{_rng.random()}") for _ in range(24 * scale))
    return Case([completion(1, 8, max_tokens=2, structured_outputs={"json": schema}) for schema in schemas], 4)


CASES: dict[str, Callable[[int], Case]] = {
    # A 7 KB call whose response has 100 MB over HTTP.
    "many_echoes": lambda scale: Case([completion(1, 1000, n=160, **SCORING) for _ in range(scale)], 6),
    # The same response from different prompts, as lm-eval asks for it.
    "scored_batch": lambda scale: Case([completion(160, 1000, **SCORING) for _ in range(scale)], 3),
    # Over --max-response-size. gRPC does not repeat the prompt in each choice, so it runs this.
    "huge_response": lambda scale: Case([completion(1, 2000, n=1024, **SCORING) for _ in range(scale)], 1.5),
    "sleep_calls": lambda scale: Case([("/sleep", {})] * 6 * scale, 1, running_first=[endless(8)]),
    "large_schemas": large_schemas,
    # A quarter of the pool is in use, and each of these prompts needs more than the rest.
    "waiting_for_memory": lambda scale: Case(
        [completion(1, 13_000, max_tokens=1) for _ in range(scale)], 1.5, running_first=[endless(4096)]
    ),
    "every_sequence": lambda scale: Case([endless(8, n=MAX_NUM_SEQS) for _ in range(scale)], 1.5),
    "long_prompts_in_one_call": lambda scale: Case(
        [completion(100 * scale, 4000, max_tokens=1)], 1.5, queued_requests=10
    ),
    "long_prompts_in_many_calls": lambda scale: Case(
        [completion(1, 4000, max_tokens=1) for _ in range(100 * scale)], 1.5, queued_requests=10
    ),
}


def encode(calls: Sequence[Call], uses_grpc: bool) -> list[Message]:
    return [_as_grpc(*call) if uses_grpc and call[0] != "/sleep" else _as_http(*call) for call in calls]


def _as_http(path: str, body: dict[str, Any]) -> Message:
    return Message(path, json.dumps(body).encode())


def _as_grpc(path: str, body: dict[str, Any]) -> Message:
    if path == "/tokenize":
        return Message("/vattn.v1.Inference/Tokenize", pb.TokenizeRequest(text=body["prompt"]).SerializeToString())
    params = dict(body)
    prompts = [{"token_ids": {"ids": ids}} for ids in params.pop("prompt")]
    if params.pop("echo", False):
        params["prompt_logprobs"] = params["logprobs"]
    request = pb.GenerateRequest(prompts=prompts, sampling_params=params)
    return Message("/vattn.v1.Inference/Generate", request.SerializeToString())
