"""Split-KV decode attention. `SplitKvDecode`, in workers/attention, plans the work and launches these kernels."""

import triton
import triton.language as tl

from vattn.workers.kernels.triton_ops.cache_pointer import cache_pointer
from vattn.workers.kernels.triton_ops.fp8_upcast import upcast_pairs
from vattn.workers.kernels.triton_ops.pdl import pdl_launch_and_wait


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
    BLOCK_N: tl.constexpr,
    RAGGED: tl.constexpr,  # the last tile may be short
) -> tuple[tl.tensor, tl.tensor]:
    """q's attention over one slot's tokens [first, end), and the log2 of its softmax's denominator."""
    fp8: tl.constexpr = keys.dtype.element_ty == tl.float8e4nv
    if fp8:
        q = q.to(tl.float16)  # which the chip widens FP8 to fastest
    token, d = tl.arange(0, BLOCK_N), tl.arange(0, q.shape[1])
    at = token[:, None] * STRIDE + d[None, :]
    top, total = tl.full([q.shape[0]], float("-inf"), tl.float32), tl.zeros([q.shape[0]], tl.float32)
    # A few queries take V's FP8 in pairs, and sum the even and the odd dimensions apart.
    paired: tl.constexpr = fp8 and q.shape[0] < 64 and DIM >= 32
    pair = tl.arange(0, q.shape[1] // 2)
    weighted = tl.zeros([q.shape[0], q.shape[1] // 2 if paired else q.shape[1]], tl.float32)
    odd = weighted
    for start in range(first, end, BLOCK_N):
        present = token < (end - start if RAGGED else BLOCK_N)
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
            v, v_odd = upcast_pairs(tl.load(pairs, present[:, None] & (pair < DIM // 2)[None, :], 0))
            odd = tl.dot(weights.to(v.dtype), v_odd, odd * fade[:, None])
        else:
            v = tl.load(values + offset + at, inside, 0.0).to(q.dtype)
        weighted = tl.dot(weights.to(v.dtype), v, weighted * fade[:, None], input_precision="ieee")
    if paired:
        weighted = tl.interleave(weighted, odd)
    return weighted / total[:, None], top + tl.log2(total)


@triton.jit
def split_kv_kernel(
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
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_and_wait(USE_PDL)
    keys, values = cache_pointer(key_address, q, DIM, FP8), cache_pointer(value_address, q, DIM, FP8)
    kv_head, lane = tl.program_id(0), tl.program_id(1)
    query, d = tl.arange(0, BLOCK_M), tl.arange(0, DIM_BLOCK)
    head = kv_head * GROUP + query
    inside = (query < GROUP)[:, None] & (d < DIM)[None, :]
    at = head[:, None] * DIM + d[None, :]
    for index in range(tl.load(lanes + lane), tl.load(lanes + lane + 1)):
        segment = segments + index * 5
        row, req_id, part = tl.load(segment), tl.load(segment + 1), tl.load(segment + 4)
        first, end = tl.load(segment + 2), tl.load(segment + 3)
        slot = req_id.to(tl.int64) * SLOT_TOKENS * STRIDE + kv_head * DIM
        queries = tl.load(q + row * HEADS * DIM + at, inside, 0.0)
        result, log_sum = _attend(queries, keys + slot, values + slot, first, end, SCALE, STRIDE, DIM, BLOCK_N, True)
        if part < 0:
            tl.store(out + row * HEADS * DIM + at, result, inside)
        else:
            tl.store(parts + part * HEADS * DIM + at, result, inside)
            tl.store(sums + part * HEADS + head, log_sum, query < GROUP)


@triton.jit
def shared_prefix_kernel(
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
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """Many requests' queries against one reading of the prefix that they share."""
    keys, values = cache_pointer(key_address, q, DIM, FP8), cache_pointer(value_address, q, DIM, FP8)
    kv_head, piece = tl.program_id(0), pieces + tl.program_id(1) * 6
    size = tl.load(piece + 4)
    if size > 0:
        query, d = tl.arange(0, BLOCK_M), tl.arange(0, DIM_BLOCK)
        real = query // GROUP < size
        member = members + (tl.load(piece + 3) + query // GROUP) * 2
        row = tl.load(member, real, 0)
        head = kv_head * GROUP + query % GROUP
        inside = real[:, None] & (d < DIM)[None, :]
        slot = tl.load(piece).to(tl.int64) * SLOT_TOKENS * STRIDE + kv_head * DIM
        first, end = tl.load(piece + 1), tl.load(piece + 2)
        queries = tl.load(q + (row * HEADS + head)[:, None] * DIM + d[None, :], inside, 0.0)
        result, log_sum = _attend(queries, keys + slot, values + slot, first, end, SCALE, STRIDE, DIM, BLOCK_N, False)
        part = (tl.load(member + 1, real, 0) + tl.load(piece + 5)) * HEADS + head
        tl.store(parts + part[:, None] * DIM + d[None, :], result, inside)
        tl.store(sums + part, log_sum, real)


@triton.jit
def merge_kernel(
    parts: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    merges: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    head, merge = tl.program_id(0), merges + tl.program_id(1) * 3
    row, first, count = tl.load(merge), tl.load(merge + 1), tl.load(merge + 2)
    pdl_launch_and_wait(USE_PDL)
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
