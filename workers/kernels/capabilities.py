"""What a device's hardware supports, and whether the CUDA kernels in csrc/ are to run on it."""

import functools
from contextvars import ContextVar

import torch

# --hopper-kernels. Each worker sets it on its own thread, so the engines of one process do not affect each other.
HOPPER_KERNELS = ContextVar("hopper_kernels", default=True)


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def has_hopper_kernels(device: torch.device) -> bool:
    """Whatever launches a kernel of csrc/ asks this. `is_hopper` is for the tiles of Triton's kernels and the like."""
    return HOPPER_KERNELS.get() and is_hopper(device)


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)
