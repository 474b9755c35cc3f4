"""Samples a token for each request of a batch that has reached the end of its sequence."""

import bisect
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from vattn.protos.worker_pb2 import Step
from vattn.workers.batch import Batch, RunningRequests
from vattn.workers.kernels.dispatch import Kernels
from vattn.workers.sampling.logprobs import Scores, as_sampled, score
from vattn.workers.sampling.masks import Masks, apply_masks
from vattn.workers.sampling.output import SampledRows, SamplerOutput, ScoredRow
from vattn.workers.sampling.penalties import Penalties
from vattn.workers.sampling.settings import RANDOM_SETTINGS, SETTINGS, RowSettings, top_k_limit
from vattn.workers.transfer import Ints, Nested, download, upload

MAX_LOGITS_ROWS = 256  # logits are computed for this many rows at a time, which bounds their memory
GRAPH_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64)  # a step of more rows takes long enough to hide the launches


class Replays(Protocol):
    """What the sampler needs of the runner's `Graphs`."""

    def buffer_of(self, hidden: Tensor) -> Tensor | None: ...

    def replay(self, name: Hashable, inputs: Nested, work: Callable[[Any], object]) -> None: ...


class Sampler:
    max_graph_rows = GRAPH_ROWS[-1]

    def __init__(
        self,
        logits: Callable[[Tensor], Tensor],
        vocab_size: int,
        kernels: Kernels,
        last_tokens: Tensor,
        logprobs_mode: str,
    ) -> None:
        """`logits` is the model's head. Each reqId's new token is left in `last_tokens`, for the next step."""
        self._logits, self._kernels, self._last_tokens = logits, kernels, last_tokens
        self._device = last_tokens.device
        self._scores_processed, self._as_logits = (
            logprobs_mode.startswith("processed"),
            logprobs_mode.endswith("logits"),
        )
        self._settings = np.zeros(len(last_tokens), SETTINGS)  # by reqId
        self._last_rows: tuple[list[int], RowSettings] | None = None  # with their reqIds; an admission drops them
        self._penalties = Penalties(vocab_size, self._device)
        self.graphs: Replays | None = None  # with these, sampling a few rows costs the host one launch
        # What a graph samples, and its rows' greatest logits. They share a tensor so that they cost one copy.
        self._results = torch.empty(2, GRAPH_ROWS[-1], dtype=torch.float64, device=self._device)
        self.masks: Masks = {}  # for the step that is about to be sampled
        # By reqId: the prompt's positions that are yet to be scored, and how many of the most likely tokens to give.
        self._prompts: dict[int, tuple[range, int]] = {}

    def update(self, step: Step) -> None:
        """Take note of the requests that the step releases and admits."""
        self.masks = {}
        for req_id in step.released:
            self._penalties.release(req_id)
            self._prompts.pop(req_id, None)
        for admission in step.admitted:
            s = admission.sampling
            logprobs = s.logprobs if s.HasField("logprobs") else -1
            self._settings[admission.req_id] = (s.temperature, s.top_k, s.top_p, s.min_p, s.seed, logprobs)
            self._last_rows = None
            self._penalties.admit(admission)
            if s.HasField("prompt_logprobs"):
                positions = range(s.prompt_logprobs_from, admission.prompt_length)
                self._prompts[admission.req_id] = positions, s.prompt_logprobs

    @property
    def needs_every_token(self) -> bool:
        """Whether a prompt's log-probabilities are wanted, for which every token's hidden state is needed."""
        return bool(self._prompts)

    def sample(self, hidden: Tensor, batch: Batch, requests: RunningRequests, out: SamplerOutput) -> None:
        """`hidden` has the state of each row's last token, or of every token if `needs_every_token`."""
        last_rows: Ints = np.arange(len(batch.counts))  # of `hidden`
        lengths = batch.lengths
        if self.needs_every_token:
            ends = np.cumsum(batch.counts)
            last_rows = ends - 1
            for row in np.flatnonzero(np.isin(batch.req_ids, list(self._prompts))).tolist():
                states = hidden[ends[row] - batch.counts[row] : ends[row]]
                req_id = int(batch.req_ids[row])
                self._score_prompt(states, int(batch.starts[row]), req_id, requests.token_ids[req_id], row, out)
        ready = (lengths >= requests.admitted_lengths[batch.req_ids]).nonzero()[0]
        for first in range(0, len(ready), MAX_LOGITS_ROWS):
            rows = ready[first : first + MAX_LOGITS_ROWS]
            self.sample_rows(hidden, last_rows[rows], batch.req_ids[rows], lengths[rows], rows, out)

    def sample_rows(
        self, hidden: Tensor, hidden_rows: Ints, req_ids: Ints, positions: Ints, rows: Ints, out: SamplerOutput
    ) -> None:
        """Sample the tokens at `positions` from hidden[hidden_rows], for these `rows` of the batch."""
        row_settings = self._row_settings(req_ids)
        settings, random, scored = row_settings.settings, row_settings.is_random, row_settings.scored
        arrays: tuple[np.ndarray, ...] = hidden_rows, req_ids, *row_settings.random_inputs(positions)

        def choose(hidden: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
            """The tokens, each row's greatest logit, and the logits before and after penalties and masks."""
            hidden_index, req_index, *random_inputs = inputs
            raw = self._logits(hidden.index_select(0, hidden_index))
            logits = self._penalties.apply(raw, req_ids, positions)
            if self.masks:
                logits = apply_masks(logits, req_ids, self.masks)
            if random:
                temperature, top_k, top_p, min_p, keys = random_inputs
                min_logit = least_logits(logits, settings, temperature, top_k, min_p)
                tokens = self._kernels.sample(logits, min_logit, temperature, top_p, keys)
            else:
                max_logits, tokens = self._kernels.max_logit(logits)
            if random or logits is not raw:  # a mask could hide a NaN, and a penalty may overflow
                max_logits = self._kernels.max_logit(raw)[0]
            self._last_tokens[req_index] = tokens
            return tokens, max_logits, raw, logits

        graphs = self._graphs_for(req_ids, scored)
        if graphs and (buffer := graphs.buffer_of(hidden)) is not None:
            size = GRAPH_ROWS[bisect.bisect_left(GRAPH_ROWS, len(rows))]
            if size > len(rows):  # The padding repeats the last row, so it samples and stores that row's token again.
                repeated = np.minimum(np.arange(size), len(rows) - 1)
                arrays = tuple([each[repeated] for each in arrays])

            def choose_into_results(inputs: Sequence[Tensor]) -> None:
                tokens, max_logits = choose(buffer, inputs)[:2]
                if size > 2:  # A matmul may round equal rows differently, so report the token that was stored last.
                    tokens = self._last_tokens.index_select(0, inputs[1])
                self._results[0, :size], self._results[1, :size] = tokens, max_logits

            graphs.replay(row_settings.graph_name, arrays, choose_into_results)
            results = download(self._results).numpy()
            out.sampled.append(SampledRows(rows, results[0, : len(rows)], results[1, : len(rows)]))
            return
        scored_index, *inputs = upload(self._device, scored, *arrays)
        tokens, max_logits, raw, logits = choose(hidden, inputs)
        self._penalties.record(req_ids, tokens)
        out.sampled.append(SampledRows(rows, download(tokens).numpy(), download(max_logits.float()).numpy()))
        if len(scored):
            scores = self._score(raw, logits, tokens, scored_index, settings[scored])
            for nth, at in enumerate(scored):
                out.scored.append(
                    ScoredRow(rows[at], positions[at], scores, slice(nth, nth + 1), settings["logprobs"][at])
                )

    def _row_settings(self, req_ids: Ints) -> RowSettings:
        listed = req_ids.tolist()
        if not self._last_rows or self._last_rows[0] != listed:
            self._last_rows = listed, RowSettings(self._settings[req_ids])
        return self._last_rows[1]

    def _graphs_for(self, req_ids: Ints, scored: Ints) -> Replays | None:
        """The graphs, if these rows are few, have no penalty and no mask, and none of them is to be `scored`."""
        if len(req_ids) > self.max_graph_rows or len(scored) or self.masks or self._penalties.apply_to_any(req_ids):
            return None
        return self.graphs

    def _score(self, raw: Tensor, penalized: Tensor, tokens: Tensor, rows: Tensor, settings: np.ndarray) -> Scores:
        """The scores of some rows' new tokens. `settings` are those rows'."""
        logits, tokens = (penalized if self._scores_processed else raw)[rows], tokens[rows]
        if self._scores_processed and (settings["temperature"].any() or settings["top_k"].any()):
            temperature, top_k, top_p, min_p = upload(self._device, *(settings[name] for name in RANDOM_SETTINGS))
            has_nucleus = (settings["temperature"] > 0) & (settings["top_p"] < 1)
            min_logit = least_logits(logits, settings, temperature, top_k, min_p)
            nucleus = top_p.where(temperature > 0, 1) if has_nucleus.any() else None
            logits = as_sampled(logits, tokens, min_logit, temperature, nucleus)
        return score(logits, tokens, int(settings["logprobs"].max()), self._as_logits)

    def _score_prompt(
        self, hidden: Tensor, start: int, req_id: int, prompt: Ints, row: int, out: SamplerOutput
    ) -> None:
        """hidden[i] predicts the token at start + i + 1."""
        wanted, top_count = self._prompts[req_id]
        end = min(wanted.stop, start + len(hidden) + 1)
        for first in range(max(wanted.start, start + 1), end, MAX_LOGITS_ROWS):
            last = min(first + MAX_LOGITS_ROWS, end)
            logits = self._logits(hidden[first - start - 1 : last - start - 1])
            (chosen,) = upload(self._device, prompt[first:last])
            scores = score(logits, chosen, top_count, self._as_logits)
            out.scored.append(ScoredRow(row, first, scores, slice(None), top_count))
        if end == wanted.stop:
            del self._prompts[req_id]


def least_logits(logits: Tensor, settings: np.ndarray, temperature: Tensor, top_k: Tensor, min_p: Tensor) -> Tensor:
    """For each row, the least logit that min_p and top_k let through."""
    least = torch.full_like(min_p, -torch.inf)
    if settings["min_p"].any():
        least = logits.amax(-1) + temperature * min_p.log()
    if max_k := min(top_k_limit(settings), logits.shape[1]):
        top_k = top_k.long()
        kth = logits.topk(max_k).values.gather(1, (top_k[:, None] - 1).clamp(min=0))[:, 0]
        least = torch.where(top_k > 0, torch.fmax(least, kth), least)  # a greedy row has NaN so far
    return least
