"""The parts that the families' blocks are made of, each loaded as one rank's slice."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from vattn.workers.checkpoint.weights import Weights
from vattn.workers.kernels.dispatch import kernels_for
from vattn.workers.layers.linear import Linear, RmsNorm, split_inputs, split_outputs
from vattn.workers.layers.quant.fp8 import gate_before
from vattn.workers.shard import Shard
from vattn.workers.spec.model_config import ModelConfig


@dataclass(frozen=True)
class Projections:
    """What comes before a layer's attention, and after it."""

    qkv: Callable[[Tensor], Tensor]
    out: Linear
    reader: Linear  # of the input, within `qkv`


@dataclass(frozen=True)
class Mlp:
    gate_up: Linear
    down: Linear

    @property
    def reader(self) -> Linear:
        return self.gate_up

    def onto(self, residual: Tensor, x: Tensor, shard: Shard) -> Tensor | None:
        return self.down.onto(residual, self.gate_up.gated(x), shard)


@dataclass(frozen=True)
class Layers:
    """Loads each part by its name in the checkpoint."""

    config: ModelConfig
    weights: Weights
    shard: Shard

    def norm(self, name: str, offset: float = 0) -> RmsNorm:
        """It scales by `offset` plus its weight; that sum needs float32."""
        width = self.config.hidden_size
        weight = self.weights.empty((width,), torch.float32 if offset else None)
        self.weights.fill(weight, f"{name}.weight", (width,), range(width), offset=offset)
        return RmsNorm(weight, self.config.norm_eps)

    def projections(self, name: str, qkv_bias: bool, out_bias: bool) -> Projections:
        width, dim = self.config.hidden_size, self.config.head_dim

        def heads(count: int) -> tuple[int, range]:
            part = self.shard.part(count)
            return count * dim, range(part.start * dim, part.stop * dim)

        q, kv = heads(self.config.heads), heads(self.config.kv_heads)
        parts = {f"{name}.q_proj": q, f"{name}.k_proj": kv, f"{name}.v_proj": kv}
        qkv = split_outputs(self.weights, width, parts, qkv_bias)
        out = split_inputs(self.weights, f"{name}.o_proj", (width, q[0]), q[1], out_bias, self.shard)
        return Projections(qkv, out, qkv)

    def normed_projections(self, name: str, offset: float = 0) -> Projections:
        """With a norm over each head of Q and of K. Q's also makes up for a model's own attention scale."""
        config, dim = self.config, self.config.head_dim
        plain = self.projections(name, config.attention_bias, config.attention_bias)
        heads = [len(self.shard.part(count)) for count in (config.heads, config.kv_heads)]
        scales = self.weights.empty((sum(heads), dim), torch.float32)
        for rows, norm in zip(scales.split(heads), ("q_norm", "k_norm"), strict=True):
            rows[1:] = self.weights.fill(rows[0], f"{name}.{norm}.weight", (dim,), range(dim), offset=offset)
        scales[: heads[0]] *= (dim / config.attention_scalar) ** 0.5
        qk_norm = kernels_for(scales.device).qk_norm
        return Projections(lambda x: qk_norm(plain.qkv(x), scales, config.norm_eps), plain.out, plain.reader)

    def mlp(self, name: str) -> Mlp:
        width, inner, bias = self.config.hidden_size, self.config.intermediate_size, self.config.mlp_bias
        part = self.shard.part(inner)
        halves = {f"{name}.gate_proj": (inner, part), f"{name}.up_proj": (inner, part)}
        gate_up = split_outputs(self.weights, width, halves, bias)
        down = split_inputs(self.weights, f"{name}.down_proj", (width, inner), part, bias, self.shard)
        return Mlp(gate_before(gate_up, down), down)
