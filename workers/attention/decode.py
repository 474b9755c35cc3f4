"""Split-KV attention for requests with one query each, in Triton. `TorchSdpa` defines what it computes.

No load reaches past a request's last token, so nothing has to be mapped for its sake.
"""

import contextlib
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.attention.decode_plan import DecodeShape, outlasts_prefill, plan_decode
from vattn.workers.kernels.chain import chained, link
from vattn.workers.kernels.fp8.widen import widen_pairs
from vattn.workers.kernels.hopper import is_hopper
from vattn.workers.kernels.virtual import cache_pointer
from vattn.workers.transfer import Ints

LOG2_E = 1.4426950408889634


@triton.jit
def _attend(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    SCALE: tl.constexpr,
    STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    RAGGED: tl.constexpr,  # the last tile may be short
) -> tuple[tl.tensor, tl.tensor]:
    """q's attention over one slot's tokens [first, end), and the log2 of its softmax's denominator."""
    fp8: tl.constexpr = keys.dtype.element_ty == tl.float8e4nv
    if fp8:
        q = q.to(tl.float16)  # which the chip widens FP8 to fastest
    token, d = tl.arange(0, TILE), tl.arange(0, q.shape[1])
    at = token[:, None] * STRIDE + d[None, :]
    top, total = tl.full([q.shape[0]], float("-inf"), tl.float32), tl.zeros([q.shape[0]], tl.float32)
    # A few queries take V's FP8 in pairs, and sum the even and the odd dimensions apart.
    paired: tl.constexpr = fp8 and q.shape[0] < 64 and DIM >= 32
    pair = tl.arange(0, q.shape[1] // 2)
    weighted = tl.zeros([q.shape[0], q.shape[1] // 2 if paired else q.shape[1]], tl.float32)
    odd = weighted
    for start in range(first, end, TILE):
        present = token < (end - start if RAGGED else TILE)
        inside = present[:, None] & (d < DIM)[None, :]
        offset = tl.cast(start, tl.int64) * STRIDE
        k = tl.load(keys + offset + at, inside, 0.0).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if RAGGED:
            scores = tl.where(present[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * SCALE)
        weights, fade = tl.exp2(scores * SCALE - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * fade + tl.sum(weights, 1)
        if paired:
            pairs = values.to(tl.pointer_type(tl.int16)) + offset // 2 + token[:, None] * (STRIDE // 2) + pair[None, :]
            v, v_odd = widen_pairs(tl.load(pairs, present[:, None] & (pair < DIM // 2)[None, :], 0))
            odd = tl.dot(weights.to(v.dtype), v_odd, odd * fade[:, None])
        else:
            v = tl.load(values + offset + at, inside, 0.0).to(q.dtype)
        weighted = tl.dot(weights.to(v.dtype), v, weighted * fade[:, None], input_precision="ieee")
    if paired:
        weighted = tl.interleave(weighted, odd)
    return weighted / total[:, None], top + tl.log2(total)


@triton.jit
def _own_tokens(
    q: tl.tensor,
    key_address: tl.int64,
    value_address: tl.int64,
    parts: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    lanes: tl.tensor,
    segments: tl.tensor,
    SCALE: tl.constexpr,
    SLOT_TOKENS: tl.constexpr,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    FP8: tl.constexpr,
    TILE: tl.constexpr,
    QUERIES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    link(CHAINED)
    keys, values = cache_pointer(key_address, q, DIM, FP8), cache_pointer(value_address, q, DIM, FP8)
    kv_head, lane = tl.program_id(0), tl.program_id(1)
    query, d = tl.arange(0, QUERIES), tl.arange(0, DIM_BLOCK)
    head = kv_head * GROUP + query
    inside = (query < GROUP)[:, None] & (d < DIM)[None, :]
    at = head[:, None] * DIM + d[None, :]
    for index in range(tl.load(lanes + lane), tl.load(lanes + lane + 1)):
        segment = segments + index * 5
        row, req_id, part = tl.load(segment), tl.load(segment + 1), tl.load(segment + 4)
        first, end = tl.load(segment + 2), tl.load(segment + 3)
        slot = req_id.to(tl.int64) * SLOT_TOKENS * STRIDE + kv_head * DIM
        queries = tl.load(q + row * HEADS * DIM + at, inside, 0.0)
        result, log_sum = _attend(queries, keys + slot, values + slot, first, end, SCALE, STRIDE, DIM, TILE, True)
        if part < 0:
            tl.store(out + row * HEADS * DIM + at, result, inside)
        else:
            tl.store(parts + part * HEADS * DIM + at, result, inside)
            tl.store(sums + part * HEADS + head, log_sum, query < GROUP)


@triton.jit
def _shared_tokens(
    q: tl.tensor,
    key_address: tl.int64,
    value_address: tl.int64,
    parts: tl.tensor,
    sums: tl.tensor,
    pieces: tl.tensor,
    members: tl.tensor,
    SCALE: tl.constexpr,
    SLOT_TOKENS: tl.constexpr,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    FP8: tl.constexpr,
    TILE: tl.constexpr,
    QUERIES: tl.constexpr,
) -> None:
    """Many requests' queries against one reading of the prefix that they share."""
    keys, values = cache_pointer(key_address, q, DIM, FP8), cache_pointer(value_address, q, DIM, FP8)
    kv_head, piece = tl.program_id(0), pieces + tl.program_id(1) * 6
    size = tl.load(piece + 4)
    if size > 0:
        query, d = tl.arange(0, QUERIES), tl.arange(0, DIM_BLOCK)
        real = query // GROUP < size
        member = members + (tl.load(piece + 3) + query // GROUP) * 2
        row = tl.load(member, real, 0)
        head = kv_head * GROUP + query % GROUP
        inside = real[:, None] & (d < DIM)[None, :]
        slot = tl.load(piece).to(tl.int64) * SLOT_TOKENS * STRIDE + kv_head * DIM
        first, end = tl.load(piece + 1), tl.load(piece + 2)
        queries = tl.load(q + (row * HEADS + head)[:, None] * DIM + d[None, :], inside, 0.0)
        result, log_sum = _attend(queries, keys + slot, values + slot, first, end, SCALE, STRIDE, DIM, TILE, False)
        part = (tl.load(member + 1, real, 0) + tl.load(piece + 5)) * HEADS + head
        tl.store(parts + part[:, None] * DIM + d[None, :], result, inside)
        tl.store(sums + part, log_sum, real)


@triton.jit
def _merge(
    parts: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    merges: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    head, merge = tl.program_id(0), merges + tl.program_id(1) * 3
    row, first, count = tl.load(merge), tl.load(merge + 1), tl.load(merge + 2)
    link(CHAINED)
    if count > 0:
        d = tl.arange(0, DIM_BLOCK)
        top, total = tl.full([], float("-inf"), tl.float32), tl.full([], 0.0, tl.float32)
        weighted = tl.zeros([DIM_BLOCK], tl.float32)
        for start in range(0, count, BLOCK):
            nth = start + tl.arange(0, BLOCK)
            part = (first + nth) * HEADS + head
            log_sums = tl.load(sums + part, nth < count, float("-inf"))
            results = tl.load(
                parts + part[:, None] * DIM + d[None, :], (nth < count)[:, None] & (d < DIM)[None, :], 0.0
            )
            new_top = tl.maximum(top, tl.max(log_sums))
            weights, fade = tl.exp2(log_sums - new_top), tl.exp2(top - new_top)
            top, total = new_top, total * fade + tl.sum(weights)
            weighted = weighted * fade + tl.sum(results * weights[:, None], 0)
        tl.store(out + (row * HEADS + head) * DIM + d, weighted / total, d < DIM)


class SplitKvDecode:
    def __init__(self, heads: int, dtype: torch.dtype, keys: Tensor, processors: int) -> None:
        """`dtype` is the queries', `keys` any layer's K, and `processors` the number of the GPU's multiprocessors."""
        _, slot_tokens, self._kv_heads, dim = keys.shape
        group, dim_block = heads // self._kv_heads, max(triton.next_power_of_2(dim), 16)
        # K and V tiles of 16 KB each keep a program under 100 KB, which every supported GPU can give it.
        tile = min(max(16384 // (dim_block * max(keys.element_size(), 2)), 16), 64)
        fp8 = keys.element_size() == 1
        roomy = keys.is_cuda and torch.cuda.get_device_capability(keys.device) in ((8, 0), (9, 0), (10, 0))
        own_queries = max(triton.next_power_of_2(group), 16)
        shared_queries = max(2 * tile if roomy else tile, own_queries)
        self._constants = (dim**-0.5 * LOG2_E, slot_tokens, keys.stride(1), heads, group, dim, dim_block, fp8)
        self._own = {"TILE": tile, "QUERIES": own_queries, "num_warps": 4, "num_stages": 3}
        self._shared = {"TILE": tile, "QUERIES": shared_queries, "num_warps": 8, "num_stages": 3 if roomy else 2}
        self._merge_constants = (heads, dim, dim_block)
        self._group, self._fp8 = group, fp8
        lanes, prefix_lanes = (max(each * processors // self._kv_heads, 1) for each in (4 if fp8 else 2, 1))
        self.shape = self._shared_shape = DecodeShape(lanes, tile, prefix_lanes, shared_queries // group)
        self._native = None  # it is quicker, but leaves no room for the shared prefixes' kernel beside it
        if is_hopper(keys.device):
            from vattn.workers.kernels.hopper import decode

            if decode.suits(heads, dtype, keys):
                self._native = decode.Decode(heads, dtype, keys, self._constants[0])
                self.shape = DecodeShape(processors, decode.TILE)
        self._beside = torch.cuda.Stream(keys.device) if keys.is_cuda else None

    def plan(
        self,
        req_ids: Ints,
        lengths: Ints,
        prefixes: Sequence[tuple[int, Ints]],
        rows: int,
        window: int | None = None,
        first_row: int = 0,
        prefill: tuple[Ints, Ints] | None = None,
    ) -> dict[str, Ints]:
        """`plan_decode`, for the kernels that will run.

        `prefill` has the queries and the lengths of `HopperPrefill`'s spans. If the two can run at once, the tables
        have "spare": that back end must then be given it, and be launched just before.
        """
        shared = not window and any(length >= self._shared_shape.tile for length, _ in prefixes)
        shape = self._shared_shape if shared else self.shape
        tables = plan_decode(shape, req_ids, lengths, prefixes if shared else (), rows, window, first_row)
        if prefill and self._native and not shared:
            # Spared multiprocessors pay by reading more than their share, and in FP8 they have no time to.
            tables["spare"] = np.array(
                [not self._fp8 and outlasts_prefill(lengths, *prefill, window, self._group)], int
            )
        return tables

    def __call__(
        self, q: Tensor, keys: Tensor, values: Tensor, out: Tensor, tables: dict[str, Tensor], fresh: bool = False
    ) -> None:
        """q and out are [rows, heads, head_dim], and `tables` is what `plan` made.

        `fresh` says that this step has written more of a request's cache than its last token.
        """
        shared, merges = "pieces" in tables, tables["merges"]
        shape, chain = self._shared_shape if shared else self.shape, chained(q.device)
        parts = q.new_empty(shape.max_parts(len(merges), shared), *q.shape[1:], dtype=torch.float32)
        sums = parts.new_empty(parts.shape[:2])
        if self._native and not shared:
            self._native(q, keys, values, (parts, sums, out), tables, fresh)
        else:
            chain = self._in_triton((q, keys.data_ptr(), values.data_ptr(), parts, sums), out, tables)
        block = 64 if shape.lanes > 16 * len(merges) and not shared else 8  # parts at once; few rows have many each
        if len(merges) == shape.lanes and not (shared or fresh):  # there are more rows than lanes
            block = 2
        constants = (*self._merge_constants, block)
        _merge[(q.shape[1], len(merges))](parts, sums, out, merges, *constants, num_warps=max(block // 16, 1), **chain)

    def _in_triton(self, common: tuple[object, ...], out: Tensor, tables: dict[str, Tensor]) -> dict[str, bool]:
        """Returns how the next kernel is chained."""
        shared, chain = "pieces" in tables, chained(out.device)
        beside = self._beside if shared else None  # one kernel is bound by arithmetic and the other by memory
        own = self._own
        if beside:
            own = own | {"maxnreg": 128}  # or the two would not fit a multiprocessor together
            beside.wait_stream(torch.cuda.current_stream())
            chain = {"CHAINED": False}
        if shared:
            work = (tables["pieces"], tables["members"])
            _shared_tokens[(self._kv_heads, len(tables["pieces"]))](*common, *work, *self._constants, **self._shared)
        with torch.cuda.stream(beside) if beside else contextlib.nullcontext():
            lists = (tables["lanes"], tables["segments"])
            _own_tokens[(self._kv_heads, len(lists[0]) - 1)](*common, out, *lists, *self._constants, **own, **chain)
        if beside:
            torch.cuda.current_stream().wait_stream(beside)
        return chain
