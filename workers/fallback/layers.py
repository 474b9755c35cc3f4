"""Our layers as torch modules, which transformers' code calls in place of its own.

That code reads each result at once, so no layer shares a kernel with its neighbour.
"""

from torch import Tensor, nn

from vattn.workers.checkpoint.parameter import Parameter, whole
from vattn.workers.fallback.matching import NormSettings
from vattn.workers.kernels.expert_mlp import ExpertMlp
from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.linear import ColumnParallelLinear, RowParallelLinear, Split
from vattn.workers.layers.norm import RmsNorm
from vattn.workers.layers.vocabulary import Vocabulary


class OurLayer(nn.Module):
    """On a GPU, each of these can be captured in a CUDA graph."""


def _rows(x: Tensor, width: int) -> Tensor:
    """[..., width] as [rows, width]. Our GPU kernels would read past a narrower input, and raise no error."""
    if x.shape[-1] != width:
        raise ValueError(f"a layer of {width} inputs was given {x.shape[-1]}")
    return x.reshape(-1, width).contiguous()


def _like(rows: Tensor, x: Tensor) -> Tensor:
    """[rows, any width] with the leading dimensions of x."""
    return rows.view(*x.shape[:-1], rows.shape[1])


class ColumnLinear(OurLayer):
    """Each rank computes a part of the outputs, or all of them if the layer is not split."""

    def __init__(self, context: LayerContext, name: str, inputs: int, outputs: Split, bias: bool) -> None:
        super().__init__()
        self.in_features, self.out_features, self._shard = inputs, outputs.total, context.shard
        self._linear = ColumnParallelLinear(context, inputs, [(name, outputs)], bias)
        self.gathers = len(outputs.part) < outputs.total  # whether every rank gets the other ranks' outputs too

    def forward(self, x: Tensor) -> Tensor:
        out = self._linear(_rows(x, self.in_features))
        return _like(self._shard.join_columns(out) if self.gathers else out, x)


class RowLinear(OurLayer):
    """It takes either this rank's part of the inputs, or all of them."""

    def __init__(self, context: LayerContext, name: str, inputs: Split, outputs: int, bias: bool) -> None:
        super().__init__()
        self.in_features, self.out_features, self._part = inputs.total, outputs, inputs.part
        self._linear = RowParallelLinear(context, name, inputs, outputs, bias=False)
        # Every rank holds the bias. So all draw the same random numbers for dummy weights that are not split.
        self._bias = context.quant.declare_tensor(Parameter([whole(f"{name}.bias", outputs)])) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        own = x[..., self._part.start : self._part.stop] if x.shape[-1] == self.in_features else x
        out = self._linear(_rows(own, len(self._part))).compute()
        return _like(out if self._bias is None else out.add_(self._bias), x)


class Norm(OurLayer):
    def __init__(self, context: LayerContext, name: str, width: int, settings: NormSettings) -> None:
        super().__init__()
        self._norm, self._width = RmsNorm(context, name, settings.offset, width=width, eps=settings.eps), width

    def forward(self, x: Tensor) -> Tensor:
        return _like(self._norm(_rows(x, self._width)).compute(), x)


class Experts(OurLayer):
    """The model's own router chooses the experts. Every rank holds a slice of each."""

    def __init__(self, context: LayerContext, gate_up: Parameter, down: Parameter, mlp: ExpertMlp) -> None:
        super().__init__()
        self._experts, self._mlp = context.quant.declare_experts(gate_up, down), mlp
        self._width, self._shard = gate_up.shape[-1], context.shard

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        ids, weights = (_rows(each, topk_ids.shape[-1]) for each in (topk_ids.int(), topk_weights.float()))
        return _like(self._shard.all_reduce(self._experts(_rows(x, self._width), ids, weights, mlp=self._mlp)), x)


class Embedding(OurLayer):
    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        self._vocabulary, self.weight = vocabulary, vocabulary.embedding  # this rank's rows

    def forward(self, token_ids: Tensor) -> Tensor:
        return self._vocabulary.embed(token_ids.flatten()).view(*token_ids.shape, -1)


class Head(OurLayer):
    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        self._vocabulary = vocabulary

    def forward(self, x: Tensor) -> Tensor:
        return _like(self._vocabulary.logits(_rows(x, self._vocabulary.embedding.shape[1])), x)
