"""What a draft model costs where it does not help: the real scheduler and policy, on a model of a GPU."""

import random
from array import array
from collections import deque
from types import SimpleNamespace

import pytest

from vattn import SamplingParams
from vattn.kvmem.geometry import Geometry
from vattn.kvmem.ledger import Ledger
from vattn.kvmem.spec import CacheSpec
from vattn.protos.worker_pb2 import StepResult
from vattn.runtime.scheduling.draft_policy import DraftPolicy
from vattn.runtime.scheduling.request import Request
from vattn.runtime.scheduling.scheduler import Scheduler, SchedulerLimits
from vattn.workers.spec.speculation.config import Speculation

GEOMETRY = Geometry((CacheSpec(1, 1, 1),), slots=512, max_tokens=4096, page_bytes=1024)
DRAFT_MODEL = Speculation(method="draft_model", max_drafts=3, catches_up=True, model=SimpleNamespace(windows=(None,)))
SHARE = 1 / 6  # of the model's time that the draft model takes for the same tokens


def seconds(tokens):
    """Up to 100 tokens, a pass is bound by reading the weights."""
    return 0.006 * max(1, tokens / 100) if tokens else 0


def serve(speculation, clients, acceptance, steps):
    """Output tokens a second, once the start is over. Each client sends its next request when the last has ended."""
    rng, in_flight, clock, marks = random.Random(0), deque(), 0.0, []
    scheduler = Scheduler(Ledger(GEOMETRY, 2**24), SchedulerLimits(256, 2048, 9, speculation=speculation), False)
    for _ in range(steps):
        for _ in range(clients - len(scheduler.running) - len(scheduler.waiting)):
            scheduler.add(Request(array("i", [0] * 100), SamplingParams(), rng.randint(100, 300), 0, frozenset()))
        while len(in_flight) < 2:
            in_flight.append(scheduler.schedule(force=True))
        scheduled = in_flight.popleft()
        step, most = scheduled.step, max(scheduled.step.drafts, default=0)
        counts = [
            next((n for n in range(1, end) if rng.random() >= acceptance), end) for end in scheduled.max_new_tokens
        ]
        result = StepResult(counts=counts, token_ids=[0] * sum(counts), pool_bytes=scheduled.plan.pool_bytes)
        result.seconds = seconds(sum(step.counts)) + SHARE * (most + 1) * seconds(sum(map(bool, step.drafts)))
        result.catch_up_seconds = SHARE * seconds(sum(len(each.token_ids) // 4 for each in step.catch_ups))
        scheduler.record(scheduled, result)
        marks.append((scheduler.stats.generation_tokens, clock := clock + result.seconds + result.catch_up_seconds))
    return (marks[-1][0] - marks[steps // 4][0]) / (clock - marks[steps // 4][1])


@pytest.mark.parametrize(
    ("clients", "acceptance", "steps", "least_speed"),
    [(200, 0.7, 600, 0.97), (40, 0, 1500, 0.97), (1, 0, 4000, 0.97), (4, 0.8, 600, 1.5)],
)
def test_it_costs_at_most_3_percent_when_busy_or_never_right_and_still_helps_otherwise(
    clients, acceptance, steps, least_speed
):
    assert serve(DRAFT_MODEL, clients, acceptance, steps) > least_speed * serve(None, clients, 0, steps)


def test_a_branch_lacks_what_its_source_catches_up_on_in_the_same_step(monkeypatch):
    """The branch copies its source's last page before the step runs."""
    scheduler = Scheduler(Ledger(GEOMETRY, 2**24), SchedulerLimits(4, 512, 9, speculation=DRAFT_MODEL))

    def step_with(drafts, prompt):
        monkeypatch.setattr(DraftPolicy, "best", lambda *_: drafts)
        scheduler.add(request := Request(array("i", prompt), SamplingParams(), 50, 0, frozenset()))
        while True:
            scheduled = scheduler.schedule(force=True)
            counts = [min(each, 1) for each in scheduled.max_new_tokens]
            result = StepResult(counts=counts, token_ids=[0] * sum(counts), pool_bytes=scheduled.plan.pool_bytes)
            scheduler.record(scheduled, result)
            if request.req_id >= 0:
                return request, {each.req_id: each.start for each in scheduled.step.catch_ups}

    source, _ = step_with(0, [1] * 100)
    branch, starts = step_with(3, [1] * 100 + [2] * 5)
    assert branch.cached_tokens == 100
    assert starts == {source.req_id: 0, branch.req_id: 0}
