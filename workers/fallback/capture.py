"""Decides whether a model's own code can be captured in a CUDA graph, by watching it run.

A replay repeats the kernels, and none of the Python around them. So that code must not read a tensor's values, copy
from the host, or keep anything from one step for the next. An operation that is not known to be safe counts as unsafe.
"""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vattn.workers.fallback.layers import OurLayer

TOKEN_COUNTS = (1, 5)  # Code may treat one token specially. The second pass also finds what the first has kept.
# These only launch kernels, as do all views and pointwise operations. In-place forms go by the same names.
SAFE_OPERATIONS = frozenset(
    """
    arange empty empty_like empty_strided fill full full_like new_empty new_full new_ones new_zeros ones ones_like
    scalar_tensor zero zeros zeros_like _to_copy _unsafe_view cat constant_pad_nd copy flip repeat roll stack tril triu
    addmm baddbmm bmm mm embedding gather index index_select masked_fill scatter scatter_add
    all amax amin any argmax argmin cumsum linalg_vector_norm max mean min sort sum topk var var_mean
    _log_softmax _softmax _fused_rms_norm native_layer_norm floor_divide gelu log_sigmoid_forward softplus
    """.split()  # noqa: SIM905 (a list would take a line for each)
)
HOST_READS = (Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.__array__)  # on a CPU, no operation shows these


def capture_problem(model: nn.Module, run: Callable[[Tensor, Tensor], object], device: torch.device) -> str | None:
    """Why the model cannot be captured, as the end of "its code ...". `run` takes token ids and their positions."""
    weights = [*model.parameters(), *model.buffers()]
    for tokens in TOKEN_COUNTS:
        token_ids, positions = torch.zeros(2, tokens, dtype=torch.int32, device=device)
        watcher = _Watcher(weights, (token_ids, positions))
        with contextlib.ExitStack() as stack:
            for layer in model.modules():
                if isinstance(layer, OurLayer):
                    stack.enter_context(layer.register_forward_pre_hook(watcher.enter_our_layer))
                    stack.enter_context(layer.register_forward_hook(watcher.leave_our_layer))
            with _HostReadWatcher(watcher), watcher:
                run(token_ids, positions)
        if watcher.problem:
            return watcher.problem
    return None


class _Watcher(TorchDispatchMode):
    """It notes the first problem and lets the pass go on, since the other ranks wait for it in their collectives."""

    def __init__(self, weights: Iterable[Tensor], inputs: tuple[Tensor, ...]) -> None:
        super().__init__()
        self.problem: str | None = None
        self._device, self._is_in_our_layer = inputs[0].device, False
        self._lasting = {id(each): each for each in weights}  # the weights, and views of them
        self._known = self._lasting | {id(each): each for each in inputs}  # It holds them, so that no id is used again.

    def note(self, problem: str) -> None:
        if not self._is_in_our_layer:
            self.problem = self.problem or problem

    def enter_our_layer(self, layer: nn.Module, inputs: object) -> None:
        self._check_inputs(inputs)
        self._is_in_our_layer = True

    def leave_our_layer(self, layer: nn.Module, inputs: object, output: Tensor) -> None:
        self._is_in_our_layer = False
        self._known[id(output)] = output

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_in_our_layer:
            return func(*args, **kwargs)
        with self:  # In inference mode, an operation that is made of others arrives whole.
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        self._check_inputs((args, kwargs))
        self._check_operation(func, args, kwargs)
        result = func(*args, **kwargs)
        for each in _tensors(result):
            self._known[id(each)] = each
            if func.is_view and id(args[0]) in self._lasting:
                self._lasting[id(each)] = each
            if each.device != self._device:
                self.note("computes on the host")
        return result

    def _check_inputs(self, inputs: object) -> None:
        if any(id(each) not in self._known for each in _tensors(inputs)):
            self.note("uses a tensor that comes from the host or from an earlier step")

    def _check_operation(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        name = func.overloadpacket.__name__
        if torch.Tag.data_dependent_output in func.tags:
            self.note("reads a tensor's values on the host")
        elif name == "index" and any(each.dtype in (torch.bool, torch.uint8) for each in _tensors(args[1])):
            self.note("selects by a mask, so that a shape depends on values")
        elif not (func.is_view or torch.Tag.pointwise in func.tags or name.removesuffix("_") in SAFE_OPERATIONS):
            self.note(f"calls {func}, which is not known to be safe in a graph")
        elif func._schema.is_mutable and any(
            id(each) in self._lasting for each in _tensors(kwargs.get("out", args[0]))
        ):
            self.note("changes one of its weights or buffers")


class _HostReadWatcher(TorchFunctionMode):
    def __init__(self, watcher: _Watcher) -> None:
        super().__init__()
        self._watcher = watcher

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func in HOST_READS:
            self._watcher.note("reads a tensor's values on the host")
        return func(*args, **kwargs or {})


def _tensors(nested: object) -> list[Tensor]:
    return [each for each in tree_leaves(nested) if isinstance(each, Tensor)]
