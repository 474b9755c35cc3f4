"""A kernel that uses PDL to let the next one start long before it has written its result."""

import torch
import triton
import triton.language as tl

from vattn.workers.kernels.triton_ops.pdl import pdl_launch_and_wait, pdl_options


@triton.jit
def _copy(source, target, size, USE_PDL: tl.constexpr):
    pdl_launch_and_wait(USE_PDL)
    for start in range(0, size, 128):
        at = start + tl.arange(0, 128)
        tl.store(target + at, tl.load(source + at, at < size), at < size)


def slow_copy(x):
    out = torch.empty_like(x)
    _copy[(1,)](x, out, x.numel(), num_warps=1, **pdl_options(x.device))
    return out
