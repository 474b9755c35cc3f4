"""Runs a model on shapes alone, to learn which of its modules could be replaced without the rest of it noticing.

Most refusals come from this run too, and so before any weight is read.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from vattn.workers.fallback.attention import IMPLEMENTATION, Forward, skip_attention
from vattn.workers.fallback.building import build_on_meta
from vattn.workers.fallback.errors import CannotSwapError
from vattn.workers.fallback.matching import is_experts
from vattn.workers.shard import Shard
from vattn.workers.spec.errors import ConfigError, one_line
from vattn.workers.spec.model_config import ModelConfig

# A meta tensor has no value to read. Any answer lets the code go on, such as to dynamic RoPE's test of the length.
ANSWERS = {Tensor.__bool__: False, Tensor.item: 0}


def replaceable_modules(folder: Path, config: ModelConfig, dtype: torch.dtype) -> set[str]:
    """The names of the modules that the model calls as our layers are called, and whose weights only they read."""
    try:
        model = build_on_meta(folder, config, dtype, IMPLEMENTATION)
        token_ids = torch.arange(2, device="meta")
        with _Observer(model, dtype) as observer:
            Forward(model, config, Shard()).outputs(token_ids, token_ids, skip_attention)
    except ConfigError:
        raise
    except Exception as error:  # The probe repeats the checks of attention, with weights.
        first_sentence = one_line(error).partition(". ")[0]
        raise CannotSwapError(f"its code does not run on shapes alone ({first_sentence})") from error
    return {name for name, module in model.named_modules() if module in observer.called - observer.irregular}


class _Observer(TorchFunctionMode):
    """It takes over the `forward` of each module that has weights, so the model is of no other use afterwards."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.called: set[nn.Module] = set()
        self.irregular: set[nn.Module] = set()
        self._dtype = dtype
        self._running: set[nn.Module] = set()
        self._owners: dict[int, set[nn.Module]] = {}  # by a parameter's id; a tied one has several
        for module in model.modules():
            if parameters := list(module.parameters(recurse=False)):
                for parameter in parameters:
                    self._owners.setdefault(id(parameter), set()).add(module)
                # Which experts run depends on values. Their result has the shape of their input.
                forward = (lambda x, *_, **__: x.clone()) if is_experts(module) else module.forward
                module.forward = functools.partial(self._call, module, forward)

    def _call(self, module: nn.Module, forward: Callable[..., object], *args: object, **kwargs: object) -> object:
        self.called.add(module)
        self._running.add(module)
        result = forward(*args, **kwargs)
        self._running.discard(module)
        tensors = [each for each in args if isinstance(each, Tensor)]
        is_plain = not kwargs and len(tensors) == len(args) == (3 if is_experts(module) else 1)
        if not (is_plain and isinstance(result, Tensor) and self._has_dtype(tensors[0]) and self._has_dtype(result)):
            self.irregular.add(module)
        return result

    def _has_dtype(self, x: Tensor) -> bool:
        return x.dtype == self._dtype or not x.is_floating_point()

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        for each in tree_leaves((args, kwargs)):
            if (owners := self._owners.get(id(each))) and not owners & self._running:
                self.irregular |= owners
        return ANSWERS[func] if func in ANSWERS and args[0].is_meta else func(*args, **kwargs or {})
