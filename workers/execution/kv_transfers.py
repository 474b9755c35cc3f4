"""A rank's part in prefill apart from decode: it copies ranges of slots to and from the streams of `kv_streams.py`.

The copies are queued behind a step's kernels, on the same stream. So they include a drafter's K and V, and the fence
that keeps the step's pages mapped covers them too.
"""

import contextlib
import queue
from collections.abc import Iterator

import torch
from torch import Tensor

from vattn.kvmem.mapper import Mapper
from vattn.protos.worker_pb2 import KvProgress, KvTransfers, Step, StepResult
from vattn.workers.execution.kv_streams import Listener, Piece, Receiver, Sender

PIECE_BYTES = 64 << 20  # the most tokens' bytes in a piece. Torch rounds pinned memory up to a power of two.


class RankTransfers:
    """It has no socket, thread or memory until a step opens a stream."""

    def __init__(self, mapper: Mapper, rank: int) -> None:
        self.host: str | None = None  # its node's address, if that may be another than its driver's
        self._mapper, self._rank = mapper, rank
        self._streams: dict[bytes, Sender | Receiver] = {}  # by key
        self._listener: Listener | None = None
        self._progress: queue.SimpleQueue[KvProgress] = queue.SimpleQueue()
        self._pending: KvTransfers | None = None

    def start_step(self, step: Step) -> None:
        self._pending = step.kv_transfers if step.HasField("kv_transfers") else None

    def finish_step(self) -> None:
        """Call it once all of the step's kernels are queued."""
        if not self._pending:
            return
        for message in self._pending.opened:
            self._open(message)
        for copy in self._pending.copies:
            if isinstance(stream := self._streams[copy.key], Sender):
                self._copy_out(copy, stream)
            else:
                self._copy_in(copy, stream)
        for key in self._pending.closed:
            self._close_stream(key)

    def write_progress(self, result: StepResult) -> None:
        while not self._progress.empty():
            progress = self._progress.get()
            progress.rank = self._rank
            result.kv_progress.append(progress)

    def close(self) -> None:
        for key in list(self._streams):
            self._close_stream(key)
        if self._listener:
            self._listener.close()

    def _open(self, message: KvTransfers.Stream) -> None:
        key, report = message.key, self._progress.put
        if message.receivers:
            self._streams[key] = Sender(message, report, message.receivers[self._rank])
            return
        receiver = self._streams[key] = Receiver(
            message, report, self._new_piece, has_state=bool(self._mapper.geometry.state_bytes)
        )
        try:
            self._listener = self._listener or Listener(self.host or message.driver_host)
        except OSError as error:
            report(KvProgress(key=key, error=f"It cannot listen: {error}"))
        else:
            self._listener.expected[key] = receiver
            report(KvProgress(key=key, address=self._listener.address))

    def _close_stream(self, key: bytes) -> None:
        self._streams.pop(key).close()
        if self._listener:
            self._listener.expected.pop(key, None)

    def _copy_out(self, copy: KvTransfers.Copy, sender: Sender) -> None:
        piece_tokens, num_tokens = max(PIECE_BYTES // self._mapper.geometry.token_bytes, 1), sender.num_tokens
        starts = [*range(copy.start, min(copy.end, num_tokens), piece_tokens), *range(num_tokens, copy.end)]
        for start, end in zip(starts, [*starts[1:], copy.end], strict=True):
            piece = self._new_piece(start, end, num_tokens)
            for in_slot, on_host in self._pairs(copy, piece, num_tokens):
                on_host.copy_(in_slot, non_blocking=True)
            sender.send(piece, self._mapper.backend.mark())

    def _copy_in(self, copy: KvTransfers.Copy, receiver: Receiver) -> None:
        """A piece may be dropped at once: torch does not reuse pinned memory before the copies from it have run."""
        for piece in receiver.take(copy.start, copy.end):
            for in_slot, on_host in self._pairs(copy, piece, receiver.num_tokens):
                in_slot.copy_(on_host, non_blocking=True)

    def _new_piece(self, start: int, end: int, num_tokens: int) -> Piece:
        """A receiver's thread calls this too, and would otherwise pin the memory through GPU 0."""
        geometry, device = self._mapper.geometry, self._mapper.backend.device
        size = geometry.state_bytes if start == num_tokens else (end - start) * geometry.token_bytes
        on_gpu = device.type == "cuda"
        with torch.cuda.device(device) if on_gpu else contextlib.nullcontext():
            return Piece(start, end, torch.empty(size, dtype=torch.uint8, pin_memory=on_gpu))

    def _pairs(self, copy: KvTransfers.Copy, piece: Piece, num_tokens: int) -> Iterator[tuple[Tensor, Tensor]]:
        """What the copy and the piece have in common, in the slot and in the piece: a pair for each group of layers."""
        if piece.start == num_tokens:
            yield self._mapper.state_view(copy.req_id), piece.data
            return
        views = self._mapper.token_views(copy.req_id, piece.start, piece.end)  # each is [tokens, buffers, bytes]
        tokens = slice(max(copy.start - piece.start, 0), copy.end - piece.start)
        for view, part in zip(views, piece.data.split([view.numel() for view in views]), strict=True):
            yield view[tokens], part.view(view.shape)[tokens]
