"""Programmatic dependent launch (PDL): from Hopper on, a kernel can start while the one before it is still running.

A kernel that is launched with PDL must call `pdl_wait` before it touches memory that an earlier kernel writes or reads.
It need not if a kernel in between lets it start only after having waited itself. csrc/decode.cu relies on that behind
csrc/prefill.cu, and so do the kernels that follow the experts' first matmul.
"""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@functools.cache
def pdl_options(device: torch.device) -> dict[str, bool]:
    """The launch keywords that turn PDL on if the device has it. The kernel must have the constant USE_PDL."""
    supported = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9
    return {"USE_PDL": supported, "launch_pdl": supported}


@triton.jit
def pdl_launch_dependents(USE_PDL: tl.constexpr) -> None:
    """Lets the next kernel start."""
    if USE_PDL:
        gdc_launch_dependents()


@triton.jit
def pdl_wait(USE_PDL: tl.constexpr) -> None:
    """Waits until the kernel before this one has finished."""
    if USE_PDL:
        gdc_wait()


@triton.jit
def pdl_launch_and_wait(USE_PDL: tl.constexpr) -> None:
    """For the start of a kernel that has nothing to do before it waits."""
    pdl_launch_dependents(USE_PDL)
    pdl_wait(USE_PDL)
