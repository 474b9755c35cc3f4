"""Sends commands to a group of ranks and merges their results. The driver and the ranks that relay both use it.

Each stream costs its caller CPU time at every step, in grpcio's Python threads. So nobody has more than two: the ranks
form a binary tree, in which a rank passes each command on to its children and adds their results to its own.
"""

import queue
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import grpc

from vattn.protos.worker_pb2 import Command, Result
from vattn.workers.transport.channels import OPTIONS, RELAY_KEY, SECRET_KEY, Loss


class Peer(NamedTuple):
    rank: int
    address: str


def subtrees(peers: Sequence[Peer]) -> list[Sequence[Peer]]:
    """Up to two runs of consecutive ranks. The first rank of each relays to the rest of it.

    So the ranks of a node mostly relay among themselves, and merging the runs in order keeps the ranks' order.
    """
    return [half for half in (peers[: len(peers) // 2], peers[len(peers) // 2 :]) if half]


def peers_to_relay_to(context: grpc.ServicerContext) -> list[Peer]:
    """Those that the caller's `Fanout` has left to this rank."""
    entries = [value.split() for key, value in context.invocation_metadata() if key == RELAY_KEY]
    return [Peer(int(rank), address) for rank, address in entries]


class Fanout:
    """One long-lived gRPC call to the first rank of each subtree."""

    def __init__(self, trees: Sequence[Sequence[Peer]], secret: str) -> None:
        self._inbox: queue.SimpleQueue[tuple[int, Result] | Loss] = queue.SimpleQueue()
        self._results: dict[int, deque[Result]] = {root.rank: deque() for root, *_ in trees}
        self._outboxes: list[queue.SimpleQueue[bytes | None]] = [queue.SimpleQueue() for _ in trees]
        self._channels = [grpc.insecure_channel(root.address, OPTIONS) for root, *_ in trees]
        for (root, *rest), channel, outbox in zip(trees, self._channels, self._outboxes, strict=True):
            # Not the generated stub, which would serialise each command once for every stream.
            run = channel.stream_stream("/vattn.internal.Worker/Run", response_deserializer=Result.FromString)
            relayed = [(RELAY_KEY, f"{rank} {address}") for rank, address in rest]
            call = run(iter(outbox.get, None), metadata=[(SECRET_KEY, secret), *relayed])
            name = f"vattn-rank-{root.rank}"
            threading.Thread(target=self._read, args=(root.rank, call), name=name, daemon=True).start()

    def send(self, command: Command) -> None:
        message = command.SerializeToString()
        for outbox in self._outboxes:
            outbox.put(message)

    def receive(self, timeout: float | None = None) -> Result | Loss:
        """The merge of every rank's oldest result. It raises `queue.Empty` if nothing arrives for `timeout` seconds."""
        while not all(self._results.values()):
            if isinstance(item := self._inbox.get(timeout=timeout), Loss):
                return item
            self._results[item[0]].append(item[1])
        result, *others = [results.popleft() for results in self._results.values()]
        for other in others:
            merge(result, other)
        return result

    def awaited_ranks(self) -> list[int]:
        """Of the ranks that it calls, those whose result `receive` still lacks."""
        return [rank for rank, results in self._results.items() if not results]

    def add_loss(self, loss: Loss) -> None:
        """Have `receive` return a loss that was noticed in another way. Any thread may call this."""
        self._inbox.put(loss)

    def take_losses(self) -> list[Loss]:
        """Those that `receive` has not returned. The results among them are dropped."""
        items = [self._inbox.get() for _ in range(self._inbox.qsize())]
        return [item for item in items if isinstance(item, Loss)]

    def close(self) -> None:
        for outbox, channel in zip(self._outboxes, self._channels, strict=True):
            outbox.put(None)
            channel.close()

    def _read(self, rank: int, call: Iterator[Result]) -> None:
        try:
            for result in call:
                self._inbox.put((rank, result))
        except grpc.RpcError as error:
            self.add_loss(Loss.of_call(rank, error))
        else:
            self.add_loss(Loss(rank, raised=False, details="its stream has ended"))


def merge(result: Result, later: Result) -> None:
    """Keep the first tokens of any rank, with the least memory, the longest stall and the first error."""
    if result.HasField("control"):
        result.control.error = result.control.error or later.control.error
        return
    step = result.step
    if later.step.counts and not step.counts:  # Only the last pipeline stage has tokens.
        merge(later, result)
        result.CopyFrom(later)
        return
    step.pool_bytes = min(step.pool_bytes, later.step.pool_bytes)
    step.stalled_seconds = max(step.stalled_seconds, later.step.stalled_seconds)
    step.memory_low |= later.step.memory_low
    step.kv_progress.extend(later.step.kv_progress)
