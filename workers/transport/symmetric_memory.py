"""Sets up torch's symmetric-memory all-reduce for small steps, if every rank can run it and it agrees with NCCL.

It is one kernel in which the GPUs read each other's memory, which is meant to have less latency than NCCL. Every rank
must make the same choice, so the ranks vote over NCCL after each stage of the set-up.
"""

import functools
import logging
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric
from torch import Tensor

log = logging.getLogger(__name__)

MAX_BYTES = 1 << 20  # 64 tokens of 8,192 numbers in 16 bits. Larger sums need bandwidth, which NCCL is tuned for.
ALIGNMENT = 16  # bytes that a thread of the kernel loads at once
GROUP_SIZES, DTYPES = (2, 4, 8), (torch.bfloat16, torch.float32)  # those that torch's kernel is built for


class SymmetricAllReduce:
    """Each number is added up on one rank and copied to the others, so all get the same bits."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._buffer = symmetric.empty(MAX_BYTES // dtype.itemsize, dtype=dtype, device=device)

    def connect(self) -> None:
        """A collective, in which each rank maps the others' buffers."""
        assert dist.group.WORLD
        self._group_name = dist.group.WORLD.group_name
        symmetric.rendezvous(self._buffer, self._group_name)

    def __call__(self, x: Tensor) -> bool:
        """Sum x over the ranks in place, or return False if it is for NCCL. Only its size and dtype decide that."""
        if x.dtype != self._buffer.dtype or not 0 < x.nbytes <= MAX_BYTES or x.nbytes % ALIGNMENT:
            return False
        shared = self._buffer[: x.numel()].view(x.shape).copy_(x)
        torch.ops.symm_mem.two_shot_all_reduce_(shared, "sum", self._group_name)
        x.copy_(shared)
        return True


def may_suit(gpus: Sequence[tuple[str, int | None]], dtype: torch.dtype) -> bool:
    """`gpus` has each rank's host and GPU. The ranks must be on one node, and each on a GPU of its own."""
    hosts, indices = {host for host, _ in gpus}, {index for _, index in gpus if index is not None}
    return len(hosts) == 1 and len(indices) == len(gpus) and len(gpus) in GROUP_SIZES and dtype in DTYPES


def open_symmetric_all_reduce(
    gpus: Sequence[tuple[str, int | None]], dtype: torch.dtype, device: torch.device
) -> SymmetricAllReduce | None:
    """Every rank calls this. All of them get None if it cannot be used."""
    if not may_suit(gpus, dtype):
        return None
    peers = [index for _, index in gpus if index is not None and index != device.index]
    if dist.get_rank() == 0:
        log.info("Setting up symmetric memory. If the start hangs here, use --disable-custom-all-reduce.")
    opened: list[SymmetricAllReduce] = []

    def passes(stage: Callable[[], object]) -> bool:
        """Whether it neither raises nor returns False on any rank."""
        try:
            passed = stage() is not False
        except Exception as error:
            log.warning("All-reduces stay on NCCL, since symmetric memory has failed: %s", error)
            passed = False
        votes = torch.tensor([int(passed)], device=device)
        dist.all_reduce(votes)
        return int(votes) == len(gpus)

    if not (
        passes(lambda: all(_has_atomics(device.index, peer) for peer in peers))
        and passes(lambda: opened.append(SymmetricAllReduce(dtype, device)))
        and passes(opened[0].connect)
    ):
        return None
    # Sums of small integers are exact in any order. NCCL goes first, so that no rank can fail and skip its call.
    random = torch.Generator().manual_seed(dist.get_rank())
    for size in ALIGNMENT, MAX_BYTES // 2 + ALIGNMENT, MAX_BYTES:
        x = torch.randint(-15, 16, (size // dtype.itemsize,), generator=random).to(device, dtype)
        dist.all_reduce(expected := x.clone())
        if not passes(functools.partial(_check, opened[0], x, expected)):
            return None
    return opened[0]


def _check(all_reduce: SymmetricAllReduce, x: Tensor, expected: Tensor) -> None:
    if not (all_reduce(x) and torch.equal(x, expected)):
        raise ArithmeticError(f"its sum of {x.nbytes} bytes differs from NCCL's.")


def _has_atomics(gpu: int, peer: int) -> bool:
    """The kernels signal each other by atomic operations on a peer's memory, which NVLink has and PCIe lacks."""
    from cuda.bindings import driver

    attribute = driver.CUdevice_P2PAttribute.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
    status, supported = driver.cuDeviceGetP2PAttribute(attribute, gpu, peer)
    return not int(status) and bool(supported)
