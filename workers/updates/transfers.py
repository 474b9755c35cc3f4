"""Takes tensors from the trainer itself, by NCCL or CUDA IPC, in the chunks that the driver has listed."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from vattn.workers.spec.weights.transfer import Chunk, ReadShared, Receive, Transfer
from vattn.workers.updates import cuda
from vattn.workers.updates.group import TrainerGroup


class TransferReader:
    def __init__(self, device: torch.device, rank: int) -> None:
        self._device, self._rank = device, rank
        self._group: TrainerGroup | None = None
        self._shared: Tensor | None = None  # the buffer that the trainer refills for each chunk
        self._partial: Tensor | None = None  # the bytes of a tensor that crosses the end of a chunk

    def read(self, transfer: Transfer) -> Iterator[Mapping[str, Tensor]]:
        """If this raises or is not read to its end, the rank lets go of the trainer, which may be waiting for it."""
        try:
            if transfer["action"] == "receive":
                yield from self._receive(transfer)
            elif transfer["action"] == "read_shared":
                yield from self._read_shared(transfer)
            else:
                self.close()
                if transfer["action"] == "join":
                    self._group = TrainerGroup(self._device, transfer["timeout"])
                    self._group.join(transfer, self._rank)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._group:
            self._group.close()
        self._group = self._shared = self._partial = None

    def _receive(self, transfer: Receive) -> Iterator[Mapping[str, Tensor]]:
        if not self._group:
            raise RuntimeError("this worker is not in the NCCL group; call /init_weight_transfer_engine again.")
        for chunk in transfer["chunks"]:
            data = torch.empty(chunk["size"], dtype=torch.uint8, device=self._device)
            self._group.receive(data.view(getattr(torch, chunk["dtype"])), transfer["source"])
            yield (weights := self._unpack(chunk, data))
            weights.clear()  # so that one chunk at a time is in memory
            del data
        cuda.free_unused_memory(self._device)

    def _read_shared(self, transfer: ReadShared) -> Iterator[Mapping[str, Tensor]]:
        weights: dict[str, Tensor] = {}
        for chunk in transfer["chunks"]:
            if handles := chunk.get("handles"):
                if (uuid := cuda.gpu_uuid(self._device)) not in handles:
                    raise RuntimeError(f"the trainer has no copy on this GPU, {uuid}. Use NCCL between GPUs.")
                self._shared = cuda.open_shared(handles[uuid], self._device)
            if self._shared is None or len(self._shared) < chunk["size"]:
                raise RuntimeError("the trainer's buffer is not mapped here, or is smaller than its chunk.")
            weights |= self._unpack(chunk, self._shared)
        yield weights
        cuda.synchronize(self._device)  # Once it has our answer, the trainer may change its memory.
        weights.clear()
        if transfer["last"]:
            self._shared = None
            cuda.free_unused_memory(self._device)

    def _unpack(self, chunk: Chunk, data: Tensor) -> dict[str, Tensor]:
        """The weights that end in this chunk. Those that also begin in it are views of `data`."""
        weights = {}
        for piece in (each for each in chunk["pieces"] if each["tensor"]["weights"]):
            tensor, start, end = piece["tensor"], piece["start"], piece["end"]
            values = data[piece["offset"] :][: end - start]
            if len(values) < tensor["size"]:
                if not start:
                    self._partial = data.new_empty(tensor["size"])
                assert self._partial is not None
                self._partial[start:end] = values
                if end < tensor["size"]:
                    continue
                values, self._partial = self._partial, None
            values = values.view(getattr(torch, tensor["dtype"]))
            for each in tensor["weights"]:
                weights[each["name"]] = values[each["offset"] :][: math.prod(each["shape"])].view(each["shape"])
        return weights
