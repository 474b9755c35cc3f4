"""What both ends of a connection to a rank agree on: gRPC's options, the metadata, and how a loss is reported."""

from typing import NamedTuple, Self

import grpc

SECRET_KEY = "vattn-secret"
RELAY_KEY = "vattn-relay-to"  # has an entry "RANK ADDRESS" for each rank that the called one must pass commands on to
LOST_RANK_KEY = "vattn-lost-rank"  # in the trailing metadata of a rank that reports the loss of another
OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_metadata_size", 1 << 20),  # It lists the ranks to relay to, of which the default has room for about 100.
    ("grpc.enable_http_proxy", 0),
    ("grpc.so_reuseport", 0),
    # A frozen process or a cut cable answers no pings, so the caller notices within about 10 s.
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 8000),
    ("grpc.http2.ping_timeout_ms", 8000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
]
# Only the caller gives up on silence: a driver that was stopped with Ctrl-Z may come back.
SERVER_OPTIONS = [option for option in OPTIONS if "keepalive" not in option[0] and "ping_timeout" not in option[0]]


class Loss(NamedTuple):
    """Why a rank will give no more results."""

    rank: int
    raised: bool  # A command raised an error there. Otherwise the rank has died or stopped answering.
    details: str

    @classmethod
    def of_call(cls, rank: int, error: grpc.RpcError) -> Self:
        """From the error of a call to `rank`, which may be about a rank that it relays to."""
        lost = dict(error.trailing_metadata() or ()).get(LOST_RANK_KEY, rank)
        return cls(int(lost), error.code() == grpc.StatusCode.INTERNAL, error.details())

    def report(self, context: grpc.ServicerContext) -> None:
        """End a call so that `of_call` gives its caller this loss."""
        context.set_trailing_metadata([(LOST_RANK_KEY, str(self.rank))])
        context.abort(grpc.StatusCode.INTERNAL if self.raised else grpc.StatusCode.UNAVAILABLE, self.details)
