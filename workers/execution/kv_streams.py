"""The TCP connections that carry a prompt's cache from a prefill rank's host memory to a decode rank's.

The sender writes the stream's key, and then pieces: each is its end position, followed by its bytes. Plain sockets
read and write a tensor's memory without the GIL, so a transfer does not hold up the thread that launches kernels.
"""

import contextlib
import queue
import socket
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from vattn.kvmem.backends.base import Mark
from vattn.protos.worker_pb2 import KvProgress, KvTransfers
from vattn.workers.spec.worker_config import KV_STREAM_KEY_BYTES

POSITION_BYTES = 4
MAX_RECEIVED_PIECES = 4  # of one stream, that wait in host memory. Beyond that, TCP makes the sender wait.
KEY_SECONDS = 10  # how long a new connection has to show its key
MAX_WITHOUT_KEY = 64  # connections that have yet to show one; further ones are closed at once

Report = Callable[[KvProgress], None]


class Piece(NamedTuple):
    """The positions [start, end) of a stream, in host memory."""

    start: int
    end: int
    data: torch.Tensor  # bytes


class _Stream:
    def __init__(self, message: KvTransfers.Stream, report: Report) -> None:
        self.num_tokens = message.num_tokens
        self._message, self._report = message, report
        self._connection: socket.socket | None = None
        self._is_closed = False

    def close(self) -> None:
        """It does not wait for the stream's thread, which ends at its next read or write."""
        self._is_closed = True
        if self._connection:
            _interrupt(self._connection)

    @contextlib.contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        """No error of a stream may stop the worker, since the prompt can still be computed."""
        try:
            yield
        except Exception as error:
            self._report(KvProgress(key=self._message.key, error=f"{type(error).__name__}: {error}"))


class Sender(_Stream):
    def __init__(self, message: KvTransfers.Stream, report: Report, address: str) -> None:
        super().__init__(message, report)
        self._pieces: queue.SimpleQueue[tuple[Piece, Mark] | None] = queue.SimpleQueue()
        threading.Thread(target=self._send_all, args=(address,), name="vattn-kv-sender", daemon=True).start()

    def send(self, piece: Piece, filled: Mark) -> None:
        """The piece goes out once the device has passed `filled`."""
        self._pieces.put((piece, filled))

    def close(self) -> None:
        super().close()
        self._pieces.put(None)

    def _send_all(self, address: str) -> None:
        (host, _, port), key = address.rpartition(":"), self._message.key
        with self._reporting_errors(), socket.create_connection((host, int(port)), self._message.timeout) as connection:
            self._connection = connection
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.sendall(key)
            while (item := self._pieces.get()) and not self._is_closed:
                piece, filled = item
                filled.synchronize()
                connection.sendall(piece.end.to_bytes(POSITION_BYTES))
                connection.sendall(piece.data.numpy().data)
                self._report(KvProgress(key=key, position=piece.end))


class Receiver(_Stream):
    def __init__(
        self, message: KvTransfers.Stream, report: Report, new_piece: Callable[[int, int, int], Piece], has_state: bool
    ) -> None:
        """`new_piece` allocates one, given its start, its end and the stream's `num_tokens`."""
        super().__init__(message, report)
        self._new_piece, self._end = new_piece, message.num_tokens + has_state
        self._pieces: deque[Piece] = deque()
        self._room = threading.Semaphore(MAX_RECEIVED_PIECES)

    def take(self, start: int, end: int) -> Iterator[Piece]:
        """The pieces that overlap [start, end), which must have been reported. Those that end within it are dropped."""
        while start < end:
            yield (piece := self._pieces[0])
            if (start := piece.end) <= end:
                self._pieces.popleft()
                self._room.release()

    def close(self) -> None:
        super().close()
        self._room.release()

    def receive_all(self, connection: socket.socket) -> None:
        self._connection, position = connection, self._message.start
        with self._reporting_errors():
            while position < self._end and self._room.acquire() and not self._is_closed:
                end = int.from_bytes(_read(connection, POSITION_BYTES))
                if not position < end <= (self.num_tokens if position < self.num_tokens else self._end):
                    raise ValueError(f"A piece from {position} to {end} does not belong in this stream.")
                piece = self._new_piece(position, end, self.num_tokens)
                _read_into(connection, piece.data.numpy().data)
                self._pieces.append(piece)
                self._report(KvProgress(key=self._message.key, position=(position := end)))


class Listener:
    """It gives each connection to the receiver whose key it shows. A key works once."""

    def __init__(self, host: str) -> None:
        self.expected: dict[bytes, Receiver] = {}
        self._socket = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.address = f"{host}:{self._socket.getsockname()[1]}"
        self._closed, self._room = threading.Event(), threading.Semaphore(MAX_WITHOUT_KEY)
        threading.Thread(target=self._accept_all, name="vattn-kv-listener", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        _interrupt(self._socket)

    def _accept_all(self) -> None:
        with self._socket:
            while not self._closed.is_set():
                try:
                    connection, _ = self._socket.accept()
                except OSError:  # It is closed, or the process has no file descriptor left for now.
                    self._closed.wait(0.1)
                    continue
                if not self._room.acquire(blocking=False):
                    connection.close()
                    continue
                try:
                    threading.Thread(target=self._serve, args=(connection,), name="vattn-kv-in", daemon=True).start()
                except RuntimeError:  # The process has no thread left for now.
                    self._room.release()
                    connection.close()

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            try:
                connection.settimeout(KEY_SECONDS)
                key = _read(connection, KV_STREAM_KEY_BYTES)
            finally:
                self._room.release()
            if receiver := self.expected.pop(key, None):
                connection.settimeout(None)  # The driver closes a stream that makes no progress.
                receiver.receive_all(connection)


def _interrupt(connection: socket.socket) -> None:
    """Wake the thread that waits on a socket. That thread then closes it."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _read(connection: socket.socket, size: int) -> bytes:
    _read_into(connection, buffer := memoryview(bytearray(size)))
    return bytes(buffer)


def _read_into(connection: socket.socket, buffer: memoryview) -> None:
    while buffer:
        if not (size := connection.recv_into(buffer, 0, socket.MSG_WAITALL)):
            raise ConnectionError("The sender has closed the connection.")
        buffer = buffer[size:]
