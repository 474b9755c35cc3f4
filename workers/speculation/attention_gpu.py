"""Decode attention on a GPU that reads a request's cache once for its last token and its drafts together.

A *run* is such a group of queries: adjacent rows of one request, at consecutive positions. The work is planned for each
run's first query, and every other query of the run then gets partial results of its own.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.attention.backend import Scores
from vattn.workers.attention.decode import SplitKvDecode
from vattn.workers.attention.decode_plan import DecodeGrid, plan_decode
from vattn.workers.attention.inputs import DecodeInputs, SharedPrefixInputs
from vattn.workers.batch import SharedPrefix
from vattn.workers.kernels.hopper import decode as hopper_decode
from vattn.workers.kernels.triton_ops.cache_pointer import cache_pointer
from vattn.workers.kernels.triton_ops.decode_attention import attend_to_tokens, with_sinks
from vattn.workers.kernels.triton_ops.pdl import pdl_launch_and_wait, pdl_options
from vattn.workers.transfer import Ints, padded

SEGMENT_COLUMNS = tl.constexpr(8)
MAX_QUERIES = 32  # heads, over all the queries of a run; more would not fit an SM, so more drafts make several runs


@triton.jit
def split_kv_drafts_kernel(
    q: tl.tensor,
    key_address: tl.int64,
    value_address: tl.int64,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    partition_starts: tl.tensor,
    # [segments, 8]: the five columns of `split_kv_kernel`, for the run's first query; how many queries the run has; how
    # many partials each of them has; and 1 in the run's last segment, where the nth query sees n more tokens.
    segments: tl.tensor,
    SCALE: tl.constexpr,
    SLOT_TOKENS: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    FP8: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,  # at least GROUP for each query of a run
    USE_PDL: tl.constexpr,
) -> None:
    """`split_kv_kernel`, for runs. The grid is (KV heads, partitions)."""
    pdl_launch_and_wait(USE_PDL)
    keys, values = cache_pointer(key_address, q, DIM, FP8), cache_pointer(value_address, q, DIM, FP8)
    kv_head, partition = tl.program_id(0), tl.program_id(1)
    m, d = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_DIM)
    nth, head = m // GROUP, kv_head * GROUP + m % GROUP
    for index in range(tl.load(partition_starts + partition), tl.load(partition_starts + partition + 1)):
        segment = segments + index * SEGMENT_COLUMNS
        start, end, partial = tl.load(segment + 2), tl.load(segment + 3), tl.load(segment + 4)
        count, is_last = tl.load(segment + 5), tl.load(segment + 7)
        mask = (nth < count)[:, None] & (d < DIM)[None, :]
        place = ((tl.load(segment) + nth) * HEADS + head)[:, None]
        slot = tl.load(segment + 1).to(tl.int64) * SLOT_TOKENS * TOKEN_STRIDE + (0 if ROPE_DIM else kv_head * DIM)
        queries, ends = q + place * (ROPE_DIM + DIM), end + is_last * tl.minimum(nth, count - 1)
        last_end = end + is_last * (count - 1)
        result, lse = attend_to_tokens(
            queries,
            (nth < count)[:, None],
            keys + slot,
            values + slot,
            start,
            last_end,
            SCALE,
            TOKEN_STRIDE,
            DIM,
            BLOCK_DIM,
            BLOCK_N,
            SOFTCAP,
            ROPE_DIM,
            True,
            ends,
        )
        if partial < 0:
            tl.store(out + place * DIM + d[None, :], with_sinks(result, lse, sinks, head, nth < count), mask)
        else:
            partial_head = (partial + nth * tl.load(segment + 6)) * HEADS + head
            tl.store(partial_out + partial_head[:, None] * DIM + d[None, :], result, mask)
            tl.store(partial_lse + partial_head, lse, nth < count)


class DraftsDecode(SplitKvDecode):
    """Steps without drafts run on the base class's kernels. So do layers with a window, which read few tokens."""

    def __init__(
        self,
        heads: int,
        dtype: torch.dtype,
        keys: Tensor,
        num_sms: int,
        max_drafts: int,
        adjusts_scores: bool = False,
        rope_dim: int = 0,
    ) -> None:
        super().__init__(heads, dtype, keys, num_sms, adjusts_scores, rope_dim)
        self._max_run = max(min(1 + max_drafts, min(self._triton_grid.tile, MAX_QUERIES) // self._gqa_ratio), 1)
        self._run_grid = replace(self._triton_grid, prefix_requests=self._triton_grid.prefix_requests // self._max_run)
        queries = triton.next_power_of_2(self._max_run * self._gqa_ratio)
        self._run_options = self._options | ({"BLOCK_M": queries, "maxnreg": 255} if queries > 16 else {})
        self._hopper_runs = None  # like the base class's, it takes the steps that have no shared prefix
        if self._hopper and self._max_run > 1 and hopper_decode.supports(heads, dtype, keys, self._max_run):
            self._hopper_runs = hopper_decode.DecodeAttention(
                heads, dtype, keys, self._scale, adjusts_scores, self._max_run
            )

    def _grid_for_runs(self, shared: bool) -> DecodeGrid:
        return self._grid if self._hopper_runs and not shared else self._run_grid

    def plan(
        self,
        req_ids: Ints,
        lengths: Ints,
        prefixes: Sequence[SharedPrefix],
        padded_requests: int,
        window: int | None = None,
        first_row: int = 0,
        prefills: tuple[Ints, Ints] | None = None,
    ) -> DecodeInputs[Ints]:
        is_draft = (req_ids[1:] == req_ids[:-1]) & (lengths[1:] == lengths[:-1] + 1)
        if window or not is_draft.any():
            return super().plan(req_ids, lengths, prefixes, padded_requests, window, first_row, prefills)
        rows = np.arange(len(req_ids))
        drafts_before = rows - np.maximum.accumulate(np.where(np.append(False, is_draft), 0, rows))
        begins_run = drafts_before % self._max_run == 0
        firsts, run_of = np.flatnonzero(begins_run), np.cumsum(begins_run) - 1
        prefixes = [SharedPrefix(length, run_of[members[begins_run[members]]]) for length, members in prefixes]
        prefixes = [each for each in prefixes if each.length >= self._run_grid.tile]
        grid = self._grid_for_runs(bool(prefixes))
        plan = plan_decode(grid, req_ids[firsts], lengths[firsts], prefixes, padded_requests)
        return self._for_every_query(plan, np.bincount(run_of), lengths[firsts], first_row, padded_requests)

    def _for_every_query(
        self, plan: DecodeInputs[Ints], sizes: Ints, lengths: Ints, first_row: int, padded_rows: int
    ) -> DecodeInputs[Ints]:
        """The rows of `plan` are runs, which have these sizes, and whose first queries have these lengths."""
        merges = plan.merges[plan.merges[:, 2] > 0]
        partials = np.zeros_like(sizes)  # of each query of a run
        partials[merges[:, 0]] = merges[:, 2]
        first_rows, first_partials = (
            first_row + np.cumsum(sizes) - sizes,
            np.cumsum(partials * sizes) - partials * sizes,
        )

        def queries_of(runs: Ints) -> Ints:
            """[queries, 3]: the row, its first partial, and how many it has."""
            counts = sizes[runs]
            runs, nth = np.repeat(runs, counts), np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
            return np.stack([first_rows[runs] + nth, first_partials[runs] + nth * partials[runs], partials[runs]], 1)

        runs, req_ids, starts, ends, partial = plan.segments.T
        moved = first_partials - (np.cumsum(partials) - partials)
        columns = first_rows[runs], req_ids, starts, ends, np.where(partial < 0, -1, partial + moved[runs])
        segments = np.stack([*columns, sizes[runs], partials[runs], ends == lengths[runs]], 1)
        if shared := plan.shared_prefixes:
            prefix_segments, (first, count) = shared.segments.copy(), shared.segments[:, 3:5].T
            members = shared.members[: (first + count).max(), 0]
            bounds = np.append(0, np.cumsum(sizes[members]))
            prefix_segments[:, 3], prefix_segments[:, 4] = bounds[first], bounds[first + count] - bounds[first]
            shared = SharedPrefixInputs(prefix_segments, padded(queries_of(members)[:, :2], padded_rows))
        all_merges = padded(queries_of(merges[:, 0]), min(padded_rows, len(plan.merges) * self._max_run))
        return DecodeInputs(plan.partition_starts, segments, all_merges, shared)

    def __call__(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        out: Tensor,
        inputs: DecodeInputs[Tensor],
        mixed: bool = False,
        scores: Scores | None = None,
    ) -> None:
        if inputs.segments.shape[1] != SEGMENT_COLUMNS.value:
            return super().__call__(q, keys, values, out, inputs, mixed, scores)
        shared, merges = inputs.shared_prefixes is not None, inputs.merges
        partials = self._max_run * self._grid_for_runs(shared).max_partial_results(len(merges), shared)
        partial_out = q.new_empty(partials, *out.shape[1:], dtype=torch.float32)
        partial_lse = partial_out.new_empty(partial_out.shape[:2])
        if self._hopper_runs and not shared:
            waits, pdl = hopper_decode.Waits.ALL if mixed else hopper_decode.Waits.LAST_TOKENS, pdl_options(q.device)
            results, tables = (partial_out, partial_lse, out), (inputs.partition_starts, inputs.segments)
            self._hopper_runs(q, keys, values, results, *tables, waits, *(scores or Scores()))
            block = 64 if len(merges) <= 8 else 8  # the fewer the requests, the more partial results each has
        else:
            common = q, keys.data_ptr(), values.data_ptr(), partial_out, partial_lse
            pdl, block = self._run_triton(split_kv_drafts_kernel, self._run_options, common, out, inputs, scores), 8
        self._merge(partial_out, partial_lse, out, merges, block, pdl, scores)
