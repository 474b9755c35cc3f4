"""Tells whether one of transformers' modules computes what one of our kernels does.

A class's name does not say that. So the module's own code runs on the CPU, against the kernel's definition.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from vattn.workers.kernels import reference
from vattn.workers.kernels.expert_mlp import ExpertMlp

MAGNITUDES = (1e-4, 1e-2, 1.0, 1e2, 1e4)  # The small inputs show where an epsilon is added, and the large ones a clamp.
EPSILON_NAMES = ("variance_epsilon", "eps")


class NormSettings(NamedTuple):
    offset: float  # it scales by this plus its weight
    eps: float


def as_rms_norm(module: nn.Module) -> NormSettings | None:
    """None unless the module is an RMS norm over the last dimension, with a weight and nothing else."""
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    eps = next((getattr(module, name) for name in EPSILON_NAMES if hasattr(module, name)), None)
    if list(tensors) != ["weight"] or tensors["weight"].dim() != 1 or not isinstance(eps, float):
        return None
    x = _inputs(len(tensors["weight"]))
    weight = x[0, MAGNITUDES.index(1)].flip(0)
    try:
        theirs = torch.func.functional_call(module, {"weight": weight}, (x,))
    except Exception:  # It takes other inputs than a norm does.
        return None
    offsets = (offset for offset in (0, 1) if _same(theirs, reference.rms_norm(x, weight + offset, eps)))
    return next((NormSettings(offset, eps) for offset in offsets), None)


def is_experts(module: nn.Module) -> bool:
    """Whether it has transformers' interface for experts: it takes the tokens, their experts, and their weights."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_concatenated")


def as_expert_mlp(module: nn.Module) -> ExpertMlp | None:
    """None unless these are gated experts with no bias and no norm, whose activation our kernels have."""
    if not (is_experts(module) and module.is_concatenated) or getattr(module, "has_post_expert_norm", False):
        return None
    if set(module.state_dict()) != {"gate_up_proj", "down_proj"}:
        return None
    gate_up = _inputs(64).flatten(0, 1)
    theirs = module._apply_gate(gate_up)  # type: ignore[operator]
    mlps = ExpertMlp("silu"), ExpertMlp("gelu")
    return next((mlp for mlp in mlps if _same(theirs, reference.activate(gate_up, mlp))), None)


def _inputs(width: int) -> Tensor:
    """[2, magnitudes, width], with a mean that is not zero."""
    x = torch.randn(2, len(MAGNITUDES), width, generator=torch.Generator().manual_seed(0)) + 0.5
    return x * torch.tensor(MAGNITUDES)[:, None]


def _same(theirs: Tensor, ours: Tensor) -> bool:
    return theirs.shape == ours.shape and torch.allclose(theirs, ours, rtol=1e-5, atol=1e-6)
