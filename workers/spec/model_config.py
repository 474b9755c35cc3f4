"""Finds a model and reads its config files."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from vattn.workers.spec.config_cache import cached_shape
from vattn.workers.spec.errors import ConfigError
from vattn.workers.spec.files import SMALL_FILES, Json, locate, read_json, read_optional_json
from vattn.workers.spec.model_shape import ModelShape
from vattn.workers.spec.overrides import with_overrides
from vattn.workers.spec.parsing import parse_shape
from vattn.workers.spec.pooling.config import PoolingConfig, PoolingSettings, read_pooling_config
from vattn.workers.spec.pooling.encoders import EncoderShape, read_encoder
from vattn.workers.spec.quantization import with_quantization_file
from vattn.workers.spec.remote_code import remote_architecture
from vattn.workers.spec.vision import VisionConfig, VisionSettings, read_vision_config


@dataclass(frozen=True, kw_only=True)
class ModelConfig(ModelShape):
    name: str  # a folder, or a name on the Hub
    revision: str | None
    eos_token_ids: frozenset[int]
    config_json: Json | None = field(default=None, compare=False, repr=False)  # with the user's overrides
    generation_config_json: Json = field(default_factory=dict, compare=False, repr=False)
    pooling: PoolingConfig | None = None  # None for a model that generates
    encoder: EncoderShape | None = None  # None for a decoder
    vision: VisionConfig | None = None  # None if it takes no images

    @property
    def runs_on_transformers(self) -> bool:
        return not self.encoder and super().runs_on_transformers

    @property
    def default_max_model_len(self) -> int:
        return self.pooling.max_length if self.pooling else self.max_positions

    @property
    def can_skip_prefix(self) -> bool:
        """Whether a cached prefix saves work. A mean needs every token's hidden state, which no cache has."""
        return not self.encoder and (not self.pooling or self.pooling.pooling_type == "LAST")


def read_model_config(
    name: str,
    revision: str | None = None,
    trust_remote_code: bool = False,
    overrides: Json | None = None,
    pooling: PoolingSettings | None = None,
    vision: VisionSettings | None = None,
) -> ModelConfig:
    folder = locate(name, revision, SMALL_FILES)
    path, generation = folder / "config.json", folder / "generation_config.json"
    raw = with_overrides(with_quantization_file(folder, read_json(path)), overrides or {})
    encoder = None
    if found := read_encoder(name, raw):
        shape, encoder = found
    elif remote := remote_architecture(name, raw, trust_remote_code):
        shape = parse_shape(name, revision, path, raw, remote)  # never cached, since the model's code may change
    else:
        shape = cached_shape(raw, lambda: parse_shape(name, revision, path, raw, None))
    raw_generation = read_optional_json(generation)
    nested = raw.get("text_config") if raw.get("eos_token_id") is None else None  # as in a multimodal model
    eos = _eos_ids(path, nested if isinstance(nested, dict) else raw) | _eos_ids(generation, raw_generation)
    pools = read_pooling_config(name, revision, folder, raw, shape, bool(encoder), pooling or PoolingSettings())
    return ModelConfig(
        **vars(shape),
        name=str(folder.resolve()) if os.path.isdir(os.path.expanduser(name)) else name,
        revision=revision,
        config_json=raw,
        pooling=pools,
        vision=None if pools else read_vision_config(folder, raw, shape.architecture, vision or VisionSettings()),
        encoder=encoder,
        generation_config_json=raw_generation,
        eos_token_ids=frozenset(token for token in eos if 0 <= token < shape.vocab_size),
    )


def _eos_ids(path: Path, raw: Json) -> set[int]:
    given = raw.get("eos_token_id")
    ids = given if isinstance(given, list) else [] if given is None else [given]
    if not all(type(token) is int for token in ids):
        raise ConfigError(f"eos_token_id in {path} must be a token id or a list of them, not {given!r}.")
    return set(ids)
