"""All the device calls of weight transfers. Nothing here decides anything, since it cannot be tested without a GPU."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor

from vattn.workers.spec.weights.transfer import IpcHandle


class Communicator:
    """An NCCL communicator. Each call returns once the device has done it, and another thread may `abort` it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._nccl: Any = None

    def join(self, unique_id: bytes, rank: int, world_size: int) -> None:
        with self._call():
            from nccl import core  # late, since it is optional

            self._nccl = core.Communicator.init(world_size, rank, core.UniqueId.from_bytes(bytearray(unique_id)))
            one = torch.zeros(1, dtype=torch.float32, device=self._device)
            self._nccl.allreduce(one, one, core.SUM)  # vLLM's ranks begin with this, and wait for ours.

    def receive(self, tensor: Tensor, source: int) -> None:
        with self._call():
            self._nccl.broadcast(None, tensor, source)

    def abort(self) -> None:
        if self._nccl:
            torch.cuda.set_device(self._device)
            self._nccl.abort()

    @contextlib.contextmanager
    def _call(self) -> Iterator[None]:
        _check_gpu(self._device)
        torch.cuda.set_device(self._device)
        synchronize(self._device)  # The tensor's memory may have been in use on the worker's stream.
        yield
        synchronize(self._device)
        if error := int(self._nccl.get_async_error()):
            raise RuntimeError(f"NCCL has reported the error {error}")


def gpu_uuid(device: torch.device) -> str:
    _check_gpu(device)
    return str(torch.cuda.get_device_properties(device).uuid)


def open_shared(handle: IpcHandle, device: torch.device) -> Tensor:
    """The trainer's memory, as bytes. It stays mapped while any view of it lives."""
    tensor: Tensor = rebuild_cuda_tensor(
        tensor_cls=Tensor,
        tensor_size=(handle["size"],),
        tensor_stride=(1,),
        tensor_offset=handle["offset"],
        storage_cls=torch.storage.TypedStorage,
        dtype=torch.uint8,
        storage_device=device.index,
        storage_handle=bytes.fromhex(handle["storage_handle"]),
        storage_size_bytes=handle["storage_size_bytes"],
        storage_offset_bytes=handle["storage_offset_bytes"],
        requires_grad=False,
        ref_counter_handle=bytes.fromhex(handle["ref_counter_handle"]),
        ref_counter_offset=handle["ref_counter_offset"],
        event_handle=bytes.fromhex(handle["event_handle"]),
        event_sync_required=handle["event_sync_required"],
    )
    return tensor


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def free_unused_memory(device: torch.device) -> None:
    """torch would keep a transfer's buffers, and the cache's pool takes its memory from the driver."""
    if device.type == "cuda":
        torch.cuda.empty_cache()


def _check_gpu(device: torch.device) -> None:
    if device.type != "cuda":
        raise RuntimeError("NCCL and CUDA IPC need a GPU")
