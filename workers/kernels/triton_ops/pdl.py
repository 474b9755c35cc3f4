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
def pdl_options(device: torch.device) -> dict[str, bool]:
    """Launch options, for a kernel that has the constant USE_PDL."""
    able = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9
    return {"USE_PDL": able, "launch_pdl": able}


@triton.jit
def pdl_launch_dependents(USE_PDL: tl.constexpr) -> None:
    if USE_PDL:
        gdc_launch_dependents()


@triton.jit
def pdl_wait(USE_PDL: tl.constexpr) -> None:
    if USE_PDL:
        gdc_wait()


@triton.jit
def pdl_launch_and_wait(USE_PDL: tl.constexpr) -> None:
    """Both, for the start of a short kernel."""
    pdl_launch_dependents(USE_PDL)
    pdl_wait(USE_PDL)
