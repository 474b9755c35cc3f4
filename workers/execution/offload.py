"""Blocks of the cache in host memory, and the copies to and from them."""

import contextlib
import time
from collections.abc import Iterator, Sequence

import torch

from vattn.kvmem.geometry import round_up
from vattn.kvmem.mapper import Mapper
from vattn.kvmem.sizes import format_size
from vattn.protos.worker_pb2 import Step, Transfer
from vattn.workers.execution.host_memory import HostBuffer
from vattn.workers.spec.errors import ConfigError
from vattn.workers.spec.worker_config import HOST_BLOCK_TOKENS


class Offload:
    """On a GPU the memory is pinned, and blocks are saved on a stream of their own while the step computes."""

    def __init__(self, mapper: Mapper, size: int) -> None:
        self._mapper, self._device = mapper, mapper.backend.device
        block_bytes = HOST_BLOCK_TOKENS * mapper.geometry.token_bytes
        self.blocks = size // block_bytes
        least = block_bytes + round_up(mapper.geometry.state_bytes, block_bytes)
        if size < least:
            raise ConfigError(f"--kv-offloading-size must give each worker at least {format_size(least)}.")
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        try:
            self._buffer = HostBuffer(self.blocks * block_bytes, self._device)
        except RuntimeError as error:
            raise ConfigError(f"Could not get {format_size(size)} for --kv-offloading-size: {error}") from error
        self._host = self._buffer.bytes.view(self.blocks, block_bytes)

    def token_seconds(self) -> float:
        """How long a token takes to come back to the GPU."""
        source = self._host[:8]
        target = source.to(self._device)
        start = time.perf_counter()
        target.copy_(source)
        return (time.perf_counter() - start) / (len(source) * HOST_BLOCK_TOKENS)

    @contextlib.contextmanager
    def around(self, step: Step) -> Iterator[None]:
        """Queue the step's copies. Its forward pass is queued inside the block."""
        for on_device, on_host in self._pairs(step.restores):
            on_device.copy_(on_host, non_blocking=True)
        if self._stream and step.saves:
            self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            for on_device, on_host in self._pairs(step.saves):
                on_host.copy_(on_device, non_blocking=True)
        yield
        if self._stream and step.saves:  # the step ends only when its blocks are saved, so that its fence covers them
            torch.cuda.current_stream().wait_stream(self._stream)

    def close(self) -> None:
        self._buffer.close()

    def _pairs(self, transfers: Sequence[Transfer]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each copy's two ends, on the device and on the host. Both are [tokens, buffers, bytes], or [bytes]."""
        for transfer in transfers:
            if transfer.HasField("state_block"):
                block = self._host[transfer.block]
                state = self._mapper.state_view(transfer.req_id)[transfer.state_block * len(block) :][: len(block)]
                yield state, block[: len(state)]
                continue
            views = self._mapper.token_views(transfer.req_id, transfer.start, transfer.end)
            first = transfer.start % HOST_BLOCK_TOKENS
            parts = self._host[transfer.block].split([HOST_BLOCK_TOKENS * view[0].numel() for view in views])
            for view, part in zip(views, parts, strict=True):
                yield view, part.view(HOST_BLOCK_TOKENS, *view.shape[1:])[first : first + len(view)]
