"""What config.json says of a model, as plain data that the driver and every worker can hold."""

from dataclasses import dataclass
from typing import Any

from vattn.workers.spec.families import FAMILIES
from vattn.workers.spec.quantization import Quantization

Rope = dict[str, Any]  # transformers' rope_parameters, whose keys depend on their rope_type


@dataclass(frozen=True)
class MoeShape:
    experts: int
    top_k: int  # the experts that each token goes to
    renormalize: bool  # whether the router's weights for those are scaled to add up to one
    intermediate_size: int
    layers: frozenset[int]  # the other layers have a plain MLP


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    architecture: str
    dtype: str | None
    quantization: Quantization | None = None  # of the checkpoint
    vocab_size: int
    hidden_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    ropes: tuple[Rope, ...]  # for each layer
    windows: tuple[int | None, ...]  # for each layer, how many tokens a query sees, its own included; None for all
    remote_code: bool = False  # the model runs on code that came with it, which the user trusts
    # The Transformers fallback leaves the rest at their defaults.
    intermediate_size: int = 0
    norm_eps: float = 0
    attention_scalar: float = 0  # attention scores are divided by its square root
    moe: MoeShape | None = None
    tied_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False

    @property
    def runs_on_transformers(self) -> bool:
        """Whether the model has no family here, and so falls back to transformers' own code."""
        return self.architecture not in FAMILIES
