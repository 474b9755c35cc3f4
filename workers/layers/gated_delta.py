"""A Gated DeltaNet layer's weights, and its projections before and after the recurrence. The ranks split the heads."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vattn.workers.checkpoint.parameter import Parameter, Source
from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.deferred import Activations, computed
from vattn.workers.layers.linear import RowParallelLinear, Split
from vattn.workers.recurrent.weights import GatedDeltaWeights
from vattn.workers.shard import Shard

# With these, a dummy model's state loses about a tenth for each token, so it neither vanishes nor stands still.
DUMMY_A_LOG, DUMMY_DT_BIAS = 0, -3


class GatedDeltaNet:
    def __init__(self, context: LayerContext, name: str, interleaved: bool) -> None:
        """`interleaved` says that the checkpoint groups the input projections' rows by key head."""
        delta, hidden, shard, quant = context.config.delta, context.config.hidden_size, context.shard, context.quant
        assert delta
        keys, values = delta.key_heads * delta.key_dim, delta.value_heads * delta.value_dim
        heads, qkv_widths = delta.value_heads, (keys, keys, values)

        def projection(stored: str, *widths: int) -> list[Source]:
            return _sections(f"{name}.{stored}.weight", widths, (hidden,), shard, delta.key_heads if interleaved else 1)

        if interleaved:
            qkvz, ba = projection("in_proj_qkvz", *qkv_widths, values), projection("in_proj_ba", heads, heads)
        else:
            qkvz = projection("in_proj_qkv", *qkv_widths) + projection("in_proj_z", values)
            ba = projection("in_proj_b", heads) + projection("in_proj_a", heads)
        # One matmul computes them all, unless it is quantised: b and a never are, as in the published FP8 checkpoints.
        self._ba = context.declare_linear(Parameter(ba), may_quantize=False) if quant.quantizes(qkvz) else None
        self._in_proj = context.declare_linear(Parameter(qkvz if self._ba else qkvz + ba))
        self._widths = [width // shard.size for width in (delta.conv_channels, values, heads, heads)]

        def for_each_head(stored: str, dummy_value: float) -> Tensor:
            source = Source(f"{name}.{stored}", (heads,), shard.part(heads), dummy_value=dummy_value)
            return quant.declare_tensor(Parameter([source], torch.float32))

        conv = _sections(f"{name}.conv1d.weight", qkv_widths, (1, delta.conv_width), shard, groups=1)
        norm = Source(f"{name}.norm.weight", (delta.value_dim,), range(delta.value_dim), dummy_value=1)
        self.weights = GatedDeltaWeights(
            conv=quant.declare_tensor(Parameter(conv)).flatten(1),
            a_log=for_each_head("A_log", DUMMY_A_LOG),
            dt_bias=for_each_head("dt_bias", DUMMY_DT_BIAS),
            norm=quant.declare_tensor(Parameter([norm], torch.float32)),
            eps=context.config.norm_eps,
        )
        inputs = Split(values, shard.part(values))
        self.out_proj = RowParallelLinear(context, f"{name}.out_proj", inputs, hidden, bias=False)

    def in_proj(self, x: Activations) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For this rank's heads: Q, K and V side by side; the output's gate z; and b and a, which drive the update."""
        if self._ba:
            x = computed(x)  # both matmuls read it
            qkv, z = self._in_proj(x).split(self._widths[:2], 1)
            b, a = self._ba(x).chunk(2, 1)
        else:
            qkv, z, b, a = self._in_proj(x).split(self._widths, 1)
        return qkv, z, b, a


def _sections(name: str, widths: Sequence[int], columns: tuple[int, ...], shard: Shard, groups: int) -> list[Source]:
    """This rank's rows of a stored tensor that has several sections, such as Q, K and V, with `widths` rows each.

    The tensor is `groups` equal groups of rows, and each has a share of every section. The result goes by section.
    """
    shape, sources, offset = (sum(widths), *columns), [], 0
    for width in widths:
        share = width // groups
        part = shard.part(share) if groups == 1 else range(share)  # the ranks divide the groups, or else the only one
        for group in shard.part(groups):
            start = group * shape[0] // groups + offset
            sources.append(Source(name, shape, range(start + part.start, start + part.stop)))
        offset += share
    return sources
