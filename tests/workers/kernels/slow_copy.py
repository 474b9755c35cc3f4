"""A chained kernel that lets the next start long before it has written its result."""

import torch
import triton
import triton.language as tl

from vattn.workers.kernels.chain import chained, link


@triton.jit
def _copy(source, target, size, CHAINED: tl.constexpr):
    link(CHAINED)
    for start in range(0, size, 128):
        at = start + tl.arange(0, 128)
        tl.store(target + at, tl.load(source + at, at < size), at < size)


def slow_copy(x):
    out = torch.empty_like(x)
    _copy[(1,)](x, out, x.numel(), num_warps=1, **chained(x.device))
    return out
