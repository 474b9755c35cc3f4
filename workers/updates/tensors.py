"""Tensors in a WeightUpdate message: by reference within a process, and as pieces of bytes between processes."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from vattn.protos.worker_pb2 import TensorPiece, WeightUpdate
from vattn.workers.updates.transfers import TransferReader

PIECE_BYTES = 64 << 20  # A message holds at most 2 GiB, and each rank's stream makes copies of it.

_shared: dict[int, Mapping[str, Tensor]] = {}  # by `WeightUpdate.shared_id`


@contextlib.contextmanager
def by_reference(tensors: Mapping[str, Tensor]) -> Iterator[WeightUpdate]:
    """A message for a worker in this process, which is valid within the block."""
    for device in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()  # the worker's thread may use another stream
    _shared[id(tensors)] = tensors
    try:
        yield WeightUpdate(shared_id=id(tensors))
    finally:
        del _shared[id(tensors)]


def by_value(tensors: Mapping[str, Tensor]) -> Iterator[WeightUpdate]:
    message, room = WeightUpdate(), PIECE_BYTES
    for name, tensor in tensors.items():
        data, dtype, start = tensor.contiguous().view(-1).view(torch.uint8), str(tensor.dtype).removeprefix("torch."), 0
        while start < len(data):
            piece = data[start : start + room].cpu().numpy().tobytes()
            message.pieces.items.add(name=name, dtype=dtype, shape=tensor.shape, start=start, data=piece)
            start, room = start + len(piece), room - len(piece)
            if not room:
                yield message
                message, room = WeightUpdate(), PIECE_BYTES
    if message.pieces.items:
        yield message


class TensorReader:
    def __init__(self, device: torch.device, rank: int) -> None:
        self._transfers = TransferReader(device, rank)
        self._partial: Tensor | None = None  # the bytes of the tensor whose pieces are arriving

    def read(self, message: WeightUpdate) -> Iterator[Mapping[str, Tensor]]:
        """The tensors that this message completes, in batches. A batch is valid until the next is taken."""
        if message.HasField("shared_id"):
            yield _shared[message.shared_id]
        elif message.HasField("transfer"):
            yield from self._transfers.read(json.loads(message.transfer))
        else:
            yield {piece.name: tensor for piece in message.pieces.items if (tensor := self._add(piece)) is not None}

    def close(self) -> None:
        self._partial = None
        self._transfers.close()

    def _add(self, piece: TensorPiece) -> Tensor | None:
        dtype, data = getattr(torch, piece.dtype), torch.frombuffer(bytearray(piece.data), dtype=torch.uint8)
        if not piece.start:
            self._partial = torch.empty(math.prod(piece.shape) * dtype.itemsize, dtype=torch.uint8)
        assert self._partial is not None
        self._partial[piece.start : piece.start + len(data)] = data
        if piece.start + len(data) < len(self._partial):
            return None
        whole, self._partial = self._partial, None
        return whole.view(dtype).view(tuple(piece.shape))
