"""The scheduler with an encoder's limits: whole prompts, and a ledger that has nothing to map."""

import random
from array import array
from collections import deque

import pytest

from vattn import SamplingParams
from vattn.kvmem.geometry import Geometry
from vattn.kvmem.ledger import Ledger
from vattn.protos.worker_pb2 import StepResult
from vattn.runtime.scheduling.request import Request
from vattn.runtime.scheduling.scheduler import Scheduler, SchedulerLimits

BUDGET = 600


@pytest.mark.parametrize("seed", range(10))
def test_every_prompt_runs_whole_and_once_whatever_competes_with_it(seed):
    rng, sequences = random.Random(seed), 2 + seed
    ledger = Ledger(Geometry((), slots=sequences + 1, max_tokens=BUDGET, page_bytes=4096), ceiling=0)
    scheduler = Scheduler(ledger, SchedulerLimits(sequences, BUDGET, 10, chunked_prefill=False), prefix_caching=False)
    requests, computed, in_flight = [], [], deque()
    for turn in range(400):
        if turn < 30:
            params = SamplingParams(max_tokens=None, priority=rng.choice([0, 0, -1]))
            prompts = [array("I", [1] * rng.choice([1, 20, 300, BUDGET])) for _ in range(rng.choice([1, 1, 12]))]
            scheduler.add(*(call := [Request(each, params, 1, 0, frozenset()) for each in prompts]))
            requests += call
        while len(in_flight) < 2 and (scheduled := scheduler.schedule()):
            assert scheduled.step.counts == [each.prompt_length for each in scheduled.requests]
            assert sum(scheduled.step.counts) <= BUDGET
            assert (scheduled.plan.now, scheduled.plan.ahead, scheduled.plan.pool_bytes) == ([], [], 0)
            computed += scheduled.requests
            in_flight.append(scheduled)
        if in_flight:
            vectors = {index: b"%d" % id(each) for index, each in enumerate(in_flight[0].requests)}
            result = StepResult(counts=[1] * len(vectors), token_ids=[0] * len(vectors), pooled=vectors)
            scheduler.record(in_flight.popleft(), result)
    assert [(each.finish_reason, each.pooled) for each in requests] == [("length", b"%d" % id(x)) for x in requests]
    assert len(computed) == len(requests)
