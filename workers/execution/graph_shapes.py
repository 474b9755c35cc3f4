"""Which batch shapes get a CUDA graph, and which graph runs a batch.

Larger batches need no graph, as their kernels take longer than their launches.
"""

import bisect
from collections.abc import Sequence

from vattn.workers.batch import BatchShape
from vattn.workers.spec.step_sizes import EFFICIENT_STEP_TOKENS, MATMUL_TILE_ROWS, MAX_STEP_TOKENS_WHILE_STREAMING

DECODE_REQUESTS = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16))  # the sizes of steps that only decode
MIXED_TOKENS = (16, 64, *range(MATMUL_TILE_ROWS, MAX_STEP_TOKENS_WHILE_STREAMING + 1, MATMUL_TILE_ROWS))
MAX_PREFILLS = 32  # in the graph of a mixed step
# The last layer runs for as many requests as its graph has. So the token budgets that the scheduler prefers get a
# second graph, with this many requests.
FEWER_REQUESTS = 256
# Reading a shared prefix once takes other kernels, and so another graph. The warm-up captures those of up to this many
# decodes, and the others are captured when they are first used.
MAX_WARM_SHARING_REQUESTS = 128


def warms_up_with_sharing(shape: BatchShape) -> bool:
    return not shape.prefills and 2 <= shape.requests <= MAX_WARM_SHARING_REQUESTS


class GraphShapes:
    def __init__(self, max_requests: int, max_tokens: int) -> None:
        """With `max_tokens` of 0, no step that has a prefill gets a graph."""
        sizes = _up_to(DECODE_REQUESTS, max_requests)
        self.max_requests = sizes[-1]
        self._decode = [BatchShape(requests, requests, 0) for requests in sizes]
        mixed = [BatchShape(n, min(n, self.max_requests), MAX_PREFILLS) for n in _up_to(MIXED_TOKENS, max_tokens)]
        fewer = [each._replace(requests=FEWER_REQUESTS) for each in mixed if each.tokens % EFFICIENT_STEP_TOKENS == 0]
        self._mixed = sorted(mixed + fewer) if self.max_requests > FEWER_REQUESTS else mixed
        self.all = self._decode + self._mixed

    def to_warm_up(self, only_largest: bool) -> list[BatchShape]:
        """The largest come first, so that the others fit the memory that those leave in the graphs' pool."""
        return self._mixed[-1:] + self._decode[-1:] if only_largest else self.all[::-1]

    def smallest_for(self, batch: BatchShape) -> BatchShape | None:
        """Of the graphs that hold the batch, the one with the fewest tokens, and then with the fewest requests."""
        shapes = self._mixed if batch.prefills else self._decode
        large_enough = shapes[bisect.bisect_left(shapes, (batch.tokens,)) :] if batch.prefills <= MAX_PREFILLS else ()
        return next((shape for shape in large_enough if batch.requests <= shape.requests), None)


def _up_to(sizes: Sequence[int], limit: int) -> Sequence[int]:
    """The sizes up to the first that holds `limit`."""
    return sizes[: bisect.bisect_left(sizes, limit) + 1] if limit else ()
