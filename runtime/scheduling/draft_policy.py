"""Chooses how many draft tokens each request gets in a step: the number that yields the most tokens a second.

A step's yield follows from how often recent drafts were accepted. Its cost is measured, for each number of drafts and
each size of batch. While the memory bus is the limit, drafts are nearly free. In a large batch they are not, and the
number falls to none.
"""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import accumulate, compress
from operator import mul
from statistics import fmean

from vattn.protos.worker_pb2 import Step, StepResult
from vattn.runtime.scheduling.request import Request
from vattn.runtime.scheduling.stats import Stats
from vattn.workers.spec.step_sizes import MATMUL_TILE_ROWS, MAX_DRAFTED_ROWS

TIMINGS = 3  # the cost of a kind of step is the least of this many
SIZES_PER_DOUBLING = 3  # batches within about a quarter of each other's size share their timings
DECAY = 0.98  # of the counts of accepted drafts, at each step that has drafts
TRIAL_INTERVAL = 48  # another number is tried for a step, after this many times what that step is expected to take
FIRST_TRIAL_INTERVAL = 6  # or after this many steps, while its cost is not known
# While the best number is none, the interval grows until trials lose this share of the time, or up to the limit.
TRIALS_LOSS, MAX_TRIAL_INTERVAL = 0.002, 4 * TRIAL_INTERVAL


class _Costs:
    """The latest timings of steps that only decode, for one size of batch, by the number of drafts."""

    def __init__(self, max_drafts: int) -> None:
        self.seconds = [deque[float](maxlen=TIMINGS) for _ in range(max_drafts + 1)]
        self.trials = 0
        self.seconds_since_trial = 0.0
        self.interval_without_drafts: float = TRIAL_INTERVAL  # between trials, while the best number is none

    def add(self, drafts: Sequence[int], seconds: float) -> None:
        """If only some requests had drafts, what those added to the step's time is scaled up to all of them."""
        self.seconds_since_trial += seconds
        if 0 < (drafted := len(drafts) - drafts.count(0)) < len(drafts) and self.seconds[0]:
            seconds += max(seconds - min(self.seconds[0]), 0) * (len(drafts) / drafted - 1)
        self.seconds[max(drafts)].append(seconds)

    def judge_trial(self, drafts: int, mean_tokens: float) -> None:
        """Take note of a step with drafts while the best number is none. Its requests got `mean_tokens` each.

        If that was quicker than no drafts, the traffic may have changed, so the same number is soon tried again.
        """
        loss = 1 - mean_tokens * min(self.seconds[0], default=0) / min(self.seconds[drafts])  # of the trial's time
        if loss < 0:
            self.interval_without_drafts, self.trials = FIRST_TRIAL_INTERVAL, self.trials - 1
        else:
            self.interval_without_drafts = min(max(loss / TRIALS_LOSS, TRIAL_INTERVAL), MAX_TRIAL_INTERVAL)


class DraftPolicy:
    def __init__(self, max_drafts: int, adaptive: bool, stats: Stats) -> None:
        self._max_drafts, self._adaptive, self._stats = max_drafts, adaptive, stats
        self._costs = defaultdict[int, _Costs](lambda: _Costs(max_drafts))
        # For the nth draft: how often all before it were accepted, and how often it then was too.
        self._reached, self._accepted = [0.0] * max_drafts, [0.0] * max_drafts
        stats.accepted_by_position = [0] * max_drafts

    def most(self, requests: int) -> int:
        return max(min(self._max_drafts, MAX_DRAFTED_ROWS // max(requests, 1) - 1), 0)

    def best(self, requests: int) -> int:
        """The number of drafts that is fastest in a step with this many requests, as far as it knows."""
        most, requests = self.most(requests), max(requests, 1)
        if not (self._adaptive and most):
            return most
        costs = self._costs_for(requests)
        timed = [drafts for drafts in range(most + 1) if costs.seconds[drafts]]
        if not any(timed):  # guess as many as fit the rows that a matmul computes anyway
            return max(min(most, MATMUL_TILE_ROWS // requests - 1), 0)
        rates = [(right + 1) / (reached + 2) for right, reached in zip(self._accepted, self._reached, strict=True)]
        yields = list(accumulate(accumulate(rates, mul), initial=1.0))
        return max(timed, key=lambda drafts: yields[drafts] / min(costs.seconds[drafts]))

    def choose(self, requests: int) -> int:
        """The number for the coming step: the best, or now and then another."""
        best, most = self.best(requests), self.most(requests)
        if not (self._adaptive and most and requests and (costs := self._costs_for(requests)).seconds[best]):
            return best
        # Acceptance changes with the traffic, and costs with the contexts' lengths. Only trying shows either.
        trial = (best + 1 + costs.trials % most) % (most + 1)
        if len(costs.seconds[trial]) < 2:  # the first timing may include the capture of a graph
            interval = FIRST_TRIAL_INTERVAL * min(costs.seconds[best])
        else:
            interval = (TRIAL_INTERVAL if best else costs.interval_without_drafts) * min(costs.seconds[trial])
        if costs.seconds_since_trial < interval:
            return best
        costs.trials, costs.seconds_since_trial = costs.trials + 1, 0
        return trial

    def describe(self, step: Step, requests: Sequence[Request], max_new_tokens: Sequence[int]) -> None:
        """Tell the workers which of a step's tokens are drafts, and what the driver knows of each request's length."""
        step.drafts.extend([max(count - 1, 0) for count in max_new_tokens])
        step.min_starts.extend(
            [
                min(request.num_computed_tokens - count, request.committed_length)
                for request, count in zip(requests, step.counts, strict=True)
            ]
        )

    def record(self, step: Step, result: StepResult, is_valid: Sequence[bool]) -> None:
        """`is_valid` says for each of the step's requests whether its result is still wanted."""
        stats, all_drafts = self._stats, step.drafts[:]
        if all_drafts and sum(step.counts) == len(all_drafts) + sum(all_drafts):
            costs = self._costs_for(len(all_drafts))
            costs.add(all_drafts, max(result.seconds, 1e-9))
            if any(all_drafts) and not self.best(len(all_drafts)):
                costs.judge_trial(max(all_drafts), fmean(compress(result.counts, all_drafts)))
        if result.catch_up_seconds and not self.best(len(all_drafts)):  # That time was spent for a trial alone.
            self._costs_for(len(all_drafts)).seconds_since_trial -= TRIAL_INTERVAL * result.catch_up_seconds
        if not any(all_drafts):
            return
        self._reached, self._accepted = (
            [DECAY * each for each in counts] for counts in (self._reached, self._accepted)
        )
        for drafts, count, valid in zip(all_drafts, result.counts, is_valid, strict=True):
            if not (drafts and count and valid):
                continue
            stats.drafts += 1
            stats.draft_tokens += drafts
            stats.accepted_tokens += count - 1
            for nth in range(min(count, drafts)):
                self._reached[nth] += 1
            for nth in range(count - 1):
                self._accepted[nth] += 1
                stats.accepted_by_position[nth] += 1

    def _costs_for(self, requests: int) -> _Costs:
        return self._costs[round(SIZES_PER_DOUBLING * math.log2(requests))]
