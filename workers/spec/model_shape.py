"""What config.json says of a model, as plain data that the driver and every worker can hold."""

from dataclasses import dataclass, field
from typing import Any

from vattn.workers.spec.families import FAMILIES
from vattn.workers.spec.quantization import Quantization

Rope = dict[str, Any]  # transformers' rope_parameters, whose keys depend on their rope_type


def rotary_dim(rope: Rope, head_dim: int) -> int:
    """How many of a head's first dimensions RoPE rotates."""
    return int(head_dim * (rope.get("partial_rotary_factor") or 1))


@dataclass(frozen=True)
class MoeShape:
    experts: int
    top_k: int  # the experts that each token goes to
    renormalize: bool  # whether the router's weights for those are scaled to add up to one
    intermediate_size: int
    layers: frozenset[int]  # the other layers have a plain MLP
    shared_size: int | None = None  # the intermediate size of an expert that every token goes to, if there is one
    # The rest is for DeepSeek's routing.
    groups: int = 1  # of consecutive experts
    top_groups: int = 1  # the groups that a token's experts are chosen from
    scale: float = 1  # multiplies the chosen experts' weights


@dataclass(frozen=True)
class DeltaShape:
    """Gated DeltaNet layers, which keep a state of a fixed size in place of K and V."""

    key_heads: int  # of the queries too
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int  # in tokens
    layers: frozenset[int]  # the other layers have attention

    @property
    def conv_channels(self) -> int:
        """The convolution runs over Q, K and V."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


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
    delta: DeltaShape | None = None
    tied_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    settings: dict[str, Any] = field(default_factory=dict)  # those that `Family.settings` names

    @property
    def runs_on_transformers(self) -> bool:
        """Whether the model has no family here, and so falls back to transformers' own code."""
        return self.architecture not in FAMILIES
