"""Chooses each step's tokens. It knows no prefill or decode phase, only tokens computed and tokens wanted."""

import time
from collections import Counter
from dataclasses import dataclass
from itertools import islice

from vattn.kvmem.geometry import SPARED_TOKENS, round_up
from vattn.kvmem.ledger import Ledger
from vattn.kvmem.plan import Plan
from vattn.protos.worker_pb2 import Step, StepResult
from vattn.runtime.cache.host_blocks import HostBlocks
from vattn.runtime.cache.slots import Match, Slots
from vattn.runtime.errors import RequestFailedError
from vattn.runtime.scheduling.memory_demand import HORIZON, Demand
from vattn.runtime.scheduling.queue import OVERTAKEN, Waiting
from vattn.runtime.scheduling.request import Request
from vattn.runtime.scheduling.stats import Stats
from vattn.runtime.scheduling.token_budget import step_size
from vattn.workers.execution.offload import BLOCK_TOKENS
from vattn.workers.spec.wire import NOT_FINITE, write_plan

HEADROOM = 32  # tokens that each running request must have room to grow by, or no other is admitted
SAVED_TOKENS = 1024  # can go to host memory in the time of even the shortest step


@dataclass(frozen=True)
class Limits:
    max_num_seqs: int
    max_num_batched_tokens: int
    vocab_size: int
    decode_tile: int = 1
    host_blocks: int = 0
    block_tokens: int = BLOCK_TOKENS


@dataclass(frozen=True)
class Scheduled:
    step: Step
    plan: Plan
    requests: list[Request]  # in the step's order; by the time that it ends, their reqIds may be others'

    def counts_for(self, request: Request) -> bool:
        return not request.finish_reason and self.plan.step >= request.first_step


class Scheduler:
    def __init__(self, ledger: Ledger, limits: Limits, prefix_caching: bool = True) -> None:
        self.limits, self._prefix_caching = limits, prefix_caching
        self.waiting = Waiting()
        self.running: dict[Request, None] = {}  # oldest first
        self.stats = Stats()
        self.start_over(ledger)

    def start_over(self, ledger: Ledger) -> None:
        """Go on with workers that have computed nothing. Requests keep their tokens and their order."""
        while self.running:
            self.waiting.put_first(self.running.popitem()[0])
        for request in self.waiting:
            request.req_id, request.computed, request.pending, request.matcher = -1, 0, 0, None
            request.first_step = 0
        self.alone: Request | None = None  # no other is admitted
        self.ledger, limits, stats, geometry = ledger, self.limits, self.stats, ledger.geometry
        host = HostBlocks(limits.host_blocks, limits.block_tokens) if limits.host_blocks else None
        self.slots = Slots(ledger, self._prefix_caching, host)
        stats.token_bytes, stats.reserved_bytes = geometry.token_bytes, geometry.reserved_bytes
        stats.ceiling_bytes, stats.pool_bytes = ledger.grant.ceiling, 0
        self._demand = Demand(ledger, self.running, self.waiting, limits.max_num_seqs, limits.max_num_batched_tokens)
        self._seats = min(limits.max_num_seqs, geometry.slots - 1)  # requests that may run at once
        self._sliding = any(geometry.windows)
        self._horizon_bytes = geometry.bytes_for(HORIZON)
        self._open_step()
        self._measure(computes=False)

    def isolate(self, request: Request | None) -> None:
        """Put what runs back in the queue, and admit only `request`; or, with None, any again."""
        while self.running:
            self._requeue_newest()
        self.alone = request
        if request:
            self.waiting.put_first(request)

    def add(self, *requests: Request) -> None:
        """The requests of one call."""
        self.waiting.add([request for request in requests if not request.finish_reason])
        for request in requests:
            if request.finish_reason:  # aborted before it came, perhaps when no one was listening yet
                request.notify()

    def finish(self, request: Request, reason: str) -> None:
        """A step in flight may still compute for it; that result is dropped."""
        if request.finish_reason:
            return
        self.waiting.discard(request)
        if request in self.running:
            self._release(request)
        self.stats.finished[reason] += 1
        self.stats.request_time.observe(time.monotonic() - request.arrival_time)
        self.stats.request_prompt_tokens.observe(request.prompt_length)
        self.stats.request_generation_tokens.observe(len(request.tokens) - request.prompt_length)
        request.matcher, request.finish_reason = None, reason
        request.notify()

    def schedule(self, *, shed: bool = False, force: bool = False) -> Scheduled | None:
        """The next step, or None if it would change nothing. `shed` gives idle pages back to the device."""
        seats = self._seats - len(self.running)
        # The step's most tokens, and those still free.
        self._size = self._budget = step_size(self.running, self.waiting, seats, self.limits.max_num_batched_tokens)
        if self._continue_running():
            self._admit_waiting()
        ledger, step, counts = self.ledger, self._step, self._counts
        asked = ledger.grant.asked
        if self.limits.host_blocks:
            self._offload(shed)
        plan = self._demand.commit(shed and not step.saves, force)
        self._open_step()
        self._measure(bool(counts))
        if not (counts or step.released or step.saves or plan.now or plan.ahead or plan.pool_bytes != asked or force):
            return None
        step.req_ids.extend([request.req_id for request in counts])
        step.counts.extend(counts.values())
        write_plan(plan, step.memory)
        if (groups := self.slots.groups.changed()) is not None:
            step.shared_prefixes.SetInParent()
            for length, req_ids in groups:
                step.shared_prefixes.groups.add(length=length, req_ids=req_ids)
        return Scheduled(step, plan, list(counts))

    def record(self, scheduled: Scheduled, result: StepResult) -> None:
        stats, now = self.stats, time.monotonic()
        self.ledger.confirm(scheduled.plan, result.pool_bytes)
        stats.pool_bytes = result.pool_bytes
        if scheduled.requests and result.stalled_seconds:
            stats.stalled_steps += 1
            stats.stalled_seconds += result.stalled_seconds
        for logprobs in result.logprobs:
            if scheduled.counts_for(scheduled.requests[logprobs.index]):
                scheduled.requests[logprobs.index].add_logprobs(logprobs)
        earlier, step = [], scheduled.plan.step
        for request, token in zip(scheduled.requests, result.token_ids[:], strict=True):
            if token < 0 or request.finish_reason or step < request.first_step:
                if token == NOT_FINITE and scheduled.counts_for(request):
                    self._not_finite(request)
                continue
            if len(request.tokens) == request.prompt_length:
                stats.time_to_first_token.observe(now - request.arrival_time)
            else:
                earlier.append(request.last_token_time)
            stats.generation_tokens += 1
            request.tokens.append(token)
            request.pending -= 1
            request.last_token_time = now
            if token in request.stop_ids:
                self.finish(request, "stop")
            elif len(request.tokens) == request.max_length:
                self.finish(request, "length")
            elif request.streaming:
                request.notify()
        for then, times in Counter(earlier).items():
            stats.time_between_tokens.observe(now - then, times)

    def _not_finite(self, request: Request) -> None:
        """The cause may lie in a cache that it shared, so it is computed once more, sharing nothing."""
        if request.private:
            request.fault = RequestFailedError(
                "The model's logits for this request are not finite (NaN or infinity). See --dtype."
            )
            return self.finish(request, "error")
        self.slots.reset()  # a NaN also spoils the tokens before it in its step, which others may have branched from
        if request in self.running:
            self._release(request)
        request.start_privately(self.ledger.table.plan.step)
        self.waiting.put_first(request)

    def _open_step(self) -> None:
        self._step = Step()
        self._counts: dict[Request, int] = {}
        self._long: Request | None = None  # whose prompt goes on after this step

    def _continue_running(self) -> bool:
        """Schedule the running requests, oldest first. False if one of them lacked memory."""
        ledger, fed = self.ledger, True
        for nth, request in enumerate(list(self.running), 1):
            if request.req_id < 0 or not self._budget:
                break
            if request.computed >= request.max_length - 1:  # its last token is on its way
                continue
            known = len(request.tokens) + request.pending
            count = known - request.computed
            if count > 1:
                count = self._share(request, len(self.running) - nth)
            tokens = self._read(request.computed + count, count)
            if self._sliding:  # not in the step that admits it, which may copy into the pages that would go
                ledger.slide(request.req_id, request.computed - SPARED_TOKENS)
            while not ledger.grow(request.req_id, tokens, known):
                fed = False
                if ledger.growing or self._preempt_newest() is request:
                    self._demand.growth += ledger.geometry.peak_bytes(known - request.computed + ledger.geometry.tile)
                    break
            else:
                self._run(request, count, known)
        return fed

    def _share(self, request: Request, behind: int) -> int:
        """Of a prompt that has begun. It leaves a token to each request behind it, and up to half to short prompts."""
        budget = max(self._budget - behind, 1)
        if request.unread <= budget:
            return request.unread
        self._long, spared = request, 0
        seats = 0 if self.alone else self._seats - len(self.running)
        for other in self.waiting.passing(request, OVERTAKEN):
            if seats and spared + other.unread <= budget // 2:
                spared, seats = spared + other.unread, seats - 1
        return budget - spared

    def _admit_waiting(self) -> None:
        ledger, geometry, passed = self.ledger, self.ledger.geometry, 0
        while self._budget and len(self.running) < self._seats:
            queue = self.waiting.passing(self._long, OVERTAKEN) if self._long else self.waiting
            request = next(islice(queue, passed, OVERTAKEN), None)
            if request is None or request.pending:  # a preempted request's last token is yet to come
                return
            if self.alone and request is not self.alone:
                return
            if self._long and request.unread > self._budget:
                passed += 1
                continue
            match = self.slots.match(request, self._counts)
            if match.better_soon:
                passed += 1
                continue
            # All of the prompt must fit, or the work on its first chunks would be thrown away.
            size = geometry.peak_bytes(round_up(len(request.tokens), geometry.tile))
            size += len(self.running) * HEADROOM * geometry.token_bytes
            if match.source is not None:
                size -= ledger.shareable_bytes(match.source, match.tokens)
            if size > ledger.room:
                self._demand.growth += size if ledger.grant.refused else 0
                return
            # A branch needs its source's page beside its own, which the tightest pool may not have room for.
            if not (
                self._admit(request, match) or (not (self.running or ledger.growing) and self._admit(request, Match()))
            ):
                return

    def _admit(self, request: Request, match: Match) -> bool:
        known = len(request.tokens)
        count = min(known - match.computed, self._budget)
        if not self.slots.take(request, match, self._read(match.computed + count, count), known, self._step):
            return False
        self.waiting.discard(request)
        self.running[request] = None
        request.describe(self._step.admitted.add(), self.limits.vocab_size)
        if request.cached_tokens is None:
            request.cached_tokens = match.computed
            self.stats.prompt_tokens += request.prompt_length
            self.stats.cached_tokens += match.computed
            self.stats.queue_time.observe(time.monotonic() - request.arrival_time)
        self._run(request, count, known)
        return True

    def _run(self, request: Request, count: int, known: int) -> None:
        """Put `count` tokens in the step, and tell the ledger what the request will want after them."""
        self._counts[request] = count
        self._budget -= count
        request.computed = computed = request.computed + count
        ledger = self.ledger
        if computed < known:
            budget, count = self.limits.max_num_batched_tokens, min(known - computed, self._size)
            ledger.prefetch(request.req_id, self._read(computed + count, count), known)
            soon = min(known - computed, HORIZON * budget)
            self._demand.growth += ledger.geometry.bytes_for(soon + ledger.geometry.tile)
            return
        request.pending += 1
        if request.grammar:
            self._step.masked.append(len(self._counts) - 1)
        if ledger.slots[request.req_id].capacity < computed + HORIZON and computed < request.max_length - 1:
            ledger.prefetch(request.req_id, self._read(computed + 1, 1))
            self._demand.growth += self._horizon_bytes

    def _read(self, length: int, count: int) -> int:
        """How many tokens attention may read, when it computes the last `count` of `length`."""
        tile = self.limits.decode_tile if count == 1 else self.ledger.geometry.tile
        return -(-length // tile) * tile

    def _preempt_newest(self) -> Request:
        self.stats.preemptions += 1
        return self._requeue_newest()

    def _requeue_newest(self) -> Request:
        """Its tokens stand, and so does its cache until the memory is needed."""
        request = next(reversed(self.running))
        self._release(request)
        self.waiting.put_first(request)
        return request

    def _release(self, request: Request) -> None:
        del self.running[request]
        self._step.released.append(request.req_id)
        self.slots.release(request)

    def _offload(self, shed: bool) -> None:
        """Save cached tokens before they are evicted, at a pace that the step's own work hides."""
        pace = SAVED_TOKENS + 2 * (sum(self._counts.values()) or self.limits.max_num_batched_tokens)
        self.slots.save(self._step, self._demand.evicted_soon(shed), OVERTAKEN, pace)

    def _measure(self, computes: bool) -> None:
        stats, table = self.stats, self.ledger.table
        unused = sum([table.slots[request.req_id].capacity - request.computed for request in self.running])
        stats.running, stats.waiting = len(self.running), len(self.waiting)
        stats.mapped_bytes, stats.running_bytes = table.mapped_bytes, table.taken_bytes
        stats.live_bytes = table.taken_bytes - unused * stats.token_bytes
        stats.peak_mapped_bytes = max(stats.peak_mapped_bytes, table.mapped_bytes)
        stats.peak_running_bytes = max(stats.peak_running_bytes, table.taken_bytes)
        if computes:
            stats.steps += 1
            stats.unused_share_total += 1 - stats.live_bytes / stats.running_bytes
