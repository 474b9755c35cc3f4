"""The real scheduler and ledger with a pipeline's steps in flight, against a worker that checks every page."""

import random
from array import array
from collections import deque
from dataclasses import replace

import pytest

from tests.runtime.scheduling.simulated_worker import VOCABULARY, SimulatedWorker, digests, next_token
from tests.support import random_prompts
from vattn import SamplingParams
from vattn.kvmem.geometry import Geometry
from vattn.kvmem.ledger import Ledger
from vattn.kvmem.spec import CacheSpec, StateSpec
from vattn.runtime.scheduling.pipeline import PipelineScheduler
from vattn.runtime.scheduling.request import Request
from vattn.runtime.scheduling.scheduler import SchedulerLimits

FULL, WINDOW, STATE = CacheSpec(1, 1, 1), CacheSpec(1, 1, 1, window=8), StateSpec(((4,),), (1,))
GEOMETRY = Geometry((FULL,), slots=32, max_tokens=256, page_bytes=8, step_tokens=32)


class Pipeline:
    def __init__(self, stages, geometry=GEOMETRY, pool_tokens=2000):
        ledger = Ledger(geometry, geometry.bytes_for(pool_tokens))
        self.scheduler = PipelineScheduler(ledger, SchedulerLimits(12, 32, VOCABULARY, stages=stages))
        self.worker, self.in_flight = SimulatedWorker(geometry, 1), deque()

    def add(self, prompt, output):
        self.scheduler.add(request := Request(array("i", prompt), SamplingParams(), output, 0, frozenset()))
        return request

    def turn(self):
        """One turn of the engine's loop. Returns the token counts of the steps that were in flight together."""
        scheduler, in_flight = self.scheduler, self.in_flight
        while len(in_flight) <= scheduler.limits.stages and (scheduled := scheduler.schedule(force=not in_flight)):
            result = self.worker.run(scheduled.step, {each.req_id: (None,) for each in scheduled.requests})
            step = scheduled.step
            for req_id, token, sampled in zip(step.req_ids, step.last_token_ids, result.counts, strict=True):
                assert not sampled or token == self.worker.sequences[req_id].tokens[-2], "a stage got a stale token"
            in_flight.append((scheduled, result))
        counts = [list(scheduled.step.counts) for scheduled, _ in in_flight if scheduled.requests]
        scheduler.record(*in_flight.popleft())
        return counts


@pytest.mark.parametrize("stages", [2, 3, 4])
def test_decodes_settle_into_one_equal_step_for_each_stage_however_they_arrive(stages):
    pipeline = Pipeline(stages)
    for prompt in random_prompts([5] * 12):
        pipeline.add(prompt, 100)
        pipeline.turn()
    turns = [pipeline.turn() for _ in range(120)]
    assert turns[40:] == [[[1] * (12 // stages)] * stages] * 80


def test_the_chunks_of_one_prompt_fill_the_pipeline():
    pipeline = Pipeline(3)
    pipeline.add(random_prompts([200])[0], 1)
    assert [[32]] * 4 in [pipeline.turn() for _ in range(10)]


@pytest.mark.parametrize("specs", [(FULL,), (FULL, WINDOW), (FULL, STATE)])
@pytest.mark.parametrize("stages", [2, 5])
def test_requests_that_share_prefixes_and_outgrow_the_pool_all_get_their_tokens(stages, specs):
    rng, pipeline = random.Random(stages), Pipeline(stages, replace(GEOMETRY, specs=specs), pool_tokens=260)
    stem, requests = random_prompts([60])[0], []
    for nth, output in enumerate([1, 20, 130, 130] * 4):
        prompt = stem[: rng.choice([0, 30, 60, 60])] + rng.choices(range(256), k=rng.randint(1, 20))
        requests.append(pipeline.add(prompt, output))
        for _ in range(rng.randrange(8)):
            pipeline.turn()
        if nth % 5 == 2:
            pipeline.scheduler.finish(requests[-1], "abort")
    for _ in range(5000):
        if not all(each.finish_reason for each in requests):
            pipeline.turn()
    assert {each.finish_reason for each in requests} == {"length", "abort"}
    assert pipeline.scheduler.stats.preemptions
    assert pipeline.scheduler.stats.cached_tokens
    for each in requests:
        expected = [next_token(digest) for digest in digests(each.tokens)[each.prompt_length - 1 : -1]]
        assert each.tokens[each.prompt_length :].tolist() == expected
