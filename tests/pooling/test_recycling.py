"""Counts the mapping calls and the prefix hits of pooling prompts, with the scheduler at Qwen3-0.6B's size on a GPU."""

import random
from array import array
from collections import deque

import pytest

from vattn import SamplingParams
from vattn.kvmem.geometry import Geometry
from vattn.kvmem.ledger import Ledger
from vattn.kvmem.spec import CacheSpec
from vattn.protos.worker_pb2 import StepResult
from vattn.runtime.cache.recycling import RECENT_PROMPTS, RecyclingLedger
from vattn.runtime.scheduling.request import Request
from vattn.runtime.scheduling.scheduler import Scheduler, SchedulerLimits

GEOMETRY = Geometry((CacheSpec(8, 128, 2),) * 28, slots=2048, max_tokens=40960, page_bytes=2 << 20, tile=32).aligned()
VOCABULARY, PARAMS = 151936, SamplingParams(temperature=0, max_tokens=None)


class Embedder:
    def __init__(self, ledger_type=RecyclingLedger, ceiling=72 << 30, caching=True):
        self.ledger, self.rng = ledger_type(GEOMETRY, ceiling), random.Random(0)
        self.scheduler = Scheduler(self.ledger, SchedulerLimits(1024, 32768, VOCABULARY), caching)

    def tokens(self, count):
        return self.rng.choices(range(VOCABULARY), k=count)

    def passages(self, count, prefix=()):
        return [[*prefix, *self.tokens(self.rng.randrange(32, 512))] for _ in range(count)]

    def embed(self, prompts):
        """Returns each prompt's cached tokens. `calls` then has the maps and unmaps, and `resizes` the pool's."""
        requests, in_flight = [Request(array("I", each), PARAMS, 1, 0, frozenset()) for each in prompts], deque()
        for request in requests:
            self.scheduler.add(request)
        self.calls, sizes = 0, {self.ledger.grant.requested_bytes}
        while True:
            while len(in_flight) < 2 and (scheduled := self.scheduler.schedule()):
                self.calls += len(scheduled.plan.now) + len(scheduled.plan.ahead)
                sizes.add(scheduled.plan.pool_bytes)
                in_flight.append(scheduled)
            if not in_flight:
                break
            counts, size = in_flight[0].max_new_tokens, in_flight[0].plan.pool_bytes
            result = StepResult(counts=counts, token_ids=[0] * sum(counts), pool_bytes=size)
            self.scheduler.record(in_flight.popleft(), result)
        self.resizes = len(sizes) - 1
        assert all(request.finish_reason == "length" for request in requests)
        return [request.cached_tokens for request in requests]


def test_a_new_engine_maps_about_one_page_for_a_passage_where_a_generating_one_maps_several():
    calls = []
    for ledger_type in (RecyclingLedger, Ledger):
        embedder = Embedder(ledger_type)
        embedder.embed(embedder.passages(1024))
        calls.append(embedder.calls)
    assert calls[0] < 1024
    assert calls[1] > 3 * 1024


@pytest.mark.parametrize(
    ("caching", "shared", "cached"),
    [(True, 0, 0), (False, 0, 0), (True, 1, 0), (True, 20, 20), (True, 400, 400)],
    ids=["unrelated", "no cache", "first token", "instruction", "long query"],
)
def test_a_stream_of_passages_runs_in_slots_that_are_mapped_already(caching, shared, cached):
    embedder = Embedder(caching=caching)
    prefix = embedder.tokens(shared)
    embedder.embed(embedder.passages(2000, prefix))
    hits = embedder.embed(embedder.passages(1000, prefix))
    assert embedder.calls < 100
    assert min(hits) == cached


@pytest.mark.parametrize("gibibytes", [1, 4, 16])
def test_a_small_pool_is_recycled_too(gibibytes):
    embedder = Embedder(ceiling=gibibytes << 30)
    embedder.embed(embedder.passages(2000))
    embedder.embed(embedder.passages(1000))
    assert embedder.calls < 100


def test_one_call_after_another_leaves_the_pool_as_it_is():
    embedder = Embedder()
    for _ in range(RECENT_PROMPTS + 3):
        embedder.embed([embedder.tokens(100)])
    embedder.embed([embedder.tokens(100)])
    assert (embedder.calls, embedder.resizes) == (0, 0)


def test_the_latest_short_prompts_and_all_long_ones_stay_cached():
    embedder = Embedder()
    long, old, recent = embedder.tokens(5000), embedder.passages(600), embedder.passages(RECENT_PROMPTS)
    for prompts in [long], old, recent:
        embedder.embed(prompts)
    assert embedder.embed(recent) == [len(each) - 1 for each in recent]
    assert embedder.embed([long[:4000] + embedder.tokens(50), long, old[0]]) == [4000, 4999, 0]


def test_all_memory_goes_back_when_the_engine_is_idle():
    embedder = Embedder()
    embedder.embed(embedder.passages(100))
    while embedder.scheduler.schedule(shrink=True):
        pass
    assert (embedder.ledger.table.mapped_bytes, embedder.ledger.grant.requested_bytes) == (0, 0)
