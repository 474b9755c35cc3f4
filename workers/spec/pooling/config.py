"""Decides whether a model pools and how, from the user's settings, its sentence-transformers files and its config."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from vattn.workers.spec.errors import ConfigError
from vattn.workers.spec.files import Json, read_optional_json
from vattn.workers.spec.model_shape import ModelShape
from vattn.workers.spec.pooling import sentence_transformers as st
from vattn.workers.spec.pooling.encoders import CLASSIFIER

POOLER_KEYS = ("pooling_type", "use_activation", "dimensions")
OTHER_SPELLINGS = {"seq_pooling_type": "pooling_type", "normalize": "use_activation"}


class PoolingSettings(NamedTuple):
    """The engine's settings of the same names."""

    runner: str = "auto"
    convert: str = "auto"
    pooler_config: Json | None = None


@dataclass(frozen=True, kw_only=True)
class PoolingConfig:
    pooling_type: str  # CLS, MEAN or LAST
    is_cross_encoder: bool  # It scores a pair of texts, and gives no embedding.
    # The activation is an embedding's normalisation, or what `has_sigmoid` says for a score. A request may choose.
    use_activation: bool
    has_sigmoid: bool
    dimensions: int  # of an embedding, unless a request asks for fewer
    allowed_dimensions: range | tuple[int, ...]
    max_length: int  # the default of --max-model-len
    lower_case: bool
    prompt: str  # It goes before every text.


def read_pooling_config(
    name: str,
    revision: str | None,
    folder: Path,
    raw: Json,
    shape: ModelShape,
    is_encoder: bool,
    settings: PoolingSettings,
) -> PoolingConfig | None:
    """None if the model is to generate."""
    if not _pools(name, folder, is_encoder, settings):
        return None
    if isinstance(classes := raw.get("auto_map"), dict) and "AutoModel" in classes:
        raise ConfigError(
            f"{name} computes its embeddings with its own Python code ({classes['AutoModel']}), which vattn cannot "
            f"run. If that is a plain {shape.architecture}, pass --hf-overrides '{{\"auto_map\": null}}'."
        )
    if not is_encoder and raw.get("is_causal") is False:
        raise ConfigError(f"{name} is a decoder whose attention is not causal (is_causal), which vattn cannot run.")
    saved, given = st.read_saved(name, revision, folder), _checked_pooler_config(settings.pooler_config or {})
    is_cross_encoder = shape.architecture.endswith(CLASSIFIER) and saved.pooling is None and settings.convert != "embed"
    pooling_type = given.get("pooling_type") or ("CLS" if is_encoder else "LAST")
    if saved.pooling is not None and "pooling_type" not in given:
        pooling_type = st.pooling_type(name, saved.pooling)
    if pooling_type == "CLS" and not is_encoder:
        raise ConfigError(f"{name} is a decoder, whose first token sees no other. Its pooling_type cannot be CLS.")
    if is_cross_encoder:
        _check_cross_encoder(name, raw, pooling_type, given)
    dimensions, allowed = _dimensions(name, raw, shape.hidden_size, given, saved)
    return PoolingConfig(
        pooling_type=pooling_type,
        is_cross_encoder=is_cross_encoder,
        use_activation=given.get("use_activation", saved.pooling is None or saved.normalizes),
        has_sigmoid=is_cross_encoder and st.score_activation(name, saved, raw) == "Sigmoid",
        dimensions=1 if is_cross_encoder else dimensions,
        allowed_dimensions=allowed,
        max_length=_max_length(name, folder, saved, shape.max_positions),
        lower_case=bool(saved.transformer.get("do_lower_case")),
        prompt=st.default_prompt(name, saved),
    )


def _pools(name: str, folder: Path, is_encoder: bool, settings: PoolingSettings) -> bool:
    if settings.runner == "generate" and is_encoder:
        raise ConfigError(f"{name} is an encoder, which cannot generate. Leave out --runner generate.")
    if settings.runner == "generate" and settings.convert == "embed":
        raise ConfigError("--convert embed cannot go with --runner generate.")
    pools = settings.runner == "pooling" or settings.convert == "embed" or is_encoder
    if not pools and settings.runner == "auto":
        pools = any(module.kind == "Pooling" for module in st.read_modules(folder))
    if settings.pooler_config and not pools:
        raise ConfigError(f"--pooler-config is for a pooling model, and {name} would generate. Add --runner pooling.")
    return pools


def _checked_pooler_config(pooler_config: Json) -> Json:
    given = {OTHER_SPELLINGS.get(key, key): value for key, value in pooler_config.items() if value is not None}
    if others := given.keys() - POOLER_KEYS:
        raise ConfigError(f"--pooler-config takes {', '.join(POOLER_KEYS)}, and not {', '.join(sorted(others))}.")
    if given.get("pooling_type", "CLS") not in st.POOLING_TYPES.values():
        raise ConfigError(f"pooling_type in --pooler-config must be CLS, MEAN or LAST, not {given['pooling_type']!r}.")
    if not isinstance(given.get("use_activation", True), bool):
        raise ConfigError(f"use_activation in --pooler-config must be true or false, not {given['use_activation']!r}.")
    return given


def _check_cross_encoder(name: str, raw: Json, pooling_type: str, given: Json) -> None:
    labels = len(raw["id2label"]) if isinstance(raw.get("id2label"), dict) else raw.get("num_labels", 2)
    if labels != 1:
        raise ConfigError(f"{name} is a classifier with {labels} labels. vattn runs only those that give one score.")
    if pooling_type != "CLS" or "dimensions" in given:
        raise ConfigError(f"{name} is a cross-encoder, so --pooler-config can set only use_activation.")


def _dimensions(name: str, raw: Json, width: int, given: Json, saved: st.Saved) -> tuple[int, range | tuple[int, ...]]:
    """The default, and those that a request may ask for. Only a Matryoshka model's embeddings can be cut short."""
    default: Any = given.get("dimensions", saved.model.get("truncate_dim") or width)
    listed = raw.get("matryoshka_dimensions") or []
    if not isinstance(listed, list) or not all(type(each) is int and 0 < each <= width for each in [default, *listed]):
        raise ConfigError(
            f"The embeddings of {name} have {width} dimensions. So dimensions ({default!r}), and each in the list "
            f"matryoshka_dimensions ({listed!r}), must be a whole number from 1 to {width}."
        )
    if raw.get("is_matryoshka") and not listed:
        return default, range(1, width + 1)
    return default, tuple(sorted({*listed, default, width}))


def _max_length(name: str, folder: Path, saved: st.Saved, max_positions: int) -> int:
    length = saved.transformer.get("max_seq_length")
    if length is None:
        length = read_optional_json(folder / "tokenizer_config.json").get("model_max_length") or max_positions
    if type(length) not in (int, float) or not length >= 1:
        raise ConfigError(f"{name} has a max_seq_length or model_max_length of {length!r}, which is no length.")
    return int(min(length, max_positions))
