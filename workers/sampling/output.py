"""A step's tokens and log-probabilities, while they are on their way to the host."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from vattn.protos.worker_pb2 import Logprobs, StepResult
from vattn.workers.sampling.logprobs import Scores
from vattn.workers.transfer import Ints


class SampledRows(NamedTuple):
    """The last two are views of the memory that the device is to fill."""

    rows: Ints  # of the batch
    token_ids: np.ndarray
    max_logits: np.ndarray  # a NaN or an infinity among a row's logits shows here


class ScoredRow(NamedTuple):
    row: int  # of the batch
    position: int  # of the first token that is scored
    scores: Scores
    part: slice  # which of `scores` are this row's
    top_count: int  # how many of the most likely tokens its request wants


class PooledRows(NamedTuple):
    rows: Ints  # of the batch
    vectors: Tensor  # [rows, width], in float32


@dataclass
class SamplerOutput:
    order: Ints  # each row's index in the step
    sampled: list[SampledRows] = field(default_factory=list)
    scored: list[ScoredRow] = field(default_factory=list)
    pooled: PooledRows | None = None

    def write(self, result: StepResult) -> None:
        """Call it once the device has finished the step."""
        token_ids, finite = np.full(len(self.order), -1, np.int64), np.ones(len(self.order), bool)
        for rows, tokens, max_logits in self.sampled:
            indices = self.order[rows]
            token_ids[indices], finite[indices] = tokens, np.isfinite(max_logits)
        if self.pooled:  # A pooling request ends with one token, which is only a placeholder.
            indices, vectors = self.order[self.pooled.rows], self.pooled.vectors.numpy()
            token_ids[indices], finite[indices] = 0, np.isfinite(vectors).all(1)
            result.pooled.update(zip(indices.tolist(), map(np.ndarray.tobytes, vectors), strict=True))
        logprobs = self._logprobs(self.scored)
        for each in logprobs:
            if any(map(math.isnan, each.values)):  # of a prompt's tokens, whose logits are not sampled from
                finite[each.index] = False
        has_token = finite & (token_ids >= 0)
        result.counts.extend(has_token.astype(int).tolist())
        result.token_ids.extend(token_ids[has_token].tolist())
        result.not_finite.extend((~finite).nonzero()[0].tolist())
        result.logprobs.extend(each for each in logprobs if finite[each.index])

    def _logprobs(self, scored: list[ScoredRow]) -> list[Logprobs]:
        return [
            each.scores.message(each.part, each.top_count, int(self.order[each.row]), each.position) for each in scored
        ]
