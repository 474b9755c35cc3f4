"""Declares the weights that transformers' own modules go on using. Every rank holds them whole and unquantised."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

from vattn.workers.checkpoint.parameter import Parameter, Source, whole
from vattn.workers.checkpoint.reader import FLOAT_DTYPES
from vattn.workers.fallback.building import move_to_weights, set_tensor
from vattn.workers.fallback.names import StoredNames
from vattn.workers.layers.context import LayerContext


def declare_remaining(model: nn.Module, context: LayerContext, names: StoredNames) -> None:
    stored = model.state_dict(keep_vars=True)
    declared: dict[str, Tensor] = {}  # by their stored names, so that a tied weight stays one tensor
    for name, like in stored.items():
        if matrices := names.by_expert.get(name):
            experts, rows, *columns = like.shape
            tensors = [each[expert] for expert in range(experts) for each in matrices]
            sources = [whole(each, rows // len(matrices), *columns) for each in tensors]
            set_tensor(model, name, context.quant.declare_tensor(Parameter(sources, like.dtype, experts)))
            continue
        if (tensor := names.tensor_of(name)) not in declared:
            declared[tensor] = (_declare_array if like.dim() else _declare_scalar)(context, tensor, like)
        set_tensor(model, name, declared[tensor])
    computed = {name: each for name, each in model.named_buffers(remove_duplicate=False) if name not in stored}
    move_to_weights(model, computed, context.weights)


def _declare_array(context: LayerContext, name: str, like: Tensor) -> Tensor:
    is_norm = like.dim() == 1 and name.endswith(".weight")
    source = replace(whole(name, *like.shape), dummy_value=1 if is_norm else None)
    return context.quant.declare_tensor(Parameter([source], like.dtype))


def _declare_scalar(context: LayerContext, name: str, like: Tensor) -> Tensor:
    """A quantisation method reads ranges of rows, and a tensor of no dimensions has none."""
    weights = context.weights
    tensor = weights.empty((), like.dtype)

    def load(sources: Sequence[Source]) -> None:
        if not weights.is_loading(sources[0]):
            return
        if weights.updates:
            tensor.copy_(weights.updates[name])
        elif weights.checkpoint:
            tensor.copy_(weights.checkpoint.read_checked(name, FLOAT_DTYPES, ()))
        else:
            weights.fill_dummy(tensor, sources[0])

    weights.declare(Parameter([Source(name, (), range(1))], like.dtype), load)
    return tensor
