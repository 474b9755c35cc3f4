"""The real scheduler and ledger, driven as the engine drives them, against a worker that checks every step."""

import sys
from array import array
from collections import deque
from dataclasses import replace
from functools import partial
from itertools import cycle
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.runtime.scheduling.simulated_worker import VOCABULARY, SimulatedWorker, digests, next_token
from vattn import SamplingParams
from vattn.kvmem.geometry import Geometry, round_up
from vattn.kvmem.ledger import Ledger
from vattn.kvmem.spec import CacheSpec, StateSpec
from vattn.runtime.cache import recycling, snapshots
from vattn.runtime.cache.keys import num_tokens_in
from vattn.runtime.cache.survivors import find_survivors
from vattn.runtime.scheduling import piggyback, scheduler, token_budget
from vattn.runtime.scheduling.request import Request
from vattn.runtime.scheduling.scheduler import Scheduler, SchedulerLimits
from vattn.workers.spec.speculation.config import Speculation

STEP_SIZES = {"EFFICIENT_STEP_TOKENS": 2, "MATMUL_TILE_ROWS": 2, "MAX_STEP_TOKENS_WHILE_STREAMING": 6}
PIGGYBACK_SIZES = {"MEMORY_BOUND_TOKENS": 2, "MIN_GENERATED_TOKENS": 2}
SNAPSHOT_SIZES = {"MIN_SAVED_TOKENS": 3, "MIN_INTERVAL": 20}
RECYCLING_SIZES = {"SHORT_TOKENS": 30, "RECENT_PROMPTS": 2}
MOSTLY = st.sampled_from([True, True, True, False])
GEOMETRIES = st.builds(
    Geometry,
    specs=st.builds(
        lambda windows, widths: tuple(CacheSpec(1, width, 1, each) for each, width in zip(windows, cycle(widths))),
        st.sampled_from([(None,), (None,) * 3, (None, 8, None), (5,), (3, 20, 3)]),
        st.sampled_from([(1,), (3,), (1, 2)]),
    ),
    slots=st.sampled_from([8, 2, 3, 5]),
    max_tokens=st.just(96),
    page_bytes=st.sampled_from([4, 8, 32]),
    interleaved=MOSTLY,
    tile=st.sampled_from([1, 4, 16]),
).map(Geometry.aligned)


def alone(prompt, max_length, stop_ids):
    tokens = list(prompt)
    while len(tokens) < max_length and (len(tokens) == len(prompt) or tokens[-1] not in stop_ids):
        tokens.append(next_token(digests(tokens)[-1]))
    return tokens


class Engine(RuleBasedStateMachine):
    ledger, open_ledger = None, Ledger

    @initialize(
        geometry=GEOMETRIES,
        pool_tokens=st.sampled_from([100, 32, 60, 160, 400]),
        mapped_tokens=st.sampled_from([10**6, 10**6, 32, 48, 80]),
        switches=st.fixed_dictionaries(
            {"background_mapping": MOSTLY, "deferred_reclamation": MOSTLY, "eager_allocation": MOSTLY}
        ),
        caching=MOSTLY,
        seqs=st.sampled_from([6, 1, 3]),
        budget=st.sampled_from([24, 6, 200]),
        decode_tiles=st.booleans(),
        blocks=st.sampled_from([0, 0, 3, 40]),
        headroom=st.sampled_from([0, 0, scheduler.HEADROOM_TOKENS]),  # with none, preemption is common
        drafts=st.sampled_from([0, 0, 1, 4]),
        recurrent=st.booleans(),
        piggyback_steps=st.sampled_from([0, 2]),
    )
    def start(
        self,
        geometry,
        pool_tokens,
        mapped_tokens,
        switches,
        caching,
        seqs,
        budget,
        decode_tiles,
        blocks,
        headroom,
        drafts,
        recurrent,
        piggyback_steps,
    ):
        geometry = replace(geometry, step_tokens=budget)
        if recurrent:  # nothing can undo a rejected draft in a state yet
            geometry, drafts = replace(geometry, specs=(StateSpec(((1,),), (1,)), *geometry.specs)), 0
        mappings = geometry.bytes_for(mapped_tokens) // geometry.page_bytes
        self.new_ledger = partial(
            self.open_ledger, geometry, geometry.bytes_for(pool_tokens), max_mappings=mappings, **switches
        )
        self.ledger = self.new_ledger()
        limits = SchedulerLimits(
            seqs,
            budget,
            VOCABULARY,
            geometry.tile if decode_tiles else 1,
            blocks,
            host_block_tokens=5,
            speculation=Speculation(method="simulated", max_drafts=drafts, adaptive=False) if drafts else None,
            piggyback_steps=0 if drafts else piggyback_steps,
        )
        self.scheduler = Scheduler(self.ledger, limits, caching)
        self.scheduler.slots.shared_prefixes.MIN_LENGTH = 3
        self.worker = self.new_worker()
        self.headroom = mock.patch.object(scheduler, "HEADROOM_TOKENS", headroom)
        self.requests, self.in_flight, self.resets = [], deque(), 0
        self.mapped_before = {}  # by the step: a copy of the worker's pages from before it

    @rule(
        parent=st.integers(0, 50),
        dropped=st.sampled_from([0, 0, 1, 2, 5, 13, 17, 40, 1000]),
        added=st.sampled_from([0, 1, 3, 9, 20, 45, 90]),
        random=st.randoms(use_true_random=True),
        output=st.sampled_from([1, 2, 7, 30, 90]),
        n=st.sampled_from([1, 1, 2, 3]),
        stops=st.sampled_from([None, None, [0]]),
        scored=st.sampled_from([None, None, None, 0]),
        salt=st.sampled_from([None, None, None, "tenant"]),
        turns=st.integers(0, 6),
        streaming=st.sampled_from([False, False, True]),
        priority=st.sampled_from([0, 0, 0, -1, 1]),
        thought=st.sampled_from([0, 0, 3]),
    )
    def add(self, parent, dropped, added, random, output, n, stops, scored, salt, turns, streaming, priority, thought):
        """A prompt that continues or branches from an earlier request's tokens."""
        stem = list(self.requests[parent % len(self.requests)].tokens) if self.requests else []
        prompt = stem[: max(len(stem) - dropped, 0)] + random.choices(range(VOCABULARY), k=added)
        prompt = array("i", prompt[: self.ledger.longest_request - 1] or [1])
        output = min(output, self.ledger.longest_request - len(prompt))
        for nth in range(n):
            params = SamplingParams(
                stop_token_ids=stops, prompt_logprobs=None if nth else scored, cache_salt=salt, priority=priority
            )
            self.requests.append(Request(prompt, params, max(output >> 2 * nth, 1), 0, frozenset()))
            self.requests[-1].streaming = streaming
            self.requests[-1].snapshot_position -= thought
            self.requests[-1].output_is_dropped = bool(thought)
        self.scheduler.add(*self.requests[-n:])
        self.run(turns, shrink=False)

    @rule(turns=st.sampled_from([1, 2, 5, 25]), shrink=MOSTLY.map(lambda keep: not keep))
    def run(self, turns, shrink):
        for _ in range(turns):
            self.turn(shrink)

    @precondition(lambda self: self.unfinished())
    @rule(which=st.integers(0, 20))
    def abort(self, which):
        requests = self.unfinished()
        self.scheduler.finish(requests[which % len(requests)], "abort")

    @precondition(lambda self: self.unfinished())
    @rule(which=st.integers(0, 20), turns=st.integers(0, 4))
    def isolate(self, which, turns):
        requests = self.unfinished()
        self.scheduler.isolate(request := requests[which % len(requests)])
        for _ in range(turns):
            self.turn(shrink=False)
            assert set(self.scheduler.running) <= {request}
        self.scheduler.isolate(None)

    @precondition(lambda self: self.unfinished())
    @rule()
    def lose_the_worker(self):
        requests = self.unfinished()
        self.in_flight.clear()
        self.ledger = self.new_ledger()
        self.scheduler.start_over(self.ledger)
        self.worker = self.new_worker()
        assert list(self.scheduler.waiting) == sorted(requests, key=lambda request: request.params.priority)

    @precondition(lambda self: self.requests)
    @rule()
    def reset(self):
        self.scheduler.slots.reset()
        self.resets += 1

    @rule(share=st.sampled_from([0, 0.3, 0.6, 0.9, 2, 2]))
    def neighbour_leaves(self, share):
        self.worker.device.capacity = int(share * self.ledger.grant.ceiling)

    @precondition(lambda self: self.unfinished())
    @rule(shrink=st.booleans())
    def finish_all(self, shrink):
        """On a device with just enough for the longest of them."""
        geometry, requests = self.ledger.geometry, self.unfinished()
        longest = max(request.max_length for request in requests)
        self.worker.device.capacity = geometry.peak_bytes(round_up(longest, geometry.tile))
        self.drain(shrink)

    @invariant()
    def the_counts_agree(self):
        table, slots = self.ledger.table, self.ledger.slots
        assert len(self.scheduler.waiting) == len(set(self.scheduler.waiting) - set(self.scheduler.running))
        assert {slot.req_id for slot in slots if slot.taken} == {each.req_id for each in self.scheduler.running}
        assert (
            table.mapped_bytes == self.worker.mapped_bytes <= self.ledger.grant.confirmed_bytes <= self.worker.pool.size
        )
        assert self.worker.pool.size == self.worker.device.used <= self.ledger.grant.ceiling
        borrowed = sum(table.groups[group].buffers for group, _, _ in self.borrowed_pages())
        assert table.mappings == self.worker.mappings + borrowed <= self.ledger.max_mappings
        assert self.worker.mappings <= self.worker.peak_mappings <= self.ledger.max_mappings
        taken = {page for slot in slots if slot.taken for pages in slot.pages for page in pages}
        assert table.taken_bytes == sum(page.size for page in taken)

    def survivors_are_mapped(self):
        """Whether the worker died before the steps in flight or after them, its successor finds the same pages."""
        in_flight = [(each.step, each.plan) for each, _ in self.in_flight]
        survivors = find_survivors(self.ledger, self.scheduler.slots, in_flight)
        for (group, req_id, start, _, source), _ in survivors.pages:
            at = group, req_id if source is None else source
            page = self.worker.pages[at][start]
            assert all(self.mapped_before[plan.step][at][start] is page for _, plan in in_flight)
            end = self.ledger.geometry.groups[group].bytes_for(num_tokens_in(survivors.keys[req_id]))
            assert all(page.content[: end - start])

    def teardown(self):
        if self.ledger is None or sys.exception():
            return
        self.worker.device.capacity = self.ledger.grant.ceiling
        self.drain(shrink=False)
        for request in self.requests:
            tokens, length = list(request.tokens), request.prompt_length
            wanted = alone(tokens[:length], request.max_length, request.stop_ids)
            assert tokens == (wanted[: len(tokens)] if request.finish_reason == "abort" else wanted)
            if request.params.prompt_logprobs is not None and len(tokens) > length:
                assert list(request.prompt_logprobs.ranks) == list(range(1, length))
        self.run(4, shrink=True)
        assert (self.worker.device.used, self.worker.mappings, self.worker.sequences) == (0, 0, {})
        assert self.scheduler.schedule(shrink=True) is None

    def new_worker(self):
        limits = self.scheduler.limits
        return SimulatedWorker(
            self.ledger.geometry,
            limits.decode_tile,
            None,
            limits.speculation.max_drafts if limits.speculation else 0,
            limits.host_block_tokens,
        )

    def borrowed_pages(self):
        """(group, the lender's reqId, start) for each page that a slot holds without mapping it."""
        return [
            (group, lender.req_id, page.start)
            for slot in self.ledger.slots
            for group, pages in enumerate(slot.pages)
            for page in pages
            if (lender := self.ledger.table.lender(slot, page))
        ]

    def unfinished(self):
        return [*self.scheduler.running, *self.scheduler.waiting]

    def drain(self, shrink):
        progress, stuck = None, 0
        while self.unfinished():
            self.turn(shrink)
            before, progress = progress, sum(len(request.tokens) for request in self.requests)
            stuck = stuck + 1 if progress == before else 0
            assert stuck < 150, "no request gets any further"

    def turn(self, shrink):
        """Once round the engine's loop. Waiting with nothing in flight ends in a poll."""
        for poll in (False, True):
            while len(self.in_flight) < (1 if poll else 2) and self.send(shrink, poll):
                pass
        self.survivors_are_mapped()
        self.scheduler.record(*self.in_flight.popleft())
        self.the_counts_agree()

    def send(self, shrink, poll):
        with (
            self.headroom,
            mock.patch.multiple(token_budget, **STEP_SIZES),
            mock.patch.multiple(piggyback, **PIGGYBACK_SIZES),
        ):
            scheduled = self.scheduler.schedule(shrink=shrink, force=poll)
        if scheduled:
            limits = self.scheduler.limits
            assert sum(scheduled.step.counts) <= limits.max_num_batched_tokens
            assert len(self.scheduler.running) <= limits.max_num_seqs
            labels = {request.req_id: (request.params.cache_salt, self.resets) for request in scheduled.requests}
            self.worker.lent = set(self.borrowed_pages())
            self.mapped_before[scheduled.plan.step] = {at: dict(pages) for at, pages in self.worker.pages.items()}
            self.in_flight.append((scheduled, self.worker.run(scheduled.step, labels)))
            assert all(start in self.worker.pages[group, lender] for group, lender, start in self.worker.lent)
        return scheduled


class RecyclingEngine(Engine):
    """A pooling model's ledger. Its requests generate too, which gives them more ways to meet in a step."""

    @staticmethod
    def open_ledger(geometry, ceiling, **options):
        pool_tokens = ceiling // geometry.token_bytes
        geometry = replace(geometry, specs=(replace(geometry.specs[-1], window=None),), interleaved=True).aligned()
        options |= {"deferred_reclamation": True}
        ledger = recycling.RecyclingLedger(geometry, geometry.bytes_for(pool_tokens), **options)
        ledger.min_prefix_tokens = 2
        return ledger

    def new_worker(self):
        worker = super().new_worker()
        worker.recycles = True
        return worker


@pytest.fixture(autouse=True)
def _policies_for_short_prompts():
    with mock.patch.multiple(snapshots, **SNAPSHOT_SIZES), mock.patch.multiple(recycling, **RECYCLING_SIZES):
        yield


TestEngine = Engine.TestCase
TestEngine.settings = settings(max_examples=max(settings().max_examples, 250))
TestRecyclingEngine = RecyclingEngine.TestCase
TestRecyclingEngine.settings = settings(max_examples=max(settings().max_examples, 100))
