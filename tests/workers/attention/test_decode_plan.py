from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vattn.workers.attention.decode_plan import (
    REQUEST_COST_TILES,
    DecodeGrid,
    DecodePlans,
    outlasts_prefill,
    plan_decode,
    plan_unsplit,
)
from vattn.workers.batch import SharedPrefix
from vattn.workers.transfer import arrays_of, structure_of, upload_nested

grids = st.builds(DecodeGrid, st.integers(1, 70), st.sampled_from([16, 64]), st.integers(1, 20), st.integers(1, 32))
rows = st.lists(st.tuples(st.integers(1, 3000), st.integers(0, 4)), min_size=1, max_size=70)


@given(grids, rows, st.lists(st.integers(1, 40_000), max_size=4), st.integers(0, 7), st.integers(0, 9))
def test_each_token_is_read_once_and_every_partial_result_is_merged(grid, rows, shared, padding, first_row):
    groups = [(length, np.flatnonzero([group == n for _, group in rows])) for n, length in enumerate(shared)]
    groups = [SharedPrefix(length, members) for length, members in groups if len(members) > 1]
    lengths, req_ids, size = np.array([own for own, _ in rows]), np.arange(len(rows))[::-1], len(rows) + padding
    for length, members in groups:
        lengths[members] += length
    tables = plan_decode(grid, req_ids, lengths, groups, size, first_row=first_row)

    read = [[] for _ in rows]
    for row, req_id, first, end, part in tables.segments[: tables.partition_starts[-1]]:
        assert req_id == req_ids[row - first_row]
        read[row - first_row].append((first, end, part))
    for req_id, first, end, offset, count, nth in tables.shared_prefixes.segments if tables.shared_prefixes else ():
        assert count <= grid.prefix_requests
        assert (end - first) % grid.tile == 0
        for row, first_part in tables.shared_prefixes.members[offset : offset + count] - (first_row, 0):
            assert any(row in members and req_id in req_ids[members] and end <= length for length, members in groups)
            read[row].append((first, end, first_part + nth))
    merges = {row - first_row: list(range(first, first + count)) for row, first, count in tables.merges if count}
    for row, pieces in enumerate(read):
        firsts, ends, parts = zip(*sorted(pieces), strict=True)
        assert (*firsts, lengths[row]) == (0, *ends)
        assert all(first < end for first, end in zip(firsts, ends, strict=True))
        assert list(parts) == merges.get(row, [-1])
    used = [part for parts in merges.values() for part in parts]
    assert len(set(used)) == len(used)
    assert max(used, default=0) < grid.max_partial_results(size, bool(tables.shared_prefixes))


@pytest.mark.parametrize("lengths", [[], [5, 128, 129, 3000, 77]])
def test_requests_under_a_short_window_stay_whole_and_need_no_merge(lengths):
    lengths = np.array(lengths, int)
    planned = plan_unsplit(DecodeGrid(3, 16), 9 - np.arange(len(lengths)), lengths, 8, 128, first_row=2)
    starts, segments, merges, *_ = upload_nested(torch.device("cpu"), planned)
    want = [[2 + row, 9 - row, max(length - 128, 0), length, -1] for row, length in enumerate(lengths)]
    assert segments[starts[0] : starts[-1]].tolist() == want
    assert starts.diff().max() <= 2
    assert (len(segments), len(merges)) == (8, 0)


@given(grids, rows)
def test_no_partition_gets_more_than_its_share(grid, rows):
    lengths = np.array([length for length, _ in rows])
    tables = plan_decode(grid, np.arange(len(rows)), lengths, [], len(rows))
    tiles = -(-(tables.segments[:, 3] - tables.segments[:, 2]) // grid.tile)
    most = max(tiles[start:end].sum() for start, end in pairwise(tables.partition_starts))
    assert most <= -(-(tiles.sum() + REQUEST_COST_TILES * len(rows)) // grid.partitions)


def test_a_step_of_prompts_alone_has_tables_of_the_same_sizes_and_no_work():
    grid, none = DecodeGrid(partitions=5, tile=16), np.zeros(0, int)
    empty, full = plan_decode(grid, none, none, [], 8), plan_decode(grid, np.arange(8), np.full(8, 99), [], 8)
    assert structure_of(empty) == structure_of(full)
    assert not any(table.any() for table in arrays_of(empty))


@pytest.mark.parametrize(
    ("rows", "queries", "length", "window", "want"),
    [
        (200, 800, 800, None, True),
        (0, 800, 800, None, False),
        (10, 800, 800, None, False),
        (200, 800, 30_000, None, False),
        (200, 800, 30_000, 512, True),
        (40, 800, 800, 128, False),
    ],
)
def test_prefill_reserves_sms_only_for_decoding_that_outlasts_it(rows, queries, length, window, want):
    assert outlasts_prefill(np.full(rows, 1200), np.array([queries]), np.array([length]), window, 4) == want


@pytest.mark.parametrize(("window", "shared"), [(None, 0), (None, 70), (1, 0), (100, 0), (128, 70)])
def test_a_plan_that_is_made_from_the_last_one_equals_a_fresh_one(window, shared):
    rng, grid, plans = np.random.default_rng(0), DecodeGrid(12, 16, prefix_programs=4, prefix_requests=2), DecodePlans()
    for count in 1, 2, 2, 5:
        req_ids, lengths = rng.permutation(9)[:count], shared + rng.integers(1, 300, count)
        for step in range(40):
            prefixes = [SharedPrefix(shared, np.arange(step // 21, count))] if shared and count > 2 else []
            arguments = grid, req_ids, lengths + step, prefixes, 8, window
            np.testing.assert_equal(plans(*arguments), plan_decode(*arguments))
