"""Split-KV decode attention, as in Flash-Decoding. workers/attention plans the work and launches these kernels.

A *segment* is a range of one request's tokens, and a *partition* is the list of segments that one program works
through. A request that has several segments gets a *partial* output from each, with its LSE: the log2 of the softmax's
denominator. `merge_kernel` combines the partial outputs. A prefix that several requests share is read once for all of
them by `shared_prefix_kernel`, as in cascade attention.

SCALE includes log2(e), since the softmax uses exp2. GROUP is the number of query heads for each KV head.
SOFTCAP is in the units of the unscaled scores, and 0 for none. ROPE_DIM is 0 except in latent attention. There a token
has one key for all heads, of ROPE_DIM + DIM dimensions, and its last DIM are also the value.
"""

import triton
import triton.language as tl

from vattn.workers.kernels.triton_ops.cache_pointer import cache_pointer
from vattn.workers.kernels.triton_ops.fp8_upcast import upcast_pairs
from vattn.workers.kernels.triton_ops.pdl import pdl_launch_and_wait

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def capped(scores: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    if SOFTCAP > 0:
        scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)  # tanh
    return scores


@triton.jit
def with_sinks(result: tl.tensor, lse: tl.tensor, sinks: tl.tensor, head: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A whole request's output, once each head's sink has joined its softmax."""
    if sinks is not None:
        result /= 1 + tl.exp2(tl.load(sinks + head, mask, 0.0) * LOG2_E - lse)[:, None]
    return result


@triton.jit
def attend_to_tokens(
    queries: tl.tensor,  # [BLOCK_M, 1] pointers
    query_mask: tl.tensor,  # [BLOCK_M, 1]
    keys: tl.tensor,  # points at one head of a slot's first token
    values: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    SCALE: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SOFTCAP: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    MASK_TAIL: tl.constexpr,  # the last tile may have fewer than BLOCK_N tokens
    ends: tl.tensor = None,  # [BLOCK_M]: each query's own end, if they differ. All must lie after `start`.
) -> tuple[tl.tensor, tl.tensor]:
    """Attention over the tokens [start, end), by online softmax. Returns the output and its LSE."""
    token, d = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_DIM)
    q = tl.load(queries + ROPE_DIM + d[None, :], query_mask & (d < DIM)[None, :], 0.0)
    if ROPE_DIM:
        rope_d = tl.arange(0, ROPE_DIM)[None, :]
        rope_q = tl.load(queries + rope_d, query_mask, 0.0)
    fp8: tl.constexpr = keys.dtype.element_ty == tl.float8e4nv
    if fp8:
        q = q.to(tl.float16)  # the hardware converts FP8 to float16 faster than to bfloat16
    offsets = token[:, None] * TOKEN_STRIDE + d[None, :]
    row_max, row_sum = tl.full([q.shape[0]], float("-inf"), tl.float32), tl.zeros([q.shape[0]], tl.float32)
    # With few queries, an FP8 V is loaded in pairs of dimensions. `acc` then has the even ones, and `odd_acc` the rest.
    paired: tl.constexpr = fp8 and q.shape[0] < 64 and DIM >= 32
    pair = tl.arange(0, q.shape[1] // 2)
    acc = tl.zeros([q.shape[0], q.shape[1] // 2 if paired else q.shape[1]], tl.float32)
    odd_acc = acc
    for tile_start in range(start, end, BLOCK_N):
        token_mask = token < (end - tile_start if MASK_TAIL else BLOCK_N)
        mask = token_mask[:, None] & (d < DIM)[None, :]
        base = tl.cast(tile_start, tl.int64) * TOKEN_STRIDE
        k = tl.load((values if ROPE_DIM else keys) + base + offsets, mask, 0.0).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if ROPE_DIM:
            rope_k = tl.load(keys + base + token[:, None] * TOKEN_STRIDE + rope_d, token_mask[:, None], 0.0)
            scores = tl.dot(rope_q, tl.trans(rope_k), scores, input_precision="ieee")
        scores = capped(scores, SOFTCAP)
        if ends is not None:
            scores = tl.where(token[None, :] < (ends - tile_start)[:, None], scores, float("-inf"))
        elif MASK_TAIL:
            scores = tl.where(token_mask[None, :], scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
        p, rescale = tl.exp2(scores * SCALE - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(p, 1)
        if paired:
            pairs = values.to(tl.pointer_type(tl.int16)) + base // 2
            pairs = pairs + token[:, None] * (TOKEN_STRIDE // 2) + pair[None, :]
            v, odd_v = upcast_pairs(tl.load(pairs, token_mask[:, None] & (pair < DIM // 2)[None, :], 0))
            odd_acc = tl.dot(p.to(v.dtype), odd_v, odd_acc * rescale[:, None])
        elif ROPE_DIM:
            v = k
        else:
            v = tl.load(values + base + offsets, mask, 0.0).to(q.dtype)
        acc = tl.dot(p.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
    if paired:
        acc = tl.interleave(acc, odd_acc)
    return acc / row_sum[:, None], row_max + tl.log2(row_sum)


@triton.jit
def split_kv_kernel(
    q: tl.tensor,  # [rows, HEADS, ROPE_DIM + DIM]
    key_address: tl.int64,
    value_address: tl.int64,
    partial_out: tl.tensor,  # [partials, HEADS, DIM]
    partial_lse: tl.tensor,  # [partials, HEADS]
    out: tl.tensor,  # [rows, HEADS, DIM]
    sinks: tl.tensor,  # [HEADS], or None
    partition_starts: tl.tensor,  # [partitions + 1], into `segments`
    segments: tl.tensor,  # [segments, 5]: the row, the reqId, start, end, and the partial, or -1 to write to `out`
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
    BLOCK_N: tl.constexpr,  # tokens
    BLOCK_M: tl.constexpr,  # queries; at least GROUP
    USE_PDL: tl.constexpr,
) -> None:
    """Attention over the tokens that a request does not share. The grid is (KV heads, partitions)."""
    pdl_launch_and_wait(USE_PDL)
    keys, values = cache_pointer(key_address, q, DIM, FP8), cache_pointer(value_address, q, DIM, FP8)
    kv_head, partition = tl.program_id(0), tl.program_id(1)
    m, d = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_DIM)
    head = kv_head * GROUP + m
    mask = (m < GROUP)[:, None] & (d < DIM)[None, :]
    offsets = head[:, None] * DIM + d[None, :]
    for index in range(tl.load(partition_starts + partition), tl.load(partition_starts + partition + 1)):
        segment = segments + index * 5
        row, req_id, partial = tl.load(segment), tl.load(segment + 1), tl.load(segment + 4)
        start, end = tl.load(segment + 2), tl.load(segment + 3)
        slot = req_id.to(tl.int64) * SLOT_TOKENS * TOKEN_STRIDE + (0 if ROPE_DIM else kv_head * DIM)
        queries = q + (row * HEADS + head[:, None]) * (ROPE_DIM + DIM)
        result, lse = attend_to_tokens(
            queries,
            (m < GROUP)[:, None],
            keys + slot,
            values + slot,
            start,
            end,
            SCALE,
            TOKEN_STRIDE,
            DIM,
            BLOCK_DIM,
            BLOCK_N,
            SOFTCAP,
            ROPE_DIM,
            True,
        )
        if partial < 0:
            tl.store(out + row * HEADS * DIM + offsets, with_sinks(result, lse, sinks, head, m < GROUP), mask)
        else:
            tl.store(partial_out + partial * HEADS * DIM + offsets, result, mask)
            tl.store(partial_lse + partial * HEADS + head, lse, m < GROUP)


@triton.jit
def shared_prefix_kernel(
    q: tl.tensor,
    key_address: tl.int64,
    value_address: tl.int64,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    # [segments, 6]: a reqId that has the prefix, start, end, the first of `members`, how many members, and which of
    # the prefix's segments this is. A row of zeros is padding.
    prefix_segments: tl.tensor,
    members: tl.tensor,  # [requests that share a prefix, 2]: the row, and its first partial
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
    BLOCK_N: tl.constexpr,  # tokens; a segment has a multiple of this
    BLOCK_M: tl.constexpr,  # queries; GROUP for each member
) -> None:
    """Many requests' queries attend to a prefix that they share. The grid is (KV heads, prefix segments)."""
    keys, values = cache_pointer(key_address, q, DIM, FP8), cache_pointer(value_address, q, DIM, FP8)
    kv_head, segment = tl.program_id(0), prefix_segments + tl.program_id(1) * 6
    num_members = tl.load(segment + 4)
    if num_members > 0:
        m, d = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_DIM)
        m_mask = m // GROUP < num_members
        member = members + (tl.load(segment + 3) + m // GROUP) * 2
        row = tl.load(member, m_mask, 0)
        head = kv_head * GROUP + m % GROUP
        mask = m_mask[:, None] & (d < DIM)[None, :]
        slot = tl.load(segment).to(tl.int64) * SLOT_TOKENS * TOKEN_STRIDE + (0 if ROPE_DIM else kv_head * DIM)
        start, end = tl.load(segment + 1), tl.load(segment + 2)
        queries = q + (row * HEADS + head)[:, None] * (ROPE_DIM + DIM)
        result, lse = attend_to_tokens(
            queries,
            m_mask[:, None],
            keys + slot,
            values + slot,
            start,
            end,
            SCALE,
            TOKEN_STRIDE,
            DIM,
            BLOCK_DIM,
            BLOCK_N,
            SOFTCAP,
            ROPE_DIM,
            False,
        )
        partial_head = (tl.load(member + 1, m_mask, 0) + tl.load(segment + 5)) * HEADS + head
        tl.store(partial_out + partial_head[:, None] * DIM + d[None, :], result, mask)
        tl.store(partial_lse + partial_head, lse, m_mask)


@triton.jit
def merge_kernel(
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    merges: tl.tensor,  # [merges, 3]: the row, its first partial, and how many it has. A row of zeros is padding.
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    BLOCK_PARTIALS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Averages a row's partial outputs, weighted by their softmax denominators.

    The grid is (heads, merges, blocks of dimensions).
    """
    head, merge = tl.program_id(0), merges + tl.program_id(1) * 3
    row, first_partial, count = tl.load(merge), tl.load(merge + 1), tl.load(merge + 2)
    if sinks is not None:  # it comes from memory, so it is loaded before the wait
        sink = tl.load(sinks + head) * LOG2_E
    pdl_launch_and_wait(USE_PDL)
    if count > 0:
        d = tl.program_id(2) * BLOCK_DIM + tl.arange(0, BLOCK_DIM)
        max_lse, total = tl.full([], float("-inf"), tl.float32), tl.full([], 0.0, tl.float32)
        acc = tl.zeros([BLOCK_DIM], tl.float32)
        for start in range(0, count, BLOCK_PARTIALS):
            i = start + tl.arange(0, BLOCK_PARTIALS)
            partial_head = (first_partial + i) * HEADS + head
            lse = tl.load(partial_lse + partial_head, i < count, float("-inf"))
            pointers = partial_out + partial_head[:, None] * DIM + d[None, :]
            partials = tl.load(pointers, (i < count)[:, None] & (d < DIM)[None, :], 0.0)
            new_max = tl.maximum(max_lse, tl.max(lse))
            weights, rescale = tl.exp2(lse - new_max), tl.exp2(max_lse - new_max)
            max_lse, total = new_max, total * rescale + tl.sum(weights)
            acc = acc * rescale + tl.sum(partials * weights[:, None], 0)
        if sinks is not None:
            total += tl.exp2(sink - max_lse)
        tl.store(out + (row * HEADS + head) * DIM + d, acc / total, d < DIM)
