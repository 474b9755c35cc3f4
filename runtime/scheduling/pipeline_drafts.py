"""The scheduler for pipeline stages with speculation. Drafts return through the driver, as sampled tokens do.

The drafter is on the last stage, and the first stage needs its drafts. So a step ends by drafting for each request's
next step. The earlier stages learn what was accepted from the next step that is sent, whichever requests that has.
"""

from itertools import compress, islice
from typing import NamedTuple

from vattn.kvmem.ledger import Ledger
from vattn.protos.worker_pb2 import Accepted, StepResult
from vattn.runtime.scheduling.draft_policy import DraftPolicy
from vattn.runtime.scheduling.pipeline import PipelineScheduler
from vattn.runtime.scheduling.request import Request
from vattn.runtime.scheduling.scheduler import ScheduledStep, Scheduler, SchedulerLimits


def scheduler_for(limits: SchedulerLimits) -> type[Scheduler]:
    if limits.stages == 1:
        return Scheduler
    return SpeculativePipelineScheduler if limits.speculation else PipelineScheduler


class _Drafts(NamedTuple):
    token_ids: list[int]
    seconds: float  # that the last stage took to draft for all the requests of that step


class SpeculativePipelineScheduler(PipelineScheduler):
    def start_over(self, ledger: Ledger) -> None:
        self._drafts: dict[Request, _Drafts] = {}  # for each running request's next step
        self._accepted: list[Accepted] = []  # not yet sent
        self._num_next_drafts = 0
        super().start_over(ledger)

    def schedule(self, *, shrink: bool = False, force: bool = False) -> ScheduledStep | None:
        if scheduled := super().schedule(shrink=shrink, force=force):
            scheduled.step.accepted.extend(self._accepted)
            self._accepted.clear()
        return scheduled

    def record(self, scheduled: ScheduledStep, result: StepResult) -> None:
        step, requests = scheduled.step, scheduled.requests
        has_slot = [request.req_id >= 0 and scheduled.is_valid_for(request) for request in requests]
        if self.ledger.table.has_states and any(step.drafts):
            req_ids = list(compress(step.req_ids, has_slot))
            self._accepted.append(Accepted(req_ids=req_ids, counts=compress(result.counts, has_slot)))
            for req_id in req_ids:
                self.ledger.grow(req_id, 0)  # The coming step writes its state, so an unmapping must wait for that.
        # For the policy, the cost of drafts includes the drafting, which was part of an earlier step.
        verified = [self._drafts[each] for each in compress(requests, step.drafts) if each in self._drafts]
        result.seconds += max([each.seconds for each in verified], default=0)
        token_ids = iter(result.draft_token_ids)
        for request, count, is_running in zip(requests, step.next_drafts, has_slot, strict=True):
            drafts = _Drafts(list(islice(token_ids, count)), result.draft_seconds)
            if is_running:
                self._drafts[request] = drafts
        super().record(scheduled, result)

    def _choose_drafts(self, policy: DraftPolicy) -> int:
        """The policy chooses what the step drafts. It verifies the drafts that its requests have, if they fit."""
        self._num_next_drafts = policy.choose(self._requests_per_step)
        return policy.most(self._requests_per_step)

    def _add_to_step(self, request: Request, count: int, drafts: int = 0) -> None:
        token_ids = self._drafts[request].token_ids[:drafts] if request in self._drafts else []
        start = request.num_computed_tokens
        super()._add_to_step(request, count, len(token_ids))
        self._step.draft_token_ids.extend(token_ids)
        drafts, catch_ups = self._next_drafts(request), self._catch_ups
        if drafts and catch_ups and not token_ids and not catch_ups.reach(request, start, start + count, self._step):
            drafts = 0
        self._step.next_drafts.append(drafts)

    def _next_drafts(self, request: Request) -> int:
        """For a request that was just added to the step. The drafter's K and V need pages, and it preempts nobody."""
        drafts = min(self._num_next_drafts, request.max_tokens_left - 1)
        if drafts <= 0 or not request.has_tokens_in_flight or not request.takes_drafts:
            return 0
        end = request.scheduled_length + drafts
        if not self.ledger.grow(request.req_id, self._tokens_to_map(end, 1)):
            return 0
        self.ledger.prefetch(request.req_id, self._tokens_to_map(end + 1 + self._max_drafts, 1))
        return drafts

    def _release(self, request: Request, preempted: bool = False) -> None:
        self._drafts.pop(request, None)
        super()._release(request, preempted)
