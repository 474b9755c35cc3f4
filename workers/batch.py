"""Turns the driver's diffs into batches. It keeps what the worker knows of each request, by reqId."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vattn.protos.worker_pb2 import Step
from vattn.workers.transfer import Ints

SAMPLED = -1  # stands for the token that the device sampled last for that reqId
PREFIX_GAIN = 16384  # tokens that reading prefixes once must save a step, to pay for its extra kernel


@dataclass(frozen=True)
class Batch:
    """One row a request. The last `singles` rows, and no others, compute one token each."""

    req_ids: Ints
    starts: Ints  # the position of each row's first token
    counts: Ints
    token_ids: Ints  # of all rows, one after another
    singles: int
    prefixes: Sequence[tuple[int, Ints]] = ()  # a length, and the singles that share it


class Requests:
    def __init__(self, slots: int) -> None:
        self.token_ids: dict[int, Ints] = {}  # as admitted
        self.known = np.zeros(slots, np.int64)  # how many those are
        self._computed = np.zeros(slots, np.int64)
        self._prefixes: list[tuple[int, Ints]] = []

    def advance(self, step: Step) -> tuple[Batch, Ints]:
        """The step's batch, and for each of its rows the index in the step."""
        for req_id in step.released:
            del self.token_ids[req_id]
        for admission in step.admitted:
            tokens = self.token_ids[admission.req_id] = np.frombuffer(admission.token_ids, "<i4")
            self.known[admission.req_id], self._computed[admission.req_id] = len(tokens), admission.num_computed_tokens
        if step.HasField("shared_prefixes"):
            self._prefixes = [(group.length, np.array(group.req_ids)) for group in step.shared_prefixes.groups]

        counts = np.array(step.counts[:], np.int64)
        order = np.argsort(counts == 1, kind="stable")
        req_ids, counts = np.array(step.req_ids[:], np.int64)[order], counts[order]
        starts = self._computed[req_ids]
        self._computed[req_ids] += counts
        token_ids, ends = np.full(counts.sum(), SAMPLED), np.cumsum(counts)
        for row in np.flatnonzero(starts < self.known[req_ids]):
            start, count, end = starts[row], counts[row], ends[row]
            token_ids[end - count : end] = self.token_ids[req_ids[row]][start : start + count]
        first = int((counts > 1).sum())
        prefixes = self._shared(req_ids[first:], starts[first:])
        return Batch(req_ids, starts, counts, token_ids, len(counts) - first, prefixes), order

    def _shared(self, req_ids: Ints, starts: Ints) -> list[tuple[int, Ints]]:
        if not self._prefixes:
            return []
        row_of = np.full(len(self.known), -1)
        row_of[req_ids] = np.arange(len(req_ids))
        prefixes = []
        for length, members in self._prefixes:
            rows = row_of[members]
            rows = rows[rows >= 0]
            rows = rows[starts[rows] >= length]
            if len(rows) > 1:
                prefixes.append((length, rows))
        return prefixes if sum(length * (len(rows) - 1) for length, rows in prefixes) >= PREFIX_GAIN else []
