"""Triton kernels that correct the host's plan with the tokens and the positions that only the device knows."""

import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.triton_ops.pdl import pdl_options, pdl_wait
from vattn.workers.speculation.buffers import Buffers
from vattn.workers.speculation.kernels.operands import DraftStarts

BLOCK = 128  # rows for each program


@triton.jit(do_not_specialize=["count"])
def _resolve_tokens_kernel(
    host_token_ids: tl.tensor,
    offsets: tl.tensor,
    req_ids: tl.tensor,
    host_positions: tl.tensor,
    proposals: tl.tensor,
    num_computed_tokens: tl.tensor,
    token_ids: tl.tensor,  # this and the next are the outputs
    positions: tl.tensor,
    count: int,
    PROPOSALS_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    exists = row < count
    offset, req_id = tl.load(offsets + row, exists, -1), tl.load(req_ids + row, exists, -1)
    from_device = offset >= 0  # never for padding
    token_id = tl.load(proposals + req_id * PROPOSALS_STRIDE + offset, from_device, 0)
    position = tl.load(num_computed_tokens + req_id, from_device, 0) + offset
    tl.store(token_ids + row, tl.where(from_device, token_id, tl.load(host_token_ids + row, exists, 0)), exists)
    tl.store(positions + row, tl.where(from_device, position, tl.load(host_positions + row, exists, 0)), exists)


def resolve_tokens(buffers: Buffers, token_ids: Tensor, offsets: Tensor, req_ids: Tensor, positions: Tensor) -> None:
    _resolve_tokens_kernel[(triton.cdiv(len(token_ids), BLOCK),)](
        token_ids,
        offsets,
        req_ids,
        positions,
        buffers.proposals,
        buffers.num_computed_tokens,
        buffers.token_ids,
        buffers.positions,
        len(token_ids),
        PROPOSALS_STRIDE=buffers.proposals.stride(0),
        BLOCK=BLOCK,
        **pdl_options(token_ids.device),
    )


@triton.jit(do_not_specialize=["count", "pass_stride"])
def _start_drafts_kernel(
    req_ids: tl.tensor,
    drafts: tl.tensor,
    proposals: tl.tensor,
    num_computed_tokens: tl.tensor,
    last_tokens: tl.tensor,  # this and the next two are the outputs
    positions: tl.tensor,
    pass_positions: tl.tensor,
    count: int,
    pass_stride: int,
    LAG: tl.constexpr,
    PROPOSALS_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The grid is (blocks of requests, passes)."""
    pdl_wait(USE_PDL)
    row, nth = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    exists = row < count
    req_id = tl.load(req_ids + row, exists, -1)
    start = tl.load(num_computed_tokens + req_id, req_id >= 0, 0)
    position = tl.maximum(start - LAG, 0) + tl.minimum(tl.load(drafts + row, exists, 0), nth)
    tl.store(pass_positions + nth * pass_stride + row, position, exists)
    if nth == 0:
        tl.store(last_tokens + row, tl.load(proposals + req_id * PROPOSALS_STRIDE, req_id >= 0, 0), exists)
        tl.store(positions + row, start, exists)


def start_drafts(buffers: Buffers, req_ids: Tensor, drafts: Tensor, lag: int, passes: int) -> DraftStarts:
    count = len(req_ids)
    stride = triton.cdiv(count, 4) * 4  # Triton compiles a kernel again for a pointer that is not aligned to 16 bytes.
    out = DraftStarts(
        buffers.proposals.new_empty(count), req_ids.new_empty(count), req_ids.new_empty(passes, stride)[:, :count]
    )
    _start_drafts_kernel[(triton.cdiv(count, BLOCK), passes)](
        req_ids,
        drafts,
        buffers.proposals,
        buffers.num_computed_tokens,
        *out,
        count,
        stride,
        LAG=lag,
        PROPOSALS_STRIDE=buffers.proposals.stride(0),
        BLOCK=BLOCK,
        **pdl_options(req_ids.device),
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _lengthen_kernel(
    segments: tl.tensor,  # [count, COLUMNS]: the query's row is in column 0, the start in 2 and the end in 3
    planned: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    count: int,
    WINDOW: tl.constexpr,  # 0 for none
    COLUMNS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    index, column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK_COLUMNS)[None, :]
    exists = index < count
    row, end = tl.load(segments + index * COLUMNS, exists, 0), tl.load(segments + index * COLUMNS + 3, exists, 0)
    planned_last, last = tl.load(planned + row), tl.load(positions + row)
    growth, mask = tl.where(end > planned_last, last - planned_last, 0), exists & (column < COLUMNS)
    values = tl.load(segments + index * COLUMNS + column, mask, 0)
    if WINDOW:
        shift = tl.maximum(last, WINDOW - 1) - tl.maximum(planned_last, WINDOW - 1)
        values += tl.where(column == 2, shift, 0)
        growth = tl.maximum(growth, shift)
    tl.store(out + index * COLUMNS + column, values + tl.where(column == 3, growth, 0), mask)


def lengthened(segments: Tensor, planned: Tensor, positions: Tensor, window: int | None) -> Tensor:
    (count, columns), out = segments.shape, segments.new_empty(segments.shape)
    _lengthen_kernel[(triton.cdiv(count, BLOCK),)](
        segments,
        planned,
        positions,
        out,
        count,
        WINDOW=window or 0,
        COLUMNS=columns,
        BLOCK_COLUMNS=triton.next_power_of_2(columns),
        BLOCK=BLOCK,
        **pdl_options(segments.device),
    )
    return out


@triton.jit(do_not_specialize=["count", "num_keys", "ahead"])
def _keys_at_kernel(
    keys: tl.tensor,  # [count, num_keys, 2]
    least: tl.tensor,
    positions: tl.tensor,
    rows: tl.tensor,  # or None
    out: tl.tensor,
    count: int,
    num_keys: int,
    ahead: int,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    word = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    sample, exists = word // 2, word < 2 * count
    row = sample
    if rows is not None:
        row = tl.load(rows + sample, exists, 0)
    index = tl.load(positions + row, exists, 0) + ahead - tl.load(least + sample, exists, 0)
    tl.store(out + word, tl.load(keys + (sample * num_keys + index) * 2 + word % 2, exists, 0), exists)


def keys_at(keys: Tensor, least: Tensor, positions: Tensor, rows: Tensor | None, ahead: int) -> Tensor:
    count, num_keys, _ = keys.shape
    out = keys.new_empty(count, 2)
    _keys_at_kernel[(triton.cdiv(2 * count, BLOCK),)](
        keys, least, positions, rows, out, count, num_keys, ahead, BLOCK=BLOCK, **pdl_options(keys.device)
    )
    return out
