"""A model's shape, read from its config.json. Plain data, so that the driver and every worker can hold it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vattn.workers.errors import ConfigError
from vattn.workers.models.files import SMALL_FILES, locate, read_json

FAMILIES = {"LlamaForCausalLM": "vattn.workers.models.llama:Llama"}
ROPE_TYPES = ("default", "linear", "llama3")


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
    architectures = raw.get("architectures") or [f"{str(raw.get('model_type')).capitalize()}ForCausalLM"]
    architecture = next((each for each in FAMILIES if each in architectures), None)
    if architecture is None:
        raise ConfigError(f"{name} has the architecture {architectures}; vattn runs {', '.join(FAMILIES)}.")
    if raw.get("quantization_config"):
        raise ConfigError(f"{name} is quantised; vattn loads bfloat16, float16 and float32 weights.")

    from transformers import LlamaConfig

    try:
        parsed: Any = LlamaConfig.from_dict(raw)  # fills in defaults, and reads both spellings of the RoPE settings
    except Exception as error:  # its validation raises many kinds
        raise ConfigError(f"{path} is not a valid Llama config: {' '.join(str(error).split())}") from error
    generation = folder / "generation_config.json"
    eos = [raw.get("eos_token_id"), read_json(generation).get("eos_token_id") if generation.exists() else None]
    config = ModelConfig(
        name=str(folder.resolve()) if folder == Path(name).expanduser() else name,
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
        eos_token_ids=frozenset(
            token for ids in eos for token in (ids if isinstance(ids, list) else [ids]) if isinstance(token, int)
        ),
    )
    _check(config, parsed.hidden_act)
    return config


def _check(config: ModelConfig, activation: str) -> None:
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "layers", "heads", "kv_heads", "max_positions")
    problem = None
    if small := [size for size in sizes if getattr(config, size) < 1]:
        problem = f"no positive {', '.join(small)}"
    elif config.heads % config.kv_heads:
        problem = f"{config.heads} attention heads, which its {config.kv_heads} KV heads do not divide"
    elif activation != "silu":
        problem = f"the activation {activation!r}; only 'silu' is supported"
    elif config.rope["rope_type"] not in ROPE_TYPES:
        problem = f"RoPE of type {config.rope['rope_type']!r}; the supported types are {', '.join(ROPE_TYPES)}"
    if problem:
        raise ConfigError(f"{config.name} has {problem}.")
