"""The projections before and after attention. The ranks split them by head."""

import torch
from torch import Tensor

from vattn.workers.checkpoint.parameter import Parameter, Source
from vattn.workers.kernels.dispatch import kernels_for
from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.deferred import Activations
from vattn.workers.layers.linear import ColumnParallelLinear, RowParallelLinear, Split


def _split_by_head(context: LayerContext, heads: int) -> Split:
    part, head_dim = context.shard.part(heads), context.config.head_dim
    return Split(heads * head_dim, range(part.start * head_dim, part.stop * head_dim))


class QkvProjection(ColumnParallelLinear):
    """[tokens, hidden_size] to [tokens, (heads + 2 * kv_heads) * head_dim], for this rank's heads."""

    def __init__(self, context: LayerContext, name: str, bias: bool) -> None:
        q, kv = _split_by_head(context, context.config.heads), _split_by_head(context, context.config.kv_heads)
        outputs = [(f"{name}.q_proj", q), (f"{name}.k_proj", kv), (f"{name}.v_proj", kv)]
        super().__init__(context, context.config.hidden_size, outputs, bias)


class NormedQkvProjection(QkvProjection):
    """It also applies an RMS norm to each head of Q and of K."""

    def __init__(self, context: LayerContext, name: str, bias: bool, offset: float = 0) -> None:
        """The norms scale by `offset` plus their stored weights."""
        super().__init__(context, name, bias)
        config, head_dim = context.config, context.config.head_dim

        def for_each_head(norm: str, heads: int, factor: float) -> Source:
            stored, copies = f"{name}.{norm}.weight", len(context.shard.part(heads))
            return Source(
                stored, (head_dim,), range(head_dim), offset=offset, factor=factor, copies=copies, dummy_value=1
            )

        # Attention always divides its scores by sqrt(head_dim). Scaling Q makes up for a model's own divisor.
        q = for_each_head("q_norm", config.heads, factor=(head_dim / config.attention_scalar) ** 0.5)
        k = for_each_head("k_norm", config.kv_heads, factor=1)
        self._scales = context.quant.declare_tensor(Parameter([q, k], torch.float32)).view(-1, head_dim)
        self._eps, self._kernels = config.norm_eps, kernels_for(context.weights.device)

    def __call__(self, x: Activations) -> Tensor:
        return self._kernels.qk_norm(super().__call__(x), self._scales, self._eps)


class OutputProjection(RowParallelLinear):
    """[tokens, heads * head_dim], for this rank's heads, to [tokens, hidden_size]."""

    def __init__(self, context: LayerContext, name: str, bias: bool) -> None:
        inputs = _split_by_head(context, context.config.heads)
        super().__init__(context, f"{name}.o_proj", inputs, context.config.hidden_size, bias)
