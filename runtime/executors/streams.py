"""The driver's end of the step streams: one long-lived gRPC call to each rank."""

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence

import grpc

from vattn.protos.worker_pb2 import Command, Result
from vattn.runtime.executors.base import WorkersLostError
from vattn.workers.transport.service import OPTIONS, SECRET_KEY

# A rank's death makes its peers fail too, and their errors may come first.
GATHER_FAILURES_SECONDS = 0.3
WAIT_SLICES = 20


class StepStreams:
    def __init__(self, addresses: Sequence[str], secret: str) -> None:
        self._outboxes: list[queue.SimpleQueue[bytes | None]] = [queue.SimpleQueue() for _ in addresses]
        self._inbox: queue.SimpleQueue[tuple[int, Result | grpc.RpcError]] = queue.SimpleQueue()
        self._results: list[deque[Result]] = [deque() for _ in addresses]
        self._channels = [grpc.insecure_channel(address, OPTIONS) for address in addresses]
        for rank, (channel, outbox) in enumerate(zip(self._channels, self._outboxes, strict=True)):
            # Not the generated stub, which would serialise each command once for every rank.
            run = channel.stream_stream("/vattn.internal.Worker/Run", response_deserializer=Result.FromString)
            call = run(iter(outbox.get, None), metadata=[(SECRET_KEY, secret)])
            threading.Thread(target=self._read, args=(rank, call), name=f"vattn-rank-{rank}", daemon=True).start()

    def send(self, command: Command) -> None:
        message = command.SerializeToString()
        for outbox in self._outboxes:
            outbox.put(message)

    def receive(self, timeout: float, flag: str = "--step-timeout") -> Result:
        """Wait for every rank's oldest result, and merge them. `flag` is the setting that `timeout` comes from."""
        while not all(self._results):
            rank, item = self._next(timeout, flag)
            if not isinstance(item, Result):
                raise self._failure(rank, item)
            self._results[rank].append(item)
        result, *others = [results.popleft() for results in self._results]
        for other in others:
            _merge(result, other)
        return result

    def close(self) -> None:
        for outbox, channel in zip(self._outboxes, self._channels, strict=True):
            outbox.put(None)
            channel.close()

    def _next(self, timeout: float, flag: str) -> tuple[int, Result | grpc.RpcError]:
        # Wait in slices, so that time which this process spends suspended does not count against the workers.
        for _ in range(WAIT_SLICES):
            try:
                return self._inbox.get(timeout=timeout / WAIT_SLICES)
            except queue.Empty:
                pass
        silent = [str(rank) for rank, results in enumerate(self._results) if not results]
        raise WorkersLostError(
            f"Rank{'s' * (len(silent) > 1)} {', '.join(silent)} did not finish a step in {timeout:g} s; see {flag}."
        )

    def _read(self, rank: int, call: Iterator[Result]) -> None:
        try:
            for result in call:
                self._inbox.put((rank, result))
        except grpc.RpcError as error:
            self._inbox.put((rank, error))

    def _failure(self, rank: int, first: grpc.RpcError) -> WorkersLostError:
        time.sleep(GATHER_FAILURES_SECONDS if len(self._results) > 1 else 0)
        errors = [(rank, first)]
        with contextlib.suppress(queue.Empty):
            while True:
                rank, item = self._inbox.get_nowait()
                errors += [] if isinstance(item, Result) else [(rank, item)]
        for rank, error in errors:
            if error.code() != grpc.StatusCode.INTERNAL:
                return WorkersLostError(f"Rank {rank} died or stopped answering ({error.details()}).")
        return WorkersLostError(f"Rank {errors[0][0]} failed: {first.details()}")


def _merge(result: Result, other: Result) -> None:
    """Keep rank 0's tokens, with the least memory, the longest stall and the first error of any rank."""
    if result.HasField("control"):
        result.control.error = result.control.error or other.control.error
        return
    step = result.step
    step.pool_bytes = min(step.pool_bytes, other.step.pool_bytes)
    step.stalled_seconds = max(step.stalled_seconds, other.step.stalled_seconds)
    step.memory_low |= other.step.memory_low
