"""Turns the driver's steps, which are diffs, into batches. It keeps what the worker knows of each request, by reqId."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vattn.protos.worker_pb2 import Step
from vattn.workers.transfer import Ints

LAST_SAMPLED = -1  # in place of a token id: the token that was last sampled for the reqId, which is still on the device
MIN_SHARED_PREFIX_GAIN = 16384  # tokens that reading shared prefixes once must save a step, to pay for its extra kernel


class SharedPrefix(NamedTuple):
    length: int
    rows: Ints  # of the decodes whose first `length` tokens are the same


class BatchShape(NamedTuple):
    """The sizes of a step's inputs. For a CUDA graph, they are padded."""

    tokens: int
    requests: int
    prefills: int  # how many of the requests go to the prefill kernel


@dataclass(frozen=True)
class Batch:
    """A step's requests, one a row. The prefills come first, and then the decodes, which compute one token each."""

    req_ids: Ints
    starts: Ints  # the position of each row's first token
    counts: Ints
    token_ids: Ints  # of all rows, one after another
    num_decodes: int
    shared_prefixes: Sequence[SharedPrefix] = ()  # their rows count from the first decode
    rope_offsets: Ints | None = None  # with multi-axis RoPE: what each row adds to its positions, for RoPE alone

    @property
    def lengths(self) -> Ints:
        """Each request's tokens in the cache, once the step has run."""
        return self.starts + self.counts

    @property
    def first_tokens(self) -> Ints:
        """Where each row begins in `token_ids`."""
        return np.cumsum(self.counts) - self.counts


class RunningRequests:
    def __init__(self, slots: int) -> None:
        self.token_ids: dict[int, Ints] = {}  # as they were admitted; later tokens never leave the device
        self.admitted_lengths = np.zeros(slots, np.int64)
        self._num_computed_tokens = np.zeros(slots, np.int64)
        self._prefix_groups: list[tuple[int, Ints]] = []  # a length, and the reqIds that share it

    def advance(self, step: Step) -> tuple[Batch, Ints]:
        """The step's batch, and for each of its rows the index in the step."""
        for req_id in step.released:
            del self.token_ids[req_id]
        for admission in step.admitted:
            tokens = self.token_ids[admission.req_id] = np.frombuffer(admission.token_ids, "<i4")
            self.admitted_lengths[admission.req_id] = len(tokens)
            self._num_computed_tokens[admission.req_id] = admission.num_computed_tokens
        if step.HasField("shared_prefixes"):
            self._prefix_groups = [(group.length, np.array(group.req_ids)) for group in step.shared_prefixes.groups]

        listed_counts = step.counts[:]
        req_ids, counts = np.array(step.req_ids[:], np.int64), np.array(listed_counts, np.int64)
        order = np.arange(len(counts))
        if prefills := len(counts) - listed_counts.count(1):
            order = np.argsort(counts == 1, kind="stable")
            req_ids, counts = req_ids[order], counts[order]
        starts = self._num_computed_tokens[req_ids]
        self._num_computed_tokens[req_ids] = starts + counts
        token_ids = np.full(sum(listed_counts), LAST_SAMPLED, np.int64)
        if len(rows_in_prompts := (starts < self.admitted_lengths[req_ids]).nonzero()[0]):
            ends = np.cumsum(counts)
            for row in rows_in_prompts:
                start, count, end = starts[row], counts[row], ends[row]
                token_ids[end - count : end] = self.token_ids[req_ids[row]][start : start + count]
        shared = self._shared_prefixes(req_ids[prefills:], starts[prefills:])
        return Batch(req_ids, starts, counts, token_ids, len(counts) - prefills, shared), order

    def _shared_prefixes(self, req_ids: Ints, starts: Ints) -> list[SharedPrefix]:
        """The prefixes that these decodes share, or none if reading them once would not pay."""
        if not self._prefix_groups:
            return []
        row_of = np.full(len(self.admitted_lengths), -1)
        row_of[req_ids] = np.arange(len(req_ids))
        prefixes = []
        for length, members in self._prefix_groups:
            rows = row_of[members]
            rows = rows[rows >= 0]
            rows = rows[starts[rows] >= length]
            if len(rows) > 1:
                prefixes.append(SharedPrefix(length, rows))
        gain = sum(length * (len(rows) - 1) for length, rows in prefixes)
        return prefixes if gain >= MIN_SHARED_PREFIX_GAIN else []
