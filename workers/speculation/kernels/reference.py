"""What each kernel computes, in plain torch. A CPU runs these functions, and the tests hold the GPU's to them."""

import torch
from torch import Tensor

from vattn.workers.batch import LAST_SAMPLED
from vattn.workers.kernels.reference import rms_norm
from vattn.workers.layers.norm import Normed
from vattn.workers.speculation.buffers import Buffers
from vattn.workers.speculation.kernels.operands import Accepted, AcceptInputs, DraftStarts


def resolve_tokens(buffers: Buffers, token_ids: Tensor, offsets: Tensor, req_ids: Tensor, positions: Tensor) -> None:
    """Fill in `Buffers.token_ids` and `positions`. The host's hold for the tokens whose offset is -1."""
    from_host, tokens = offsets < 0, len(token_ids)
    buffers.token_ids[:tokens] = torch.where(from_host, token_ids, buffers.proposals[req_ids, offsets])
    buffers.positions[:tokens] = torch.where(from_host, positions, buffers.num_computed_tokens[req_ids] + offsets)


def start_drafts(buffers: Buffers, req_ids: Tensor, drafts: Tensor, lag: int, passes: int) -> DraftStarts:
    """The first pass is `lag` positions before the last token.

    A request with fewer `drafts` than the others has no pages further on, so it stays at its last position.
    """
    starts = buffers.num_computed_tokens[req_ids] * (req_ids >= 0)
    nth = torch.arange(passes, dtype=torch.int32, device=req_ids.device)[:, None]
    return DraftStarts(buffers.proposals[req_ids, 0], starts, (starts - lag).clamp(min=0) + torch.minimum(drafts, nth))


def lengthened(segments: Tensor, planned: Tensor, positions: Tensor, window: int | None) -> Tensor:
    """A query's last segment grows to its true length. Under a window, all of its segments also move along."""
    segments = segments.clone()
    rows, starts, ends = segments[:, 0], segments[:, 2], segments[:, 3]
    planned_last, last = planned[rows], positions[rows]
    growth = (ends > planned_last) * (last - planned_last)
    if window:
        shifts = last.clamp(min=window - 1) - planned_last.clamp(min=window - 1)
        starts += shifts
        growth = torch.maximum(growth, shifts)
    ends += growth
    return segments


def keys_at(keys: Tensor, least: Tensor, positions: Tensor, rows: Tensor | None, ahead: int) -> Tensor:
    """[samples, 2]: the noise keys for sampling `ahead` of the `positions`, or of these `rows` of them.

    `keys` is [samples, any number, 2], for the positions from each sample's `least` on.
    """
    index = (positions if rows is None else positions[rows]) + ahead - least
    return keys[torch.arange(len(index), device=index.device), index]


def store_samples(buffers: Buffers, rows: Tensor, tokens: Tensor, max_logits: Tensor) -> None:
    buffers.sampled[rows], buffers.max_logits[rows] = tokens, max_logits.float()


def accept(buffers: Buffers, inputs: AcceptInputs[Tensor]) -> Accepted:
    """Accept each request's drafts while they equal the sampled tokens.

    It fills in `Buffers.outcomes`, advances the requests in `Buffers`, and cuts `inputs.runs` to the accepted rows.
    """
    req_ids, first_rows, tokens = inputs.req_ids, inputs.first_rows, len(inputs.next_token_ids)
    is_sampled = inputs.next_token_ids == LAST_SAMPLED
    next_token_ids = torch.where(is_sampled, buffers.sampled[:tokens], inputs.next_token_ids)
    nth = torch.arange(1 + buffers.max_drafts, device=req_ids.device)
    rows = (first_rows[:, None] + nth).clamp(max=tokens - 1)
    new_tokens = next_token_ids[rows]
    accepted = inputs.synthetic
    if accepted is None:
        accepted = (buffers.token_ids[rows[:, 1:]] == new_tokens[:, :-1]).cumprod(1).sum(1).int()
    accepted = torch.minimum(accepted, inputs.drafts)
    last_rows, counts = first_rows + accepted, (accepted + 1) * is_sampled[first_rows] * (req_ids >= 0)
    is_new = nth < counts[:, None]
    is_finite = (buffers.max_logits[rows].isfinite() | ~is_new).all(1)
    buffers.outcomes[: len(counts)] = torch.column_stack([counts, is_finite, new_tokens * is_new])
    buffers.num_computed_tokens[req_ids] = buffers.positions[last_rows] + 1
    buffers.proposals[req_ids, 0] = next_token_ids[last_rows]
    if inputs.runs is not None:
        inputs.runs[:, 1] = torch.minimum(inputs.runs[:, 1], counts)
    return Accepted(next_token_ids, last_rows, buffers.positions[first_rows] + 1)


def copy_rows(
    source: Tensor, target: Tensor, source_rows: Tensor | None = None, target_rows: Tensor | None = None
) -> Tensor:
    """Copy some or all of a matrix's rows to some or all of another's, and return that. Both have the same width."""
    target[slice(None) if target_rows is None else target_rows] = source if source_rows is None else source[source_rows]
    return target


def join_norms(left: Normed, right: Normed) -> Tensor:
    """Two norms of the same shape, side by side. Neither may have partial sums."""
    return torch.cat([rms_norm(each.x, each.weight, each.eps) for each in (left, right)], 1)
