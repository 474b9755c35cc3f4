"""Programmatic dependent launch: from Hopper on, a kernel starts while the one before it is still running.

A chained kernel must call `wait` before it touches anything that an earlier kernel writes or reads. Only
csrc/decode.cu may skip that, behind csrc/prefill.cu, which lets it start after its own wait.
"""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@functools.cache
def chained(device: torch.device) -> dict[str, bool]:
    """Launch options, for a kernel that has the constant CHAINED."""
    able = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9
    return {"CHAINED": able, "launch_pdl": able}


@triton.jit
def let_next_start(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        gdc_launch_dependents()


@triton.jit
def wait(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        gdc_wait()


@triton.jit
def link(CHAINED: tl.constexpr) -> None:
    """Both, for the start of a short kernel."""
    let_next_start(CHAINED)
    wait(CHAINED)
