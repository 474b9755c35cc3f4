"""Cuts a step's decode attention into equal partitions of work, whatever the requests' lengths. Plain numpy."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vattn.workers.attention.inputs import DecodeInputs, SharedPrefixInputs
from vattn.workers.batch import SharedPrefix
from vattn.workers.transfer import Ints, padded

REQUEST_COST_TILES = 2  # what it costs a program to start on another request, in tiles that it could have read
QUERY_COST_KEYS = 256  # what it costs prefill to start on a query, in keys that it could have scored
SCORES_PER_READ = 122  # prefill computes this many scores while decode reads one K and V; tuned on an H100


@dataclass(frozen=True)
class DecodeGrid:
    """How the kernels that will run divide their work."""

    partitions: int  # programs for each KV head; each works through a list of segments
    tile: int  # tokens that a program reads at a time
    prefix_programs: int = 0  # programs for each KV head that read shared prefixes, one segment each
    prefix_requests: int = 0  # how many requests' queries one such program takes

    def max_partial_results(self, requests: int, shared_prefixes: bool) -> int:
        for_prefixes = 2 * requests + self.prefix_programs * self.prefix_requests
        return 2 * self.partitions + (for_prefixes if shared_prefixes else 0)


def plan_decode(
    grid: DecodeGrid,
    req_ids: Ints,
    lengths: Ints,
    prefixes: Sequence[SharedPrefix],
    padded_requests: int,
    window: int | None = None,
    first_row: int = 0,
) -> DecodeInputs[Ints]:
    """The arrays' sizes depend only on `padded_requests`, and on whether there are prefixes.

    Under a `window` the prefixes go unused, since each request reads only its own last tokens. The requests' queries
    begin at `first_row` of the step's.
    """
    count, tile = len(lengths), grid.tile
    prefixes = [SharedPrefix(length - length % tile, rows) for length, rows in prefixes if length >= tile]
    own_starts, prefix_partials = np.zeros(count, np.int64), np.zeros(count, np.int64)
    if window:
        own_starts, prefixes = np.maximum(lengths - window, own_starts), []
    prefix_segments = _plan_prefixes(grid, req_ids, prefixes, own_starts, prefix_partials)

    # Lay the requests' tiles end to end, and cut that line into equal partitions.
    edges = np.concatenate([[0], np.cumsum(-(-(lengths - own_starts) // tile) + REQUEST_COST_TILES)])
    cuts = np.arange(grid.partitions + 1) * edges[-1] // grid.partitions
    bounds = np.sort(np.concatenate([edges, cuts]))  # A bound that comes twice only makes an empty segment.
    row = np.searchsorted(edges, bounds[:-1], "right") - 1
    first_tile = np.maximum(bounds[:-1] - edges[row] - REQUEST_COST_TILES, 0)
    end_tile = bounds[1:] - edges[row] - REQUEST_COST_TILES
    has_tokens = end_tile > first_tile
    row, first_tile, end_tile = row[has_tokens], first_tile[has_tokens], end_tile[has_tokens]

    # A request in one segment is written straight out. The others' partial results lie side by side, a prefix's first.
    partials = np.bincount(row, minlength=count) + prefix_partials
    partials[partials == 1] = 0
    first_partial = np.cumsum(partials) - partials
    nth = np.arange(len(row)) - np.searchsorted(row, row)
    partial = np.where(partials[row] > 0, first_partial[row] + prefix_partials[row] + nth, -1)
    first, end = own_starts[row] + first_tile * tile, np.minimum(own_starts[row] + end_tile * tile, lengths[row])
    segments = np.stack([first_row + row, req_ids[row], first, end, partial], 1)
    merged = np.flatnonzero(partials)
    merges = np.stack([first_row + merged, first_partial[merged], partials[merged]], 1)
    shared = None
    if prefixes:
        rows = np.concatenate([prefix.rows for prefix in prefixes])
        max_segments = grid.prefix_programs + padded_requests // 2 + padded_requests // grid.prefix_requests
        members = np.stack([first_row + rows, first_partial[rows]], 1)
        shared = SharedPrefixInputs(padded(np.array(prefix_segments), max_segments), padded(members, padded_requests))
    return DecodeInputs(
        partition_starts=np.searchsorted(bounds[:-1][has_tokens], cuts),
        segments=padded(segments, padded_requests + grid.partitions),
        merges=padded(merges, padded_requests if prefixes else min(padded_requests, grid.partitions)),
        shared_prefixes=shared,
    )


def plan_unsplit(
    grid: DecodeGrid, req_ids: Ints, lengths: Ints, padded_requests: int, window: int, first_row: int
) -> DecodeInputs[Ints]:
    """`plan_decode` for a short window. Each request is one segment, so nothing is left to merge."""
    rows = np.arange(len(lengths))
    segments = np.stack(
        [first_row + rows, req_ids, np.maximum(lengths - window, 0), lengths, np.full_like(rows, -1)], 1
    )
    partition_starts = np.arange(grid.partitions + 1) * len(rows) // grid.partitions
    return DecodeInputs(partition_starts, padded(segments, padded_requests), np.zeros((0, 3), np.int32))


class DecodePlans:
    """`plan_decode` for steps that only decode.

    Until a request reaches a new tile, a step's plan is the last one with later ends, and under a window with later
    starts too. That costs the host much less.
    """

    def __init__(self) -> None:
        self._key: object = None
        self._inputs: DecodeInputs[Ints]
        self._starts: Ints  # for each request, the first token of its window in that plan
        self._rows: Ints  # for each segment, its request
        self._last_segments: Ints  # for each request, the index of its last segment

    def __call__(
        self,
        grid: DecodeGrid,
        req_ids: Ints,
        lengths: Ints,
        prefixes: Sequence[SharedPrefix],
        padded_requests: int,
        window: int | None,
    ) -> DecodeInputs[Ints]:
        own = np.minimum(lengths, window) if window else lengths
        sharing = [(length, rows.tolist()) for length, rows in prefixes]
        key = grid, req_ids.tolist(), ((own - 1) // grid.tile).tolist(), sharing, padded_requests, window
        if key != self._key:
            self._key, self._inputs = key, plan_decode(grid, req_ids, lengths, prefixes, padded_requests, window)
            self._starts, self._rows = lengths - own, self._inputs.segments[: self._inputs.partition_starts[-1], 0]
            self._last_segments = self._rows.searchsorted(np.arange(len(lengths)), "right") - 1
        segments = self._inputs.segments.copy()
        if window:
            segments[: len(self._rows), 2:4] += (lengths - own - self._starts)[self._rows, None]
        segments[self._last_segments, 3] = lengths
        return self._inputs._replace(segments=segments)


def outlasts_prefill(lengths: Ints, queries: Ints, prefill_lengths: Ints, window: int | None, gqa_ratio: int) -> bool:
    """Whether decodes of these `lengths` take longer than the prefills, even if those run on fewer SMs.

    A KV head has `gqa_ratio` query heads.
    """
    read, seen = (np.minimum(each, window) if window else each for each in (lengths, prefill_lengths - queries // 2))
    return bool(read.sum() * SCORES_PER_READ > (queries * (seen + QUERY_COST_KEYS)).sum() * gqa_ratio)


def _plan_prefixes(
    grid: DecodeGrid, req_ids: Ints, prefixes: Sequence[SharedPrefix], own_starts: Ints, partials: Ints
) -> list[tuple[int, ...]]:
    """The prefixes' segments. It also fills in where each request's own tokens start, and its prefix's partials."""
    total = sum(length * -(-len(rows) // grid.prefix_requests) for length, rows in prefixes)
    segments: list[tuple[int, ...]] = []
    offset = 0
    for length, rows in prefixes:
        tiles = length // grid.tile
        splits = min(max(length * grid.prefix_programs // total, 1), tiles)
        bounds = [split * tiles // splits * grid.tile for split in range(splits + 1)]
        for start in range(0, len(rows), grid.prefix_requests):
            size = min(grid.prefix_requests, len(rows) - start)
            segments += [(req_ids[rows[0]], *bounds[n : n + 2], offset + start, size, n) for n in range(splits)]
        own_starts[rows], partials[rows] = length, splits
        offset += len(rows)
    return sorted(segments, key=lambda segment: segment[1] - segment[2])  # the longest are launched first
