"""The driver's own connection to each rank, for when ranks relay the steps. No step travels over it.

A rank that relays cannot be relied on to report a lost peer, since it may be waiting for that peer in a collective.
"""

import functools
from collections.abc import Callable, Sequence

import grpc

from vattn.protos.watch_pb2 import WatchRequest
from vattn.protos.watch_pb2_grpc import WatchStub
from vattn.workers.transport.channels import OPTIONS, SECRET_KEY, Loss

PROGRESS_SECONDS = 10.0  # as long as the pings allow


class RankWatch:
    def __init__(self, addresses: Sequence[str], secret: str, on_loss: Callable[[Loss], None]) -> None:
        """`on_loss` is called on one of gRPC's threads."""
        self._metadata = [(SECRET_KEY, secret)]
        self._channels = [grpc.insecure_channel(address, OPTIONS) for address in addresses]
        self._stubs = [WatchStub(channel) for channel in self._channels]
        self._calls = [stub.AwaitFailure.future(WatchRequest(), metadata=self._metadata) for stub in self._stubs]
        for rank, call in enumerate(self._calls):
            call.add_done_callback(functools.partial(_report, on_loss, rank))

    def ranks_without(self, results: int) -> list[int]:
        """The ranks that have not finished this many results, or that do not say."""
        calls = [stub.GetProgress.future(WatchRequest(), PROGRESS_SECONDS, self._metadata) for stub in self._stubs]
        return [rank for rank, call in enumerate(calls) if call.exception() or call.result().results < results]

    def close(self) -> None:
        for channel in self._channels:
            channel.close()


def _report(on_loss: Callable[[Loss], None], rank: int, call: grpc.Future) -> None:
    if not call.cancelled():
        error = call.exception()
        on_loss(Loss.of_call(rank, error) if error else Loss(rank, raised=True, details=call.result().error))
