"""A request's log-probabilities, from when the worker sends them until they are written."""

from array import array
from collections.abc import Iterator

from vattn.protos.worker_pb2 import Logprobs

Scored = tuple[int, list[int], list[float]]  # a token's rank; its id and the most likely ids; their log-probabilities


class ScoredTokens:
    """Keeps them in arrays. As objects they would take ten times the memory, and the garbage collector's time.

    One thread may append while another reads.
    """

    __slots__ = "ranks", "token_ids", "values", "width"

    def __init__(self) -> None:
        self.ranks, self.token_ids, self.values = array("i"), array("i"), array("f")
        self.width = 0  # A token has this many of `token_ids` and of `values`, with its own first.

    def __len__(self) -> int:
        return len(self.ranks)

    def extend(self, message: Logprobs, skip: int = 0) -> None:
        """Append the message's tokens, apart from the first `skip`."""
        self.width = len(message.values) // len(message.ranks)
        self.token_ids.fromlist(message.token_ids[skip * self.width :])
        self.values.fromlist(message.values[skip * self.width :])
        self.ranks.fromlist(message.ranks[skip:])  # last, because a reader goes by its length

    def rows(self, start: int = 0, stop: int | None = None) -> Iterator[Scored]:
        for nth, rank in enumerate(self.ranks[start:stop], start):
            row = slice(nth * self.width, (nth + 1) * self.width)
            yield rank, self.token_ids[row].tolist(), self.values[row].tolist()
