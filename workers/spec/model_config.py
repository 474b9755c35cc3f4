"""A model's shape, read from its config.json. Plain data, so that the driver and every worker can hold it."""

import functools
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from vattn.workers.spec.checks import family_problem, layer_problem, shape_problem
from vattn.workers.spec.config_cache import remembered
from vattn.workers.spec.errors import ConfigError
from vattn.workers.spec.families import FAMILIES, SLIDING, identify, layer_types_of, refusal
from vattn.workers.spec.files import SMALL_FILES, locate, read_json
from vattn.workers.spec.quantization import Fp8Format, read_quantization
from vattn.workers.spec.remote_code import own_architecture, own_config

SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings")


@dataclass(frozen=True)
class Mixture:
    experts: int
    chosen: int  # for each token
    renormalised: bool  # so that the shares of those add up to one
    intermediate_size: int
    layers: frozenset[int]  # the others have a plain MLP


@dataclass(frozen=True)
class ModelConfig:
    name: str  # a folder, or a name on the Hub
    revision: str | None
    architecture: str
    dtype: str | None
    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    ropes: tuple[dict[str, Any], ...]  # for each layer, transformers' rope_parameters
    windows: tuple[int | None, ...]  # for each layer, how many tokens a query sees, its own included; None for all
    eos_token_ids: frozenset[int]
    own_code: bool = False  # it runs on code that came with it, which the user trusts
    # Only the families read the rest.
    fp8: Fp8Format | None = None  # of the checkpoint
    intermediate_size: int = 0
    norm_eps: float = 0
    attention_scalar: float = 0  # scores are divided by its root
    mixture: Mixture | None = None
    tied_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False

    @property
    def general(self) -> bool:
        """It is of no family here, and transformers' code runs it."""
        return self.architecture not in FAMILIES


def read_model_config(name: str, revision: str | None = None, trust_remote_code: bool = False) -> ModelConfig:
    folder = locate(name, revision, SMALL_FILES)
    path = folder / "config.json"
    raw = read_json(path)
    own = own_architecture(name, raw, trust_remote_code)
    architecture, model_type = (own, "") if own else identify(name, raw)
    generation = folder / "generation_config.json"
    eos = _eos_ids(path, raw) | (_eos_ids(generation, read_json(generation)) if generation.exists() else set())
    parse = functools.partial(_parse, name, revision, path, raw, architecture, model_type, own)
    config = parse() if own else _revived(remembered(raw, lambda: asdict(parse())))
    return replace(
        config,
        name=str(folder.resolve()) if os.path.isdir(os.path.expanduser(name)) else name,
        revision=revision,
        eos_token_ids=frozenset(token for token in eos if 0 <= token < config.vocab_size),
    )


def _revived(plain: dict[str, Any]) -> ModelConfig:
    """From JSON's types."""
    fp8, mixture = plain["fp8"], plain["mixture"]
    plain |= {name: tuple(plain[name]) for name in ("ropes", "windows")}
    plain["fp8"] = fp8 and Fp8Format(fp8["block"] and tuple(fp8["block"]))
    plain["mixture"] = mixture and Mixture(**mixture | {"layers": frozenset(mixture["layers"])})
    return ModelConfig(**plain)


def _parse(
    name: str,
    revision: str | None,
    path: Path,
    raw: dict[str, Any],
    architecture: str,
    model_type: str,
    own: str | None,
) -> ModelConfig:
    fp8 = read_quantization(name, raw)

    from transformers import CONFIG_MAPPING

    kind: Any = None if own else CONFIG_MAPPING[model_type]
    try:
        # This fills in defaults, and reads both spellings of the RoPE settings.
        whole = own_config(name, revision) if own else kind.from_dict(raw)
    except Exception as error:  # its validation raises many kinds
        title = own or kind.__name__.removesuffix("Config")
        raise ConfigError(f"{path} is not a valid {title} config: {' '.join(str(error).split())}") from error
    parsed, family = whole.get_text_config(), FAMILIES.get(architecture)
    if lacking := [key for key in SIZES if not isinstance(getattr(parsed, key, None), int)]:
        raise refusal(name, f"no {', '.join(lacking)} in its config")
    layer_types, head_dim = layer_types_of(parsed), getattr(parsed, "head_dim", None)
    if head_dim is None:
        head_dim = parsed.hidden_size // max(parsed.num_attention_heads, 1)
    config = ModelConfig(
        name=name,
        revision=revision,
        architecture=architecture,
        own_code=bool(own),
        dtype=whole.dtype and str(whole.dtype).removeprefix("torch."),
        vocab_size=parsed.vocab_size,
        hidden_size=parsed.hidden_size,
        layers=parsed.num_hidden_layers,
        heads=parsed.num_attention_heads,
        head_dim=head_dim,
        windows=tuple(parsed.sliding_window if each == SLIDING else None for each in layer_types),
        eos_token_ids=frozenset(),
        fp8=fp8,
        **(_family_fields(parsed, head_dim) if family else _general_fields(parsed)),
    )
    if not family and (problem := layer_problem(parsed) or shape_problem(config)):
        raise refusal(name, problem)
    if family and (problem := shape_problem(config) or layer_problem(parsed) or family_problem(config, parsed)):
        raise ConfigError(f"{config.name} has {problem}.")
    return replace(config, max_positions=_stretched_positions(config)) if family else config


def _family_fields(parsed: Any, head_dim: int) -> dict[str, Any]:
    ropes = parsed.rope_parameters
    return {
        "kv_heads": parsed.num_key_value_heads,
        "max_positions": parsed.max_position_embeddings,
        "ropes": tuple(dict(ropes.get(each, ropes)) for each in layer_types_of(parsed)),
        "intermediate_size": parsed.intermediate_size,
        "norm_eps": parsed.rms_norm_eps,
        "attention_scalar": getattr(parsed, "query_pre_attn_scalar", head_dim),
        "mixture": _mixture(parsed),
        "tied_embeddings": parsed.tie_word_embeddings,
        "attention_bias": bool(getattr(parsed, "attention_bias", False)),
        "mlp_bias": bool(getattr(parsed, "mlp_bias", False)),
    }


def _general_fields(parsed: Any) -> dict[str, Any]:
    rope, positions = getattr(parsed, "rope_parameters", None) or {}, parsed.max_position_embeddings
    if rope.get("rope_type") == "longrope":  # past this it changes its waves for the whole batch, cached or not
        positions = rope.get("original_max_position_embeddings", positions)
    return {
        "kv_heads": getattr(parsed, "num_key_value_heads", None) or parsed.num_attention_heads,
        "max_positions": positions,
        "ropes": ({"rope_type": "none"},) * parsed.num_hidden_layers,  # the model's own code sees to positions
    }


def _mixture(parsed: Any) -> Mixture | None:
    layers = frozenset(range(parsed.num_hidden_layers))
    if type(parsed).model_type == "mixtral":
        return Mixture(parsed.num_local_experts, parsed.num_experts_per_tok, True, parsed.intermediate_size, layers)
    if type(parsed).model_type == "qwen3_moe":
        step = max(parsed.decoder_sparse_step, 1)
        layers = frozenset(layer for layer in layers - set(parsed.mlp_only_layers) if (layer + 1) % step == 0)
        chosen, inner = parsed.num_experts_per_tok, parsed.moe_intermediate_size
        return Mixture(parsed.num_experts, chosen, parsed.norm_topk_prob, inner, layers)
    return None


def _stretched_positions(config: ModelConfig) -> int:
    """Many configs give the positions from before RoPE's stretch. Gemma's gives those after it."""
    rope = config.ropes[0]
    if rope["rope_type"] == "yarn":
        return max(config.max_positions, int(rope["original_max_position_embeddings"] * rope["factor"]))
    if rope["rope_type"] == "linear" and not config.architecture.startswith("Gemma"):
        return int(config.max_positions * max(rope["factor"], 1))
    return config.max_positions


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _eos_ids(path: Path, raw: dict[str, Any]) -> set[int]:
    ids = _listed(raw.get("eos_token_id"))
    if not all(type(token) is int for token in ids):
        raise ConfigError(f"eos_token_id in {path} must be a token id or a list of them, not {raw['eos_token_id']!r}.")
    return set(ids)
