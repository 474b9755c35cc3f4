"""Changes to logits before the draw: penalties, logit_bias, and the tokens that min_tokens bars."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vattn.protos.worker_pb2 import Admission
from vattn.workers.transfer import Ints, upload

MAX_COUNT = 16000  # twice this fits int16; a token that came so often is out of the race or unbeatable anyway


@dataclass
class _Rules:
    bias_tokens: Ints
    bias: np.ndarray
    barred: Ints
    barred_until: int  # a position
    penalties: tuple[float, float, float]  # presence, frequency, repetition
    history: int | None  # its row of the table, if it has a penalty


class Adjustments:
    """Requests that ask for none cost nothing here."""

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

    def apply(self, logits: Tensor, req_ids: Ints, positions: Ints) -> Tensor:
        """`logits` itself is left as it is."""
        rows = self._rows(req_ids)
        if not rows:
            return logits
        logits = logits.to(torch.float32, copy=True)
        edits = [(row, rules.bias_tokens, rules.bias) for row, rules in rows]
        for row, rules in rows:
            if positions[row] < rules.barred_until:
                edits.append((row, rules.barred, np.full(len(rules.barred), -np.inf)))
        arrays = {
            "rows": np.concatenate([np.full(len(tokens), row) for row, tokens, _ in edits]),
            "tokens": np.concatenate([tokens for _, tokens, _ in edits]),
            "values": np.concatenate([values for _, _, values in edits]),
        }
        if len(arrays["rows"]):
            edit = upload(arrays, logits.device)
            at = edit["rows"].long() * logits.stride(0) + edit["tokens"]
            logits.view(-1).index_add_(0, at, edit["values"])
        if penalised := self._penalised(rows):
            presence, frequency, repetition = penalised["penalties"].T[:, :, None]
            history, x = self._history[penalised["history"]], logits[penalised["rows"]]
            x *= torch.where(history > 0, torch.where(x > 0, 1 / repetition, repetition), 1.0)
            x -= (history >> 1) * frequency + (history > 1) * presence
            logits.index_copy_(0, penalised["rows"].long(), x)
        return logits

    def record(self, req_ids: Ints, tokens: Tensor) -> None:
        if penalised := self._penalised(self._rows(req_ids)):
            at = penalised["history"].long(), tokens[penalised["rows"]]
            self._history[at] = self._history[at].clamp(max=2 * MAX_COUNT) + 2

    def _rows(self, req_ids: Ints) -> list[tuple[int, _Rules]]:
        if not self._rules:
            return []
        return [(row, self._rules[req_id]) for row, req_id in enumerate(req_ids.tolist()) if req_id in self._rules]

    def _penalised(self, rows: list[tuple[int, _Rules]]) -> dict[str, Tensor]:
        rows = [(row, rules) for row, rules in rows if rules.history is not None]
        arrays = {
            "rows": np.array([row for row, _ in rows]),
            "history": np.array([rules.history for _, rules in rows]),
            "penalties": np.array([rules.penalties for _, rules in rows]),
        }
        return upload(arrays, self._history.device) if rows else {}

    def _new_history(self, admission: Admission) -> int:
        if not self._free_rows:
            rows = len(self._history)
            self._history = torch.nn.functional.pad(self._history, (0, 0, 0, max(rows, 8)))
            self._free_rows = list(range(rows, len(self._history)))
        row, tokens = self._free_rows.pop(), np.frombuffer(admission.token_ids, "<i4")
        history = 2 * np.bincount(tokens[admission.prompt_length :], minlength=self._history.shape[1]).clip(
            0, MAX_COUNT
        )
        history[tokens[: admission.prompt_length]] |= 1
        self._history[row] = upload({"history": history}, self._history.device)["history"]
        return row
