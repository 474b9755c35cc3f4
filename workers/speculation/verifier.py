"""Samples a token after each request's last token and after each of its drafts, as if those were all accepted.

The noise is keyed on the seed and the position, and the penalties count the drafts before the position. So a row whose
drafts are accepted has sampled just the token that it would have without speculation.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vattn.kvmem.backends.base import Mark
from vattn.protos.worker_pb2 import StepResult
from vattn.workers.batch import LAST_SAMPLED, RunningRequests
from vattn.workers.kernels.dispatch import Kernels
from vattn.workers.sampling.masks import apply_masks
from vattn.workers.sampling.output import SamplerOutput, ScoredRow
from vattn.workers.sampling.penalties import MAX_COUNT, Penalties
from vattn.workers.sampling.sampler import MAX_LOGITS_ROWS, Sampler, least_logits
from vattn.workers.sampling.settings import noise_keys
from vattn.workers.speculation.batch import DraftedBatch
from vattn.workers.speculation.buffers import Buffers, Outcomes
from vattn.workers.speculation.kernels.dispatch import speculation_kernels_for
from vattn.workers.transfer import Array, Ints, upload, upload_nested


class Noise(NamedTuple, Generic[Array]):
    """How some rows sample, if any of them has a temperature."""

    temperature: Array
    top_p: Array
    keys: Array  # [rows, positions, 2]: for each position that the row may turn out to sample at, from the least on


class _SampleInputs(NamedTuple, Generic[Array]):
    rows: Array  # among the step's tokens
    least_positions: Array  # of the tokens that are sampled
    top_k: Array
    min_p: Array
    noise: Noise[Array] | None


@dataclass
class VerifierOutput(SamplerOutput):
    """`scored` has only the prompts' log-probabilities."""

    outcomes: Tensor | None = None  # the host's copy of `Buffers.outcomes`
    # Each sampled row that wants log-probabilities, and the drafts before it. The positions are the least possible.
    scored_outputs: list[tuple[ScoredRow, int]] = field(default_factory=list)
    marks: tuple[Mark, ...] = ()  # the step's start and end
    catch_up_start: Mark | None = None  # if a draft model caught up before that start

    def write(self, result: StepResult) -> None:
        if self.outcomes is None:
            return
        counts, finite, tokens = (each.numpy() for each in Outcomes.of(self.outcomes))
        scored = self.scored + [each for each, drafts in self.scored_outputs if drafts < counts[each.row]]
        logprobs = self._logprobs(scored)
        in_step_order = np.argsort(self.order)
        finite = finite[in_step_order] > 0
        finite[[each.index for each in logprobs if any(map(math.isnan, each.values))]] = False
        counts = counts[in_step_order] * finite
        result.counts.extend(counts.tolist())
        result.token_ids.extend(tokens[in_step_order][np.arange(tokens.shape[1]) < counts[:, None]].tolist())
        result.not_finite.extend(np.flatnonzero(~finite).tolist())
        result.logprobs.extend(each for each in logprobs if finite[each.index])
        result.seconds = self.marks[0].elapsed_time(self.marks[1]) / 1e3
        if self.catch_up_start:
            result.catch_up_seconds = self.catch_up_start.elapsed_time(self.marks[0]) / 1e3


class _DraftPenalties(Penalties):
    def apply_at(
        self, logits: Tensor, req_ids: Ints, least_positions: Ints, positions: Tensor, drafts: Tensor
    ) -> Tensor:
        """Like `apply`, but the device decides whether a row is still short of its min_tokens."""
        logits = self.apply(logits, req_ids, np.full(len(req_ids), np.iinfo(np.int64).max), drafts)
        bans = [
            (row, token, rules.banned_until)
            for row, rules in self._rows(req_ids)
            if least_positions[row] < rules.banned_until
            for token in rules.banned
        ]
        if bans:
            rows, tokens, until = upload(logits.device, np.array(bans))[0].unbind(1)
            logits[rows, tokens] = logits[rows, tokens].masked_fill(positions[rows] < until, -torch.inf)
        return logits

    def record_accepted(self, batch: DraftedBatch, buffers: Buffers) -> None:
        if not (penalised := self._penalised(self._rows(batch.requests.req_ids))):
            return
        counts, _, tokens = Outcomes.of(buffers.outcomes[penalised.rows])
        is_new = torch.arange(tokens.shape[1], device=tokens.device) < counts[:, None]
        history = self._history[penalised.history_rows].scatter_add_(1, tokens.long(), 2 * is_new.short())
        self._history[penalised.history_rows] = history.clamp_(max=2 * MAX_COUNT + 2)


class Verifier(Sampler):
    max_graph_rows = 16  # It has a graph for each number of rows.
    _penalties: _DraftPenalties

    def __init__(
        self,
        logits: Callable[[Tensor], Tensor],
        vocab_size: int,
        kernels: Kernels,
        buffers: Buffers,
        logprobs_mode: str,
    ) -> None:
        super().__init__(logits, vocab_size, kernels, buffers.proposals[:, 0], logprobs_mode)
        self._penalties, self._buffers = _DraftPenalties(vocab_size, self._device), buffers
        self._bookkeeping = speculation_kernels_for(self._device)

    def noise(self, req_ids: Ints, least_positions: Ints, count: int) -> Noise[Ints] | None:
        """For `count` positions of each row. The reqId -1 is greedy."""
        settings = self._settings[req_ids]
        if not settings["temperature"].any():
            return None
        keys = noise_keys(settings["seed"].repeat(count), (least_positions[:, None] + np.arange(count)).ravel())
        return Noise(settings["temperature"], settings["top_p"], keys.reshape(-1, count, 2))

    def verify(self, batch: DraftedBatch, requests: RunningRequests, out: VerifierOutput) -> None:
        """Fill in `Buffers.sampled` and `max_logits` for the tokens whose next one is not known."""
        own, sizes = batch.requests, batch.requests.counts + batch.drafts
        for index in np.flatnonzero(np.isin(own.req_ids, list(self._prompts))).tolist() if self._prompts else ():
            end, req_id = batch.first_rows[index] + 1, int(own.req_ids[index])
            hidden = self._buffers.hidden[end - own.counts[index] : end]
            self._score_prompt(hidden, int(own.starts[index]), req_id, requests.token_ids[req_id], index, out)
        rows, owners = np.flatnonzero(batch.next_token_ids == LAST_SAMPLED), np.repeat(np.arange(len(sizes)), sizes)
        for first in range(0, len(rows), MAX_LOGITS_ROWS):
            some = rows[first : first + MAX_LOGITS_ROWS]
            self._sample(batch, some, owners[some], out)

    def finish(self, batch: DraftedBatch, out: VerifierOutput) -> None:
        """Call it once the drafts have been accepted or rejected."""
        self._penalties.record_accepted(batch, self._buffers)
        out.outcomes = self._buffers.outcomes[: len(batch.drafts)].to("cpu", non_blocking=True, copy=True)

    def _sample(self, batch: DraftedBatch, rows: Ints, owners: Ints, out: VerifierOutput) -> None:
        """`rows` index the step's tokens, and `owners` has the index of each one's request."""
        buffers, req_ids = self._buffers, batch.requests.req_ids[owners]
        row_settings, drafts_before = self._row_settings(req_ids), rows - batch.first_rows[owners]
        settings, scored = row_settings.settings, row_settings.scored
        least_positions = batch.requests.lengths[owners] + drafts_before
        noise = self.noise(req_ids, least_positions, 1 + buffers.max_drafts)
        planned = _SampleInputs(rows, least_positions, settings["top_k"], settings["min_p"], noise)
        if graphs := self._graphs_for(req_ids, scored):
            graphs.replay(row_settings.graph_name, planned, functools.partial(self._choose_plainly, settings))
            return
        inputs, req_index, before, scored_index = upload_nested(self._device, (planned, req_ids, drafts_before, scored))
        logits = raw = self._logits(buffers.hidden.index_select(0, inputs.rows))
        if self._penalties.apply_to_any(req_ids):
            is_later = torch.arange(buffers.max_drafts, device=self._device) >= before[:, None]
            drafts = buffers.proposals[req_index, 1:].masked_fill(is_later, -1)
            logits = self._penalties.apply_at(raw, req_ids, least_positions, buffers.positions[inputs.rows] + 1, drafts)
        if self.masks:
            logits = apply_masks(logits, req_ids, self.masks)
        tokens = self._choose(settings, inputs, raw, logits)
        if len(scored):
            scores = self._score(raw, logits, tokens, scored_index, settings[scored])
            for nth, at in enumerate(scored):
                row = ScoredRow(owners[at], least_positions[at], scores, slice(nth, nth + 1), settings["logprobs"][at])
                out.scored_outputs.append((row, drafts_before[at]))

    def _choose_plainly(self, settings: np.ndarray, inputs: _SampleInputs[Tensor]) -> None:
        logits = self._logits(self._buffers.hidden.index_select(0, inputs.rows))
        self._choose(settings, inputs, logits, logits)

    def _choose(self, settings: np.ndarray, inputs: _SampleInputs[Tensor], raw: Tensor, logits: Tensor) -> Tensor:
        """Sample from `logits`, which are the `raw` ones after penalties and masks, into `Buffers`."""
        buffers, kernels, noise = self._buffers, self._kernels, inputs.noise
        if noise:
            min_logit = least_logits(logits, settings, noise.temperature, inputs.top_k, inputs.min_p)
            keys = self._bookkeeping.keys_at(noise.keys, inputs.least_positions, buffers.positions, inputs.rows, 1)
            tokens = kernels.sample(logits, min_logit, noise.temperature, noise.top_p, keys)
        else:
            max_logits, tokens = kernels.max_logit(logits)
        if noise or logits is not raw:  # a mask could hide a NaN, and a penalty may overflow
            max_logits = kernels.max_logit(raw)[0]
        self._bookkeeping.store_samples(buffers, inputs.rows, tokens, max_logits)
        return tokens
