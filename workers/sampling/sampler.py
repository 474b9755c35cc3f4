"""Samples the rows of a batch that have reached their last token."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from vattn.protos.worker_pb2 import Step, StepResult
from vattn.workers.batch import Batch, Requests
from vattn.workers.kernels.dispatch import Kernels
from vattn.workers.sampling.adjust import Adjustments
from vattn.workers.sampling.logprobs import Scores, score
from vattn.workers.sampling.masks import Masks, apply_masks
from vattn.workers.transfer import Ints, download, upload

ROWS = 256  # logits are made for this many rows at a time, which bounds their memory
SETTINGS = np.dtype(
    [("temperature", "f4"), ("top_k", "i4"), ("top_p", "f4"), ("min_p", "f4"), ("seed", "u8"), ("logprobs", "i4")]
)


def noise_keys(seeds: np.ndarray, positions: Ints) -> Ints:
    """[rows, 2] of int32, from SplitMix64. Neither the batch nor a recompute changes a request's draws."""

    def mix(x: np.ndarray) -> np.ndarray:
        x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        return np.asarray(x ^ (x >> np.uint64(31)))

    return mix(mix(seeds) + positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)).view(np.int32).reshape(-1, 2)


@dataclass
class Sampled:
    """A step's output while it is on its way to the host."""

    order: Ints  # each row's index in the step
    tokens: list[tuple[Ints, Tensor, Tensor]] = field(default_factory=list)  # between their rows and top logits
    # Which of the scores, how many of the likeliest tokens, for which row, from which position.
    scores: list[tuple[Scores, slice, int, int, int]] = field(default_factory=list)

    def write(self, result: StepResult) -> None:
        token_ids, finite = np.full(len(self.order), -1), np.ones(len(self.order), bool)
        for rows, tokens, tops in self.tokens:
            token_ids[self.order[rows]], finite[self.order[rows]] = tokens.numpy(), np.isfinite(tops.float().numpy())
        scored = [
            scores.message(part, likeliest, int(self.order[row]), position)
            for scores, part, likeliest, row, position in self.scores
        ]
        for each in scored:
            if any(map(math.isnan, each.values)):  # of a prompt, whose logits are not sampled from
                finite[each.index] = False
        has_token = finite & (token_ids >= 0)
        result.counts.extend(has_token.astype(int).tolist())
        result.token_ids.extend(token_ids[has_token].tolist())
        result.not_finite.extend(np.flatnonzero(~finite).tolist())
        result.logprobs.extend(each for each in scored if finite[each.index])


class Sampler:
    def __init__(
        self, logits: Callable[[Tensor], Tensor], vocab_size: int, kernels: Kernels, last_tokens: Tensor
    ) -> None:
        self._logits, self._kernels, self._last_tokens = logits, kernels, last_tokens
        self._device = last_tokens.device
        self._settings = np.zeros(len(last_tokens), SETTINGS)  # by reqId
        self._adjustments = Adjustments(vocab_size, self._device)
        self.masks: Masks = {}  # for the step that is about to be sampled
        self._prompts: dict[int, tuple[range, int]] = {}  # positions to score, and how many of the likeliest

    def update(self, step: Step) -> None:
        self.masks = {}
        for req_id in step.released:
            self._adjustments.release(req_id)
            self._prompts.pop(req_id, None)
        for admission in step.admitted:
            s = admission.sampling
            logprobs = s.logprobs if s.HasField("logprobs") else -1
            self._settings[admission.req_id] = (s.temperature, s.top_k, s.top_p, s.min_p, s.seed, logprobs)
            self._adjustments.admit(admission)
            if s.HasField("prompt_logprobs"):
                positions = range(s.prompt_logprobs_from, admission.prompt_length)
                self._prompts[admission.req_id] = positions, s.prompt_logprobs

    @property
    def wants_every_token(self) -> bool:
        return bool(self._prompts)

    def sample(self, hidden: Tensor, batch: Batch, requests: Requests, sampled: Sampled) -> None:
        """`hidden` has the state of each row's last token, or of every token if that is wanted."""
        ends, lengths = np.arange(len(batch.counts)) + 1, batch.starts + batch.counts
        if self.wants_every_token:
            ends = np.cumsum(batch.counts)
            for row in np.flatnonzero(np.isin(batch.req_ids, list(self._prompts))).tolist():
                states = hidden[ends[row] - batch.counts[row] : ends[row]]
                req_id = int(batch.req_ids[row])
                self._score_prompt(states, int(batch.starts[row]), req_id, requests.token_ids[req_id], row, sampled)
        ready = np.flatnonzero(lengths >= requests.known[batch.req_ids])
        for first in range(0, len(ready), ROWS):
            rows = ready[first : first + ROWS]
            self.sample_rows(hidden, ends[rows] - 1, batch.req_ids[rows], lengths[rows], rows, sampled)

    def sample_rows(self, hidden: Tensor, at: Ints, req_ids: Ints, positions: Ints, rows: Ints, out: Sampled) -> None:
        """Draw the tokens at `positions` from hidden[at], and leave them on the device for the next step."""
        settings = self._settings[req_ids]
        random, scored = settings["temperature"].any(), np.flatnonzero(settings["logprobs"] >= 0)
        arrays = {"at": at, "req_ids": req_ids, "scored": scored}
        if random:
            arrays |= {name: settings[name] for name in ("temperature", "top_k", "top_p", "min_p")}
            arrays["noise_keys"] = noise_keys(settings["seed"], positions)
        inputs = upload(arrays, self._device)
        raw = self._logits(hidden.index_select(0, inputs["at"]))
        logits = self._adjustments.apply(raw, req_ids, positions)
        if self.masks:
            logits = apply_masks(logits, req_ids, self.masks)
        if random:
            floor = _floor(logits, settings, inputs)
            tokens = self._kernels.sample(logits, floor, inputs["temperature"], inputs["top_p"], inputs["noise_keys"])
        else:
            tops, tokens = self._kernels.max_logit(logits)
        if random or logits is not raw:  # a mask could hide a NaN, and a penalty may overflow
            tops = self._kernels.max_logit(raw)[0]
        self._last_tokens[inputs["req_ids"]] = tokens
        self._adjustments.record(req_ids, tokens)
        out.tokens.append((rows, download(tokens), download(tops)))
        if len(scored):
            scores = score(raw[inputs["scored"]], tokens[inputs["scored"]], int(settings["logprobs"].max()))
            for nth, row in enumerate(scored):
                out.scores.append((scores, slice(nth, nth + 1), settings["logprobs"][row], rows[row], positions[row]))

    def _score_prompt(self, hidden: Tensor, start: int, req_id: int, prompt: Ints, row: int, out: Sampled) -> None:
        """hidden[i] predicts the token at start + i + 1."""
        wanted, likeliest = self._prompts[req_id]
        end = min(wanted.stop, start + len(hidden) + 1)
        for first in range(max(wanted.start, start + 1), end, ROWS):
            last = min(first + ROWS, end)
            logits = self._logits(hidden[first - start - 1 : last - start - 1])
            chosen = upload({"chosen": prompt[first:last]}, self._device)["chosen"]
            out.scores.append((score(logits, chosen, likeliest), slice(None), likeliest, row, first))
        if end == wanted.stop:
            del self._prompts[req_id]


def _floor(logits: Tensor, settings: np.ndarray, inputs: dict[str, Tensor]) -> Tensor:
    """For each row, the least logit that min_p and top_k let through."""
    floor = torch.full_like(inputs["min_p"], -torch.inf)
    if settings["min_p"].any():
        floor = logits.amax(-1) + inputs["temperature"] * inputs["min_p"].log()
    if most := int(settings["top_k"].max()):
        top_k = inputs["top_k"].long()
        kth = logits.topk(most).values.gather(1, (top_k[:, None] - 1).clamp(min=0))[:, 0]
        floor = torch.where(top_k > 0, torch.maximum(floor, kth), floor)
    return floor
