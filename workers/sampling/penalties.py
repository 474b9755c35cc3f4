"""Changes to the logits before sampling: penalties, logit_bias, and the stop tokens that min_tokens bans."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vattn.protos.worker_pb2 import Admission
from vattn.workers.transfer import Ints, upload

MAX_COUNT = 16000  # twice this fits int16; by this count, a frequency penalty has long decided the token's fate


@dataclass
class _Rules:
    bias_tokens: Ints
    bias: np.ndarray
    banned: Ints
    banned_until: int  # the position from which the stop tokens may be sampled
    penalties: tuple[float, float, float]  # presence, frequency, repetition
    history: int | None  # its row of `_history`, if it has a penalty


class _Penalised(NamedTuple):
    """The rows of a batch that have a penalty."""

    rows: Tensor
    history_rows: Tensor
    penalties: Tensor  # [rows, 3]


class Penalties:
    """Requests that ask for none of these changes cost nothing here."""

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self._rules: dict[int, _Rules] = {}
        # For each token: twice the times that it was output, plus one if the prompt has it.
        self._history = torch.zeros(0, vocab_size, dtype=torch.int16, device=device)
        self._free_rows: list[int] = []

    def admit(self, admission: Admission) -> None:
        sampling = admission.sampling
        penalties = (sampling.presence_penalty, sampling.frequency_penalty, sampling.repetition_penalty)
        if penalties != (0, 0, 1) or sampling.logit_bias or sampling.min_tokens:
            bias = dict(sampling.logit_bias)
            self._rules[admission.req_id] = _Rules(
                np.array(list(bias), np.int64),
                np.array(list(bias.values()), np.float32),
                np.array(sampling.stop_token_ids[:], np.int64),
                admission.prompt_length + sampling.min_tokens,
                penalties,
                None if penalties == (0, 0, 1) else self._new_history(admission),
            )

    def release(self, req_id: int) -> None:
        rules = self._rules.pop(req_id, None)
        if rules and rules.history is not None:
            self._free_rows.append(rules.history)
            if len(self._free_rows) == len(self._history):
                self._history, self._free_rows = self._history.new_zeros(0, self._history.shape[1]), []

    def apply_to_any(self, req_ids: Ints) -> bool:
        return bool(self._rows(req_ids))

    def apply(self, logits: Tensor, req_ids: Ints, positions: Ints, drafts: Tensor | None = None) -> Tensor:
        """`logits` itself is left as it is. `drafts` has tokens that count as each row's output too, padded with -1."""
        rows = self._rows(req_ids)
        if not rows:
            return logits
        logits = logits.to(torch.float32, copy=True)
        edits = [(row, rules.bias_tokens, rules.bias) for row, rules in rows]
        for row, rules in rows:
            if positions[row] < rules.banned_until:
                edits.append((row, rules.banned, np.full(len(rules.banned), -np.inf)))
        if any(len(tokens) for _, tokens, _ in edits):
            edit_rows, edit_tokens, edit_values = upload(
                logits.device,
                np.concatenate([np.full(len(tokens), row) for row, tokens, _ in edits]),
                np.concatenate([tokens for _, tokens, _ in edits]),
                np.concatenate([values for _, _, values in edits]),
            )
            logits.view(-1).index_add_(0, edit_rows.long() * logits.stride(0) + edit_tokens, edit_values)
        if penalised := self._penalised(rows):
            presence, frequency, repetition = penalised.penalties.T[:, :, None]
            history, x = self._history[penalised.history_rows], logits[penalised.rows]
            if drafts is not None:
                drafts = drafts[penalised.rows]
                history.scatter_add_(1, drafts.clamp(min=0), 2 * (drafts >= 0).short())
            x *= torch.where(history > 0, torch.where(x > 0, 1 / repetition, repetition), 1.0)
            x -= (history >> 1) * frequency + (history > 1) * presence
            logits.index_copy_(0, penalised.rows.long(), x)
        return logits

    def record(self, req_ids: Ints, tokens: Tensor) -> None:
        """Count the tokens that were just sampled."""
        if penalised := self._penalised(self._rows(req_ids)):
            at = penalised.history_rows.long(), tokens[penalised.rows]
            self._history[at] = self._history[at].clamp(max=2 * MAX_COUNT) + 2

    def _rows(self, req_ids: Ints) -> list[tuple[int, _Rules]]:
        if not self._rules:
            return []
        return [(row, self._rules[req_id]) for row, req_id in enumerate(req_ids.tolist()) if req_id in self._rules]

    def _penalised(self, rows: list[tuple[int, _Rules]]) -> _Penalised | None:
        rows = [(row, rules) for row, rules in rows if rules.history is not None]
        columns = zip(*((row, rules.history, rules.penalties) for row, rules in rows), strict=True)
        return _Penalised(*upload(self._history.device, *map(np.array, columns))) if rows else None

    def _new_history(self, admission: Admission) -> int:
        if not self._free_rows:
            rows = len(self._history)
            self._history = torch.nn.functional.pad(self._history, (0, 0, 0, max(rows, 8)))
            self._free_rows = list(range(rows, len(self._history)))
        row, tokens = self._free_rows.pop(), np.frombuffer(admission.token_ids, "<i4")
        counts = np.bincount(tokens[admission.prompt_length :], minlength=self._history.shape[1])
        history = 2 * counts.clip(0, MAX_COUNT)
        history[tokens[: admission.prompt_length]] |= 1
        self._history[row] = upload(self._history.device, history)[0]
        return row
