"""The projections before and after attention. The ranks split them by head."""

import torch
from torch import Tensor

from vattn.workers.checkpoint.parameter import Parameter, Source
from vattn.workers.kernels.dispatch import kernels_for
from vattn.workers.kernels.norm_operands import NormedQkv
from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.deferred import Activations, Deferred
from vattn.workers.layers.linear import ColumnParallelLinear, RowParallelLinear, Split


def split_by_head(context: LayerContext, heads: int, head_dim: int | None = None) -> Split:
    part, head_dim = context.shard.part(heads), head_dim or context.config.head_dim
    return Split(heads * head_dim, range(part.start * head_dim, part.stop * head_dim))


class QkvProjection:
    """[tokens, hidden_size] to [tokens, (heads + 2 * kv_heads) * head_dim], for this rank's heads."""

    def __init__(self, context: LayerContext, name: str, bias: bool) -> None:
        self._linear = ColumnParallelLinear(context, context.config.hidden_size, self._outputs(context, name), bias)

    def __call__(self, x: Activations) -> Tensor | NormedQkv:
        return self._linear(x)

    def _outputs(self, context: LayerContext, name: str) -> list[tuple[str, Split]]:
        q, kv = split_by_head(context, context.config.heads), split_by_head(context, context.config.kv_heads)
        return [(f"{name}.q_proj", q), (f"{name}.k_proj", kv), (f"{name}.v_proj", kv)]


class NormedQkvProjection(QkvProjection):
    """Each head of Q and of K also gets an RMS norm, which is left to the kernel of RoPE."""

    def __init__(self, context: LayerContext, name: str, bias: bool, offset: float = 0) -> None:
        """The norms scale by `offset` plus their stored weights."""
        super().__init__(context, name, bias)
        scales = context.quant.declare_tensor(self._norms(context, name, offset))
        self._scales = scales.view(-1, context.config.head_dim)
        self._eps = context.config.norm_eps

    def _norms(self, context: LayerContext, name: str, offset: float) -> Parameter:
        """The scales of each head that has a norm, in the order of the outputs."""
        config, head_dim = context.config, context.config.head_dim

        def for_each_head(norm: str, heads: int, factor: float) -> Source:
            stored, copies = f"{name}.{norm}.weight", len(context.shard.part(heads))
            return Source(
                stored, (head_dim,), range(head_dim), offset=offset, factor=factor, copies=copies, dummy_value=1
            )

        # Attention always divides its scores by sqrt(head_dim). Scaling Q makes up for a model's own divisor.
        q = for_each_head("q_norm", config.heads, factor=(head_dim / config.attention_scalar) ** 0.5)
        k = for_each_head("k_norm", config.kv_heads, factor=1)
        return Parameter([q, k], torch.float32)

    def __call__(self, x: Activations) -> NormedQkv:
        return NormedQkv(self._linear(x), self._scales, self._eps)


class GatedQkvProjection(NormedQkvProjection):
    """The same matmul also computes a gate for attention's output."""

    def __init__(self, context: LayerContext, name: str, bias: bool, offset: float = 0) -> None:
        super().__init__(context, name, bias, offset)
        self._gate_width = len(split_by_head(context, context.config.heads).part)

    def _outputs(self, context: LayerContext, name: str) -> list[tuple[str, Split]]:
        # The stored q_proj has each head's query and then its gate. Here all the gates go behind V.
        (q_proj, q), k, v = super()._outputs(context, name)
        dim = context.config.head_dim
        starts = range(2 * q.part.start, 2 * q.part.stop, dim)
        halves = [(q_proj, Split(2 * q.total, range(start, start + dim))) for start in starts]
        return [*halves[::2], k, v, *halves[1::2]]

    def qkv_and_gate(self, x: Activations) -> tuple[NormedQkv, Tensor]:
        outputs, width = self(x), self._gate_width
        return outputs._replace(qkv=outputs.qkv[:, :-width]), outputs.qkv[:, -width:]


class OutputProjection(RowParallelLinear):
    """[tokens, heads * head_dim], for this rank's heads, to [tokens, hidden_size]."""

    def __init__(self, context: LayerContext, name: str, bias: bool) -> None:
        inputs = split_by_head(context, context.config.heads)
        super().__init__(context, f"{name}.o_proj", inputs, context.config.hidden_size, bias)

    def gated(self, x: Tensor, gate: Tensor) -> Deferred:
        """The projection of x times the gate's sigmoid."""
        return self(kernels_for(x.device).sigmoid_mul(gate, x))
