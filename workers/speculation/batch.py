"""A step's requests with their drafts, as the host knows them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from vattn.protos.worker_pb2 import Step
from vattn.workers.batch import LAST_SAMPLED, Batch, RunningRequests, SharedPrefix
from vattn.workers.transfer import Ints


@dataclass(frozen=True)
class DraftedBatch:
    """The requests that have drafts come last. A decode's start is a lower bound; the device has the true one."""

    requests: Batch  # without the drafts
    drafts: Ints  # how many each request has
    following: Ints  # for each request: the prompt's token after its chunk, or LAST_SAMPLED if it samples one

    @cached_property
    def rows(self) -> Batch:
        """What the model computes. Each draft is a decode of its own, at the position after the one before it."""
        batch, sizes = self.requests, 1 + self.drafts
        if not self.drafts.any():
            return batch
        firsts, prefills = np.cumsum(sizes) - sizes, len(sizes) - batch.num_decodes
        owners = np.repeat(np.arange(len(sizes)), sizes)
        return Batch(
            batch.req_ids[owners],
            batch.starts[owners] + np.arange(len(owners)) - firsts[owners],
            batch.counts[owners],
            self.token_ids,
            len(owners) - prefills,
            [
                SharedPrefix(length, np.flatnonzero(np.isin(owners[prefills:] - prefills, members)))
                for length, members in batch.shared_prefixes
            ],
        )

    @cached_property
    def first_rows(self) -> Ints:
        """For each request, the index among the step's tokens of its last one that is no draft."""
        return np.cumsum(self.requests.counts + self.drafts) - self.drafts - 1

    @cached_property
    def token_ids(self) -> Ints:
        """Of every token of the step. LAST_SAMPLED stands for those that only the device has, drafts included."""
        known = len(self.requests.token_ids) - np.count_nonzero(self.drafts)
        return np.append(
            self.requests.token_ids[:known], np.full((1 + self.drafts[self.drafts > 0]).sum(), LAST_SAMPLED)
        )

    @cached_property
    def offsets(self) -> Ints:
        """For each token: 0 if it is its request's last sampled one, n for the nth draft, and -1 if the host has it."""
        offsets = np.arange(len(self.token_ids)) - np.repeat(self.first_rows, self.requests.counts + self.drafts)
        return np.where(self.token_ids == LAST_SAMPLED, offsets, -1)

    @cached_property
    def next_token_ids(self) -> Ints:
        """For each token, the one after it, or LAST_SAMPLED if that is sampled in this step."""
        next_token_ids = np.append(self.token_ids[1:], LAST_SAMPLED)
        next_token_ids[self.first_rows + self.drafts] = self.following
        return next_token_ids


class DraftedRequests(RunningRequests):
    def advance_with_drafts(self, step: Step) -> tuple[DraftedBatch, Ints]:
        """The step's batch, and for each of its requests the index in the step."""
        drafts, req_ids = np.array(step.drafts[:], np.int64), np.array(step.req_ids[:], np.int64)
        self._num_computed_tokens[req_ids] = step.min_starts[:]
        drafted_last, without_drafts = np.argsort(drafts > 0, kind="stable"), Step()
        without_drafts.CopyFrom(step)
        without_drafts.req_ids[:] = req_ids[drafted_last].tolist()
        without_drafts.counts[:] = (np.array(step.counts[:], np.int64) - drafts)[drafted_last].tolist()
        batch, order = self.advance(without_drafts)
        order, following, lengths = drafted_last[order], np.full(len(order), LAST_SAMPLED), batch.lengths
        for row in np.flatnonzero(lengths < self.admitted_lengths[batch.req_ids]):
            following[row] = self.token_ids[batch.req_ids[row]][lengths[row]]
        return DraftedBatch(batch, drafts[order], following), order


def catch_up_batches(step: Step, max_tokens: int) -> Iterator[Batch]:
    """The step's `catch_ups`, cut into batches that are no larger than a step."""
    req_ids, starts = np.array([(each.req_id, each.start) for each in step.catch_ups]).T
    token_ids = [np.frombuffer(each.token_ids, "<i4") for each in step.catch_ups]
    sizes = np.array([len(each) for each in token_ids])
    for first in range(0, sizes.sum(), max_tokens):
        done, ends = (np.clip(at - (np.cumsum(sizes) - sizes), 0, sizes) for at in (first, first + max_tokens))
        counts = ends - done
        rows = np.append(np.flatnonzero(counts > 1), decodes := np.flatnonzero(counts == 1))
        tokens = np.concatenate([token_ids[row][done[row] : ends[row]] for row in rows])
        yield Batch(req_ids[rows], (starts + done)[rows], counts[rows], tokens, len(decodes))
