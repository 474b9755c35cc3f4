"""What config.json says of a model, as plain data that the driver and every worker can hold."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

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


@dataclass(frozen=True)
class LatentShape:
    """Multi-head latent attention. The model's `head_dim` is then only the part of a key that RoPE rotates."""

    q_rank: int | None  # None if the queries come from one matrix
    kv_rank: int  # the size of the latent vector
    plain_dim: int  # the part of a head's key that RoPE does not rotate
    value_dim: int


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
    latent: LatentShape | None = None
    full_heads: tuple[
        int, ...
    ] = ()  # `kv_heads` and `head_dim` of the layers without a window, if those have their own
    shared_layers: int = 0  # this many last layers have no cache, and read that of an earlier one
    adjusts_scores: bool = False  # its attention has capped scores or sinks
    tied_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    settings: dict[str, Any] = field(default_factory=dict)  # those that `Family.settings` names

    @property
    def cached_layers(self) -> int:
        return self.layers - self.shared_layers

    def cache_owner(self, layer: int) -> int:
        """The layer whose cache this one reads: itself, or the last with a cache and the same window."""
        return max(n for n in range(min(layer + 1, self.cached_layers)) if self.windows[n] == self.windows[layer])

    def at_layer(self, layer: int) -> Self:
        """This shape, with that layer's `kv_heads` and `head_dim`."""
        if self.full_heads and self.windows[layer] is None:
            return replace(self, kv_heads=self.full_heads[0], head_dim=self.full_heads[1])
        return self

    @property
    def overflows_float16(self) -> bool:
        return self.architecture.startswith(("Gemma2", "Gemma3", "Gemma4"))

    @property
    def runs_on_transformers(self) -> bool:
        """Whether the model has no family here, and so falls back to transformers' own code."""
        return self.architecture not in FAMILIES
