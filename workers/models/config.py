"""A model's shape, read from its config.json. Plain data, so that the driver and every worker can hold it."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vattn.workers.errors import ConfigError
from vattn.workers.models.files import SMALL_FILES, locate, read_json

FAMILIES = {"LlamaForCausalLM": "vattn.workers.models.llama:Llama"}
ROPE_TYPES = {  # with the numbers that each needs
    "default": ("rope_theta",),
    "linear": ("rope_theta", "factor"),
    "llama3": ("rope_theta", "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


@dataclass(frozen=True)
class ModelConfig:
    name: str  # a folder, or a name on the Hub
    revision: str | None
    architecture: str
    dtype: str | None
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    rope: dict[str, Any]  # transformers' rope_parameters
    tied_embeddings: bool
    attention_bias: bool
    mlp_bias: bool
    eos_token_ids: frozenset[int]


def read_model_config(name: str, revision: str | None = None) -> ModelConfig:
    folder = locate(name, revision, SMALL_FILES)
    path = folder / "config.json"
    raw = read_json(path)
    if not (raw.get("architectures") or raw.get("model_type")):
        raise ConfigError(f"{path} names neither architectures nor a model_type; vattn runs {', '.join(FAMILIES)}.")
    named = raw.get("architectures") or f"{str(raw['model_type']).capitalize()}ForCausalLM"
    architectures = [str(each) for each in _listed(named)]
    architecture = next((each for each in FAMILIES if each in architectures), None)
    if architecture is None:
        raise ConfigError(f"{name} has the architecture {', '.join(architectures)}; vattn runs {', '.join(FAMILIES)}.")
    if raw.get("quantization_config"):
        raise ConfigError(f"{name} is quantised; vattn loads bfloat16, float16 and float32 weights.")

    from transformers import LlamaConfig

    try:
        parsed: Any = LlamaConfig.from_dict(raw)  # fills in defaults, and reads both spellings of the RoPE settings
    except Exception as error:  # its validation raises many kinds
        raise ConfigError(f"{path} is not a valid Llama config: {' '.join(str(error).split())}") from error
    generation = folder / "generation_config.json"
    eos = _eos_ids(path, raw) | (_eos_ids(generation, read_json(generation)) if generation.exists() else set())
    config = ModelConfig(
        name=str(folder.resolve()) if os.path.isdir(os.path.expanduser(name)) else name,
        revision=revision,
        architecture=architecture,
        dtype=parsed.dtype and str(parsed.dtype).removeprefix("torch."),
        vocab_size=parsed.vocab_size,
        hidden_size=parsed.hidden_size,
        intermediate_size=parsed.intermediate_size,
        layers=parsed.num_hidden_layers,
        heads=parsed.num_attention_heads,
        kv_heads=parsed.num_key_value_heads,
        head_dim=parsed.head_dim,
        max_positions=parsed.max_position_embeddings,
        norm_eps=parsed.rms_norm_eps,
        rope=dict(parsed.rope_parameters),
        tied_embeddings=parsed.tie_word_embeddings,
        attention_bias=parsed.attention_bias,
        mlp_bias=bool(parsed.mlp_bias),
        eos_token_ids=frozenset(token for token in eos if 0 <= token < parsed.vocab_size),
    )
    _check(config, parsed.hidden_act)
    if config.rope["rope_type"] == "linear":  # such a config gives the positions from before the stretch
        return replace(config, max_positions=int(config.max_positions * max(config.rope["factor"], 1)))
    return config


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _eos_ids(path: Path, raw: dict[str, Any]) -> set[int]:
    ids = _listed(raw.get("eos_token_id"))
    if not all(type(token) is int for token in ids):
        raise ConfigError(f"eos_token_id in {path} must be a token id or a list of them, not {raw['eos_token_id']!r}.")
    return set(ids)


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


def _check(config: ModelConfig, activation: str) -> None:
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "layers", "heads", "kv_heads", "max_positions")
    rope, problem = config.rope, None
    if small := [size for size in sizes if getattr(config, size) < 1]:
        problem = f"no positive {', '.join(small)}"
    elif config.heads % config.kv_heads:
        problem = f"{config.heads} attention heads, which its {config.kv_heads} KV heads do not divide"
    elif config.head_dim < 2 or config.head_dim % 2:
        problem = f"a head_dim of {config.head_dim}; RoPE needs a positive, even one"
    elif not _is_positive(config.norm_eps):
        problem = f"an rms_norm_eps of {config.norm_eps}, which must be a positive number"
    elif activation != "silu":
        problem = f"the activation {activation!r}; only 'silu' is supported"
    elif str(rope.get("rope_type")) not in ROPE_TYPES:
        problem = f"RoPE of type {rope.get('rope_type')!r}; the supported types are {', '.join(ROPE_TYPES)}"
    elif lacking := [key for key in ROPE_TYPES[rope["rope_type"]] if not _is_positive(rope.get(key))]:
        problem = f"no positive number for RoPE's {', '.join(lacking)}"
    elif rope["rope_type"] == "llama3" and rope["high_freq_factor"] < rope["low_freq_factor"]:
        problem = "a high_freq_factor below its low_freq_factor"
    elif rope.get("partial_rotary_factor") not in (None, 1):
        problem = "a partial_rotary_factor; only RoPE over the whole head is supported"
    if problem:
        raise ConfigError(f"{config.name} has {problem}.")
