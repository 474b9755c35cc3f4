"""Cuts a step's decode attention into equal pieces of work, whatever the requests' lengths. Plain numpy."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vattn.workers.transfer import Ints, padded

ROW_TILES = 2  # what it costs a lane to start on another request
QUERY_KEYS = 256  # what it costs prefill to start on a query
SCORES_PER_READ = 122  # of prefill, for each K and V that decoding reads; tuned on an H100


@dataclass(frozen=True)
class DecodeShape:
    lanes: int  # programs for each KV head; each works through a list of segments
    tile: int  # tokens that a program reads at a time
    prefix_lanes: int = 0  # the same for shared prefixes, whose programs have one segment each
    prefix_rows: int = 0  # requests whose queries one such program takes

    def max_parts(self, rows: int, shared: bool) -> int:
        """Partial results that the merge may have to read."""
        return 2 * self.lanes + (2 * rows + self.prefix_lanes * self.prefix_rows if shared else 0)


def plan_decode(
    shape: DecodeShape,
    req_ids: Ints,
    lengths: Ints,
    prefixes: Sequence[tuple[int, Ints]],
    rows: int,
    window: int | None = None,
    first_row: int = 0,
) -> dict[str, Ints]:
    """The kernels' tables. Their sizes depend only on `rows` and on whether there are prefixes, as graphs need.

    `prefixes` pairs a length with the rows whose first tokens of that length are the same. Under a `window` they
    go unused: each row reads only its own last tokens. The rows' queries begin at `first_row` of the step's.
    """
    count = len(lengths)
    prefixes = [(length - length % shape.tile, members) for length, members in prefixes if length >= shape.tile]
    firsts, prefix_parts = np.zeros(count, np.int64), np.zeros(count, np.int64)
    if window:
        firsts, prefixes = np.maximum(lengths - window, firsts), []
    tables = _plan_prefixes(shape, req_ids, prefixes, firsts, prefix_parts, rows) if prefixes else {}

    # Lay the rows' tiles end to end, and cut that line into one stretch for each lane.
    edges = np.concatenate([[0], np.cumsum(-(-(lengths - firsts) // shape.tile) + ROW_TILES)])
    cuts = np.arange(shape.lanes + 1) * edges[-1] // shape.lanes
    marks = np.union1d(edges, cuts)
    row = np.searchsorted(edges, marks[:-1], "right") - 1
    first_tile, end_tile = np.maximum(marks[:-1] - edges[row] - ROW_TILES, 0), marks[1:] - edges[row] - ROW_TILES
    real = end_tile > first_tile
    row, first_tile, end_tile = row[real], first_tile[real], end_tile[real]

    # A row in one piece is written straight out. The others' parts lie side by side, the prefix's first.
    parts = np.bincount(row, minlength=count) + prefix_parts
    parts[parts == 1] = 0
    first_part = np.cumsum(parts) - parts
    nth = np.arange(len(row)) - np.searchsorted(row, row)
    part = np.where(parts[row] > 0, first_part[row] + prefix_parts[row] + nth, -1)
    first, end = firsts[row] + first_tile * shape.tile, np.minimum(firsts[row] + end_tile * shape.tile, lengths[row])
    merged = np.flatnonzero(parts)
    tables["lanes"] = np.searchsorted(marks[:-1][real], cuts)
    tables["segments"] = padded(np.stack([first_row + row, req_ids[row], first, end, part], 1), rows + shape.lanes)
    merges = np.stack([first_row + merged, first_part[merged], parts[merged]], 1)
    tables["merges"] = padded(merges, rows if prefixes else min(rows, shape.lanes))
    if prefixes:
        members = np.concatenate([members for _, members in prefixes])
        tables["members"] = padded(np.stack([first_row + members, first_part[members]], 1), rows)
    return tables


def outlasts_prefill(lengths: Ints, queries: Ints, span_lengths: Ints, window: int | None, group: int) -> bool:
    """Whether decoding rows of these lengths outlasts the spans, even on fewer multiprocessors.

    A KV head has `group` query heads.
    """
    read, seen = (np.minimum(each, window) if window else each for each in (lengths, span_lengths - queries // 2))
    return bool(read.sum() * SCORES_PER_READ > (queries * (seen + QUERY_KEYS)).sum() * group)


def _plan_prefixes(
    shape: DecodeShape, req_ids: Ints, prefixes: Sequence[tuple[int, Ints]], firsts: Ints, parts: Ints, rows: int
) -> dict[str, Ints]:
    """Fills in `firsts` and `parts`: where each row's own tokens begin, and how many parts its prefix has."""
    total = sum(length * -(-len(members) // shape.prefix_rows) for length, members in prefixes)
    pieces, offset = [], 0
    for length, members in prefixes:
        tiles = length // shape.tile
        splits = min(max(length * shape.prefix_lanes // total, 1), tiles)
        bounds = [split * tiles // splits * shape.tile for split in range(splits + 1)]
        for start in range(0, len(members), shape.prefix_rows):
            size = min(shape.prefix_rows, len(members) - start)
            pieces += [(req_ids[members[0]], *bounds[n : n + 2], offset + start, size, n) for n in range(splits)]
        firsts[members], parts[members] = length, splits
        offset += len(members)
    pieces.sort(key=lambda piece: piece[1] - piece[2])  # the longest start first
    most = shape.prefix_lanes + rows // 2 + rows // shape.prefix_rows
    return {"pieces": padded(np.array(pieces), most)}
