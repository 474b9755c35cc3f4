"""Triton kernels that record the sampled tokens, and accept the drafts that equal them."""

import triton
import triton.language as tl
from torch import Tensor

from vattn.workers import batch
from vattn.workers.kernels.triton_ops.pdl import pdl_options, pdl_wait
from vattn.workers.speculation.buffers import Buffers
from vattn.workers.speculation.kernels.operands import Accepted, AcceptInputs

BLOCK = 128  # tokens for each program
LAST_SAMPLED = tl.constexpr(batch.LAST_SAMPLED)


@triton.jit(do_not_specialize=["count"])
def _store_samples_kernel(
    rows: tl.tensor,
    tokens: tl.tensor,
    max_logits: tl.tensor,
    all_tokens: tl.tensor,
    all_max_logits: tl.tensor,
    count: int,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_wait(USE_PDL)
    sample = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    exists = sample < count
    row = tl.load(rows + sample, exists, 0)
    tl.store(all_tokens + row, tl.load(tokens + sample, exists, 0), exists)
    tl.store(all_max_logits + row, tl.load(max_logits + sample, exists, 0.0), exists)


def store_samples(buffers: Buffers, rows: Tensor, tokens: Tensor, max_logits: Tensor) -> None:
    _store_samples_kernel[(triton.cdiv(len(rows), BLOCK),)](
        rows,
        tokens,
        max_logits,
        buffers.sampled,
        buffers.max_logits,
        len(rows),
        BLOCK=BLOCK,
        **pdl_options(rows.device),
    )


@triton.jit
def _next_tokens(host_next_token_ids: tl.tensor, sampled: tl.tensor, row: tl.tensor, mask: tl.tensor) -> tl.tensor:
    from_host = tl.load(host_next_token_ids + row, mask, 0)
    return tl.where(from_host == LAST_SAMPLED, tl.load(sampled + row, mask, 0), from_host)


@triton.jit(do_not_specialize=["num_tokens", "num_requests"])
def _accept_kernel(
    host_next_token_ids: tl.tensor,
    req_ids: tl.tensor,
    first_rows: tl.tensor,
    num_drafts: tl.tensor,
    synthetic: tl.tensor,  # or None
    token_ids: tl.tensor,
    positions: tl.tensor,
    sampled: tl.tensor,
    max_logits: tl.tensor,
    runs: tl.tensor,  # or None. The kernel writes this and all the tensors after it.
    outcomes: tl.tensor,
    num_computed_tokens: tl.tensor,
    proposals: tl.tensor,
    next_token_ids: tl.tensor,
    last_rows: tl.tensor,
    new_positions: tl.tensor,
    num_tokens: int,
    num_requests: int,
    MAX_DRAFTS: tl.constexpr,
    BLOCK_DRAFTS: tl.constexpr,  # more than MAX_DRAFTS
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The nth program takes the nth block of tokens and the nth request. None reads what another writes."""
    pdl_wait(USE_PDL)
    request = tl.program_id(0)
    token = request * BLOCK + tl.arange(0, BLOCK)
    exists = token < num_tokens
    tl.store(next_token_ids + token, _next_tokens(host_next_token_ids, sampled, token, exists), exists)
    if request < num_requests:
        req_id, first, drafts = tl.load(req_ids + request), tl.load(first_rows + request), tl.load(num_drafts + request)
        nth = tl.arange(0, BLOCK_DRAFTS)
        new_tokens = _next_tokens(host_next_token_ids, sampled, first + nth, nth <= drafts)
        if synthetic is None:
            is_wrong = tl.load(token_ids + first + 1 + nth, nth < drafts, -1) != new_tokens
            accepted = tl.min(tl.where(is_wrong, nth, drafts))
        else:
            accepted = tl.minimum(tl.load(synthetic + request), drafts)
        count = tl.where((tl.load(host_next_token_ids + first) == LAST_SAMPLED) & (req_id >= 0), accepted + 1, 0)
        is_finite = tl.abs(tl.load(max_logits + first + nth, nth < count, 0.0)) < float("inf")  # a NaN is not less
        outcome = outcomes + request * (3 + MAX_DRAFTS)
        tl.store(outcome, count)
        tl.store(outcome + 1, tl.min(is_finite.to(tl.int32)))
        tl.store(outcome + 2 + nth, tl.where(nth < count, new_tokens, 0), nth <= MAX_DRAFTS)
        tl.store(last_rows + request, first + accepted)
        tl.store(new_positions + request, tl.load(positions + first) + 1)
        if req_id >= 0:
            tl.store(num_computed_tokens + req_id, tl.load(positions + first + accepted) + 1)
            tl.store(proposals + req_id * (1 + MAX_DRAFTS), tl.sum(tl.where(nth == accepted, new_tokens, 0)))
        if runs is not None:
            tl.store(runs + request * 4 + 1, tl.minimum(tl.load(runs + request * 4 + 1), count))


def accept(buffers: Buffers, inputs: AcceptInputs[Tensor]) -> Accepted:
    req_ids, tokens, requests = inputs.req_ids, len(inputs.next_token_ids), len(inputs.req_ids)
    out = Accepted(buffers.sampled.new_empty(tokens), req_ids.new_empty(requests), req_ids.new_empty(requests))
    _accept_kernel[(max(requests, triton.cdiv(tokens, BLOCK)),)](
        inputs.next_token_ids,
        req_ids,
        inputs.first_rows,
        inputs.drafts,
        inputs.synthetic,
        buffers.token_ids,
        buffers.positions,
        buffers.sampled,
        buffers.max_logits,
        inputs.runs,
        buffers.outcomes,
        buffers.num_computed_tokens,
        buffers.proposals,
        *out,
        tokens,
        requests,
        MAX_DRAFTS=buffers.max_drafts,
        BLOCK_DRAFTS=triton.next_power_of_2(1 + buffers.max_drafts),
        BLOCK=BLOCK,
        num_warps=1,
        **pdl_options(req_ids.device),
    )
    return out
