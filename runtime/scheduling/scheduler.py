"""Chooses the tokens of each step, and records its result.

As in vLLM's v1 scheduler there is no prefill or decode phase. A request has tokens that are yet to be computed, and a
step gives it some of its token budget. Running requests are served first, and waiting ones are admitted with the rest.
"""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, takewhile

from vattn.kvmem.geometry import MAX_DISCARDED_TOKENS, round_up
from vattn.kvmem.ledger import Ledger
from vattn.kvmem.plan import Plan
from vattn.protos.worker_pb2 import Step, StepResult
from vattn.runtime.cache.host_states import host_memory
from vattn.runtime.cache.slots import PrefixMatch, Slots
from vattn.runtime.errors import RequestFailedError
from vattn.runtime.scheduling.adapters import ResidentAdapters
from vattn.runtime.scheduling.catch_up import CatchUps
from vattn.runtime.scheduling.draft_policy import DraftPolicy
from vattn.runtime.scheduling.fairness import HEADROOM_TOKENS, Fairness
from vattn.runtime.scheduling.images import chunk_outside_images
from vattn.runtime.scheduling.memory_demand import LOOKAHEAD_STEPS, MemoryDemand
from vattn.runtime.scheduling.piggyback import piggyback_budget
from vattn.runtime.scheduling.queue import MAX_CANDIDATES, WaitingQueue
from vattn.runtime.scheduling.request import Request
from vattn.runtime.scheduling.stats import Stats
from vattn.runtime.scheduling.step_timer import StepTimer
from vattn.runtime.scheduling.token_budget import token_budget
from vattn.workers.spec.plan_messages import write_plan
from vattn.workers.spec.speculation.config import Speculation
from vattn.workers.spec.worker_config import HOST_BLOCK_TOKENS

MIN_OFFLOADED_TOKENS = 1024  # this many can be saved to host memory in the time of even the shortest step


@dataclass(frozen=True)
class SchedulerLimits:
    max_num_seqs: int
    max_num_batched_tokens: int
    vocab_size: int
    decode_tile: int = 1  # decode attention may read up to the next multiple of this many tokens
    host_blocks: int = 0
    host_block_tokens: int = HOST_BLOCK_TOKENS
    speculation: Speculation | None = None
    chunked_prefill: bool = True  # An encoder needs all of a prompt in one step.
    stages: int = 1  # of the pipeline
    piggyback_steps: int = 0  # the most steps in which a streamed prompt is slowed; 0 for no piggybacking
    stream_step_seconds: float = 0  # how long a step may take while a stream waits for it; 0 for no limit


@dataclass(frozen=True)
class ScheduledStep:
    """A step in flight. Its result is matched to requests, since by then their reqIds may belong to others."""

    step: Step
    plan: Plan
    requests: list[Request]  # in the step's order
    max_new_tokens: list[int]  # the most that each may get; 0 for a chunk that does not end its prompt
    scheduled_at: float  # by time.monotonic

    def is_valid_for(self, request: Request) -> bool:
        return not request.finish_reason and self.plan.step >= request.first_valid_step


class Scheduler:
    poll_seconds: float | None = None  # if set, how often it needs a step's result even with nothing to compute
    _promised_bytes = 0  # memory that running requests are about to fill, and that admissions must leave free

    def __init__(
        self, ledger: Ledger, limits: SchedulerLimits, prefix_caching: bool = True, by_max_tokens: bool = True
    ) -> None:
        self.limits, self._prefix_caching = limits, prefix_caching
        self.waiting = WaitingQueue(by_max_tokens, prefix_caching)
        self.running: dict[Request, None] = {}  # by priority, and then oldest first
        self.stats = Stats()
        # In a pipeline, the time between two results is not that of a step.
        is_timed = limits.stream_step_seconds and limits.stages == 1
        self._step_timer = StepTimer(limits.stream_step_seconds) if is_timed else None
        # A request's draft tokens: the most in any step, and in the coming one.
        self._max_drafts = self._num_drafts = 0
        self._draft_policy = None
        if speculation := limits.speculation:
            self._max_drafts = speculation.max_drafts
            self._draft_policy = DraftPolicy(speculation.max_drafts, speculation.adaptive, self.stats)
        self.start_over(ledger)

    def start_over(self, ledger: Ledger) -> None:
        """Go on with new workers, which have computed nothing. Requests keep their tokens and their order."""
        while self.running:
            self.waiting.put_first(self.running.popitem()[0])
        for request in self.waiting:
            request.req_id, request.num_computed_tokens = -1, 0
            request.drop_steps_before(0)
        self._fairness = Fairness(ledger, self.running)
        self.isolated: Request | None = None  # while it is set, no other request is admitted
        self.ledger, limits, stats, geometry = ledger, self.limits, self.stats, ledger.geometry
        host = host_memory(geometry, limits.host_blocks, limits.host_block_tokens)
        reads_next_token = bool(limits.speculation and limits.speculation.reads_next_token)
        self.slots = Slots(ledger, self._prefix_caching, host, reads_next_token)
        self._catch_ups = None
        if (speculation := limits.speculation) and speculation.catches_up and speculation.model:
            budget = limits.max_num_batched_tokens
            self._catch_ups = CatchUps(ledger, self.slots.draft_model_tokens, speculation.model, budget)
        self._adapters = ResidentAdapters(ledger)
        stats.state_bytes = geometry.state_bytes
        stats.token_bytes, stats.reserved_bytes = geometry.token_bytes, geometry.reserved_bytes
        stats.ceiling_bytes, stats.pool_bytes = ledger.grant.ceiling, 0
        self._demand = MemoryDemand(
            ledger, self.running, self.waiting, limits.max_num_seqs, limits.max_num_batched_tokens, limits.stages
        )
        self._max_running = min(limits.max_num_seqs, geometry.slots - 1)
        self._has_windows = any(group.window for group in geometry.groups)
        self._decode_growth = geometry.growth_bytes(LOOKAHEAD_STEPS * (1 + self._max_drafts))
        self._open_step()
        self._update_gauges(computes=False)

    def isolate(self, request: Request | None) -> None:
        """Put the running requests back in the queue, and admit only `request`. With None, admit any again."""
        while self.running:
            self._requeue(next(reversed(self.running)))
        self.isolated = request
        if request:
            self.waiting.put_first(request)

    def add(self, *requests: Request) -> None:
        """Queue the requests of one call."""
        self.waiting.add([request for request in requests if not request.finish_reason])
        for request in requests:
            if request.finish_reason:  # it was aborted before it arrived, perhaps when no one was listening yet
                request.notify()

    def finish(self, request: Request, reason: str) -> None:
        """End a request. A step in flight may still compute for it, and that result is dropped."""
        if request.finish_reason:
            return
        self.waiting.discard(request)
        if request in self.running:
            self._release(request)
        request.count_as_finished(self.stats, reason)
        request.images, request.adapter, request.finish_reason = (), None, reason
        request.notify()

    def schedule(self, *, shrink: bool = False, force: bool = False) -> ScheduledStep | None:
        """The next step, or None if it would change nothing. With `shrink`, idle pages go back to the device."""
        max_budget = self.limits.max_num_batched_tokens
        self._preempt_for_waiting(max_budget)
        self._fairness.start_round()
        if self._draft_policy:
            self._num_drafts = self._choose_drafts(self._draft_policy)
        self._budget = self._budget_left = self._choose_budget(max_budget)
        if self._schedule_running():
            self._admit_waiting()
        self._schedule_transfers()
        step, requests, counts, max_new_tokens = self._step, self._requests, self._counts, self._max_new_tokens
        asked = self.ledger.grant.requested_bytes
        while shrink and not self.waiting and self._adapters.evict_one():
            pass
        if self.limits.host_blocks:
            self._offload(shrink)
        plan = self._demand.commit(shrink and not step.saves, force)
        self._open_step()
        self._update_gauges(bool(counts))
        has_work = counts or step.released or step.admitted or step.saves or step.HasField("kv_transfers")
        if not (has_work or plan.now or plan.ahead or plan.pool_bytes != asked or force):
            return None
        if counts:
            self.stats.step_tokens.observe(sum(counts.values()))
        step.req_ids.extend(list(counts))
        step.counts.extend(list(counts.values()))
        if self._draft_policy:
            self._draft_policy.describe(step, requests, max_new_tokens)
        if self._catch_ups:
            self._catch_ups.close_step(step, requests)
        write_plan(plan, step.memory)
        if (groups := self.slots.shared_prefixes.groups_if_changed()) is not None:
            step.shared_prefixes.SetInParent()
            for length, req_ids in groups:
                step.shared_prefixes.groups.add(length=length, req_ids=req_ids)
        return ScheduledStep(step, plan, requests, max_new_tokens, time.monotonic())

    def record(self, scheduled: ScheduledStep, result: StepResult) -> None:
        """Commit the tokens of the oldest step in flight."""
        stats, now, requests = self.stats, time.monotonic(), scheduled.requests
        self.ledger.confirm(scheduled.plan, result.pool_bytes)
        stats.pool_bytes = result.pool_bytes
        if self._step_timer:
            self._step_timer.record(sum(scheduled.step.counts), scheduled.scheduled_at, now)
        if requests and result.stalled_seconds:
            stats.stalled_steps += 1
            stats.stalled_seconds += result.stalled_seconds
        if self._draft_policy:
            self._draft_policy.record(scheduled.step, result, [scheduled.is_valid_for(each) for each in requests])
        for index in result.not_finite:
            if scheduled.is_valid_for(requests[index]):
                self._retry_or_fail(requests[index])
        for logprobs in result.logprobs:
            if scheduled.is_valid_for(requests[logprobs.index]):
                requests[logprobs.index].add_logprobs(logprobs)
        for index, vector in result.pooled.items():
            requests[index].pooled = vector
        previous_times, token_ids, end = [], result.token_ids[:], 0
        for request, count, max_count in zip(requests, result.counts[:], scheduled.max_new_tokens, strict=True):
            end += count
            if not (count and scheduled.is_valid_for(request)):
                continue
            if count < max_count:  # the rejected drafts' K and V lie past the sequence's end, where nothing reads them
                request.scheduled_length -= max_count - count
                request.num_computed_tokens -= max_count - count
                if self._catch_ups:
                    self._catch_ups.reject(request, max_count - count)
            length = len(request.tokens)
            if length == request.prompt_length:
                request.first_token_time = now
                stats.time_to_first_token.observe(now - request.arrival_time)
            else:
                previous_times.append(request.last_token_time)
            request.last_token_time = now
            finish_reason = request.add_tokens(token_ids[end - count : end])
            stats.generation_tokens += len(request.tokens) - length
            if finish_reason:
                self.finish(request, finish_reason)
            elif request.streaming:
                request.notify()
        for previous, times in Counter(previous_times).items():
            stats.time_between_tokens.observe(now - previous, times)

    def _retry_or_fail(self, request: Request) -> None:
        """Its logits were not finite. The cause may lie in a cache that it shared, so it gets one try without any."""
        if request.private:
            request.request_error = RequestFailedError(
                "The model's logits for this request are not finite (NaN or infinity). See --dtype."
            )
            return self.finish(request, "error")
        self.slots.reset()  # a NaN also spoils the tokens before it in its step, which others may have branched from
        if request in self.running:
            self._release(request)
        request.stop_sharing_cache()
        request.drop_steps_before(self.ledger.table.plan.step)
        self.waiting.put_first(request)

    @property
    def _free_sequences(self) -> int:
        return self._max_running - len(self.running)

    @property
    def _held_back_bytes(self) -> int:
        """The memory that admissions must leave to the running requests."""
        return len(self.running) * HEADROOM_TOKENS * self.ledger.geometry.token_bytes + self._promised_bytes

    @property
    def _requests_per_step(self) -> int:
        return -(-len(self.running) // self.limits.stages)

    def _open_step(self) -> None:
        self._step = Step()
        self._requests: list[Request] = []
        self._counts: dict[int, int] = {}  # by reqId, in the same order
        self._max_new_tokens: list[int] = []
        self._long_prompt: Request | None = None  # a running request whose prefill goes on after this step

    def _choose_budget(self, max_budget: int) -> int:
        timed_limit = self._step_timer.max_tokens if self._step_timer else None
        budget = token_budget(
            self.running, self.waiting, self._free_sequences, max_budget, self._num_drafts, timed_limit
        )
        if max_steps := self.limits.piggyback_steps:
            return piggyback_budget(self._running_for_step(), self._startable(), max_steps, budget)
        return budget

    def _startable(self) -> Iterator[tuple[Request, int]]:
        """The waiting requests before the first that lacks a sequence or memory, each with its uncached tokens."""
        if not self.waiting:
            return
        unmapped_tokens = sum([request.num_uncomputed_tokens for request in self.running])
        size = unmapped_tokens * self.ledger.geometry.token_bytes + self._held_back_bytes
        for request in islice(self.waiting.candidates(), self._free_sequences):
            match = self.slots.match(request, {})
            if (size := size + self._bytes_to_admit(request, match)) > self.ledger.available_bytes:
                return
            yield request, request.committed_length - match.num_cached_tokens

    def _bytes_to_admit(self, request: Request, match: PrefixMatch) -> int:
        """All of the prompt must fit, or the work on its first chunks would be thrown away."""
        geometry = self.ledger.geometry
        size = geometry.peak_bytes(round_up(request.committed_length, geometry.tile))
        if match.source is not None:
            size -= self.ledger.shareable_bytes(match.source, match.tokens)
        return size + round_up(self._adapters.bytes_to_load(request.adapter), geometry.page_bytes)

    def _choose_drafts(self, policy: DraftPolicy) -> int:
        return policy.choose(len(self.running))

    def _running_for_step(self) -> list[Request]:
        """The running requests that may take part in the coming step, in order."""
        return list(self.running)

    def _schedule_running(self) -> bool:
        """Schedule the running requests in order, and preempt the last ones. False if one of them lacked memory."""
        ledger, snapshots, had_memory = self.ledger, self.slots.snapshots, True
        for nth, request in enumerate(self._running_for_step(), 1):
            if request.req_id < 0 or not self._budget_left:  # it was just preempted, and so were all after it
                break
            length, computed = request.scheduled_length, request.num_computed_tokens
            if length == request.max_length:  # its last token may be in flight
                continue
            if snapshots and not snapshots.take_due(request.req_id, request.num_valid_tokens):
                had_memory = False
                continue
            count, drafts = length - computed, 0
            if count > 1:
                count = self._up_to_snapshot(request, self._chunk_size(request, len(self.running) - nth))
                if not (count := chunk_outside_images(request.images, computed, count, self._budget_left)):
                    continue
            elif self._num_drafts and request.takes_drafts:
                spare_budget = max(self._budget_left - 1 - (len(self.running) - nth), 0)
                drafts = min(self._num_drafts, request.max_tokens_left - 1, spare_budget)
            if self._has_windows:  # not at admission: that step may copy a prefix into the pages that this unmaps
                ledger.slide(request.req_id, request.num_valid_tokens - MAX_DISCARDED_TOKENS)
            tokens = self._tokens_to_map(computed + count + drafts, count)
            while not ledger.grow(request.req_id, tokens, length):
                if not ledger.must_wait and self._adapters.evict_one():
                    continue
                had_memory = False
                if ledger.must_wait or self._preempt(next(reversed(self.running))) is request:
                    self._demand.growth += ledger.geometry.peak_bytes(length + drafts - computed + ledger.geometry.tile)
                    break
            else:
                self._add_to_step(request, count, drafts)
        return had_memory

    def _chunk_size(self, request: Request, requests_behind: int) -> int:
        """The next chunk of a running prefill.

        It leaves one token to each running request behind it, and up to half of the rest to short waiting prompts.
        """
        budget = max(self._budget_left - requests_behind, 1)
        if request.num_uncomputed_tokens <= budget:
            return request.num_uncomputed_tokens
        self._long_prompt, reserved = request, 0
        free_sequences = 0 if self.isolated else self._free_sequences
        for other in self.waiting.candidates(overtaking=request):
            if free_sequences and reserved + other.num_uncomputed_tokens <= budget // 2:
                reserved, free_sequences = reserved + other.num_uncomputed_tokens, free_sequences - 1
        return budget - reserved

    def _up_to_snapshot(self, request: Request, count: int) -> int:
        snapshots, start = self.slots.snapshots, request.num_computed_tokens
        return snapshots.chunk_end(request.req_id, start, start + count) - start if snapshots else count

    def _preempt_for_waiting(self, max_budget: int) -> None:
        """Make room for waiting requests whose calls are smaller, or more urgent, than a running one."""
        if self.isolated or not self.waiting:
            return
        plan: list[tuple[Request, list[Request]]] = []
        tokens = 0
        for request, victims in self._fairness.preemptions(self.waiting.candidates(), self._free_sequences):
            # Only a request that can start in this step may preempt. Beside a prefill, that takes a short prompt.
            is_short = 2 * (tokens + request.committed_length) <= max_budget
            if is_short or not (plan or any(each.is_prefilling for each in self.running)):
                plan.append((request, victims))
                tokens += request.committed_length
        for request, victims in reversed(plan):
            self.waiting.put_first(request)
            for victim in victims:
                self._preempt(victim)
                self.waiting.put_in_turn(
                    victim
                )  # first in the queue, it would take the next sequence and lose it again

    def _admit_waiting(self) -> None:
        skipped: set[Request] = set()
        while self._budget_left and self._free_sequences and self._admit_next(skipped):
            pass

    def _admit_next(self, skipped: set[Request]) -> bool:
        """Admit the first candidate that can start in this step. Those that cannot are added to `skipped`."""
        ledger, fairness = self.ledger, self._fairness
        for request in [self.isolated] if self.isolated else self.waiting.candidates(self._long_prompt):
            if request in skipped or request.req_id >= 0 or request.finish_reason:
                continue
            skipped.add(request)
            must_fit = self._long_prompt or not self.limits.chunked_prefill
            if must_fit and request.num_uncomputed_tokens > self._budget_left:
                continue
            if not fairness.may_start(request):
                continue
            if request.has_tokens_in_flight:  # it was just preempted, and keeps its place until they arrive
                fairness.block(request)
                continue
            match = self.slots.match(request, self._counts)
            if match.wait_for_longer_prefix:
                continue
            size = self._bytes_to_admit(request, match) + self._held_back_bytes
            while size > ledger.available_bytes and self._adapters.evict_one(but=request.adapter):
                pass
            if size > ledger.available_bytes:
                fairness.block(request, size - ledger.available_bytes)
                if fairness.blocked is not request:  # not even a request that may overtake it fits
                    return False
                self._demand.growth += size if ledger.grant.refused else 0
                continue
            if self._adapters.bytes_to_load(request.adapter):
                # Nothing overtakes it, or requests with other adapters could keep every slot for ever. The load may
                # evict its prefix, so it is matched again.
                skipped.remove(request)
                return bool(request.adapter and self._adapters.load(request.adapter, self._step))
            if self._admit(request, match):
                return True
            # A branch needs its source's last page beside its own copy, which the smallest pool has no room for.
            return not (self.running or ledger.must_wait) and self._admit(request, PrefixMatch())
        return False

    def _admit(self, request: Request, match: PrefixMatch) -> bool:
        length, cached = request.committed_length, match.num_cached_tokens
        count = min(length - cached, self._budget_left)
        if not (count := chunk_outside_images(request.images, cached, count, self._budget_left)):
            return False
        if not self.slots.take(request, match, self._tokens_to_map(cached + count, count), length, self._step):
            return False
        self.waiting.admit(request)
        if self.slots.snapshots:
            self.slots.plan_snapshots(request, match, following=next(self.waiting.candidates(), None))
        self._add_to_running(request)
        request.write_admission(admission := self._step.admitted.add(), self.limits.vocab_size)
        if request.adapter:
            admission.adapter_slot = self._adapters.use(request.adapter)
        if request.cached_tokens is None:
            request.cached_tokens, request.admission_time = cached, time.monotonic()
            self.stats.prompt_tokens += request.prompt_length
            self.stats.cached_tokens += cached
            self.stats.queue_time.observe(request.admission_time - request.arrival_time)
        self._add_to_step(request, self._up_to_snapshot(request, count))
        return True

    def _schedule_transfers(self) -> None:
        """For a subclass to move caches between engines, once the step's tokens are chosen."""

    def _add_to_running(self, request: Request) -> None:
        less_urgent = list(takewhile(lambda each: each.group.priority > request.group.priority, reversed(self.running)))
        for each in request, *reversed(less_urgent):
            self.running.pop(each, None)
            self.running[each] = None
        self._fairness.admitted(request)

    def _add_to_step(self, request: Request, count: int, drafts: int = 0) -> None:
        """Schedule `count` of the request's tokens, and have pages mapped in the background for its next step."""
        ledger, req_id, length = self.ledger, request.req_id, request.scheduled_length
        samples = request.num_computed_tokens + count == length
        if catch_ups := self._catch_ups:
            if drafts and not catch_ups.reach(request, length - 1, length - 1, self._step):
                drafts = 0
            elif count > 1:
                self._follow_prompt(request, count)
        request.num_computed_tokens = computed = request.num_computed_tokens + count + drafts
        self._requests.append(request)
        self._counts[req_id] = count + drafts
        self._max_new_tokens.append(1 + drafts if samples else 0)
        self._budget_left -= count + drafts
        if not samples:
            next_count = min(length - computed, self._budget)
            ledger.prefetch(req_id, self._tokens_to_map(computed + next_count, next_count), length)
            soon = min(length - computed, self._demand.lookahead_tokens)
            self._demand.growth += ledger.geometry.bytes_for(soon + ledger.geometry.tile)  # its state is for a snapshot
            return
        request.scheduled_length += 1 + drafts
        if request.grammar or request.token_filter:
            self._step.masked.append(len(self._requests) - 1)
        step_tokens = 1 + self._max_drafts
        if ledger.slots[req_id].capacity < computed + LOOKAHEAD_STEPS * step_tokens and request.max_tokens_left:
            ledger.prefetch(req_id, self._tokens_to_map(computed + step_tokens, 1))
            self._demand.growth += self._decode_growth

    def _follow_prompt(self, request: Request, count: int) -> None:
        """While drafts are wanted, a draft model computes what it lacks of a request, and its next `count` tokens."""
        if self._catch_ups and self._draft_policy and self._draft_policy.best(self._requests_per_step):
            self._catch_ups.follow_prompt(request, count, self._step)

    def _tokens_to_map(self, length: int, count: int) -> int:
        """How far attention may read in a slot of `length` tokens, of which the step computes `count`, drafts aside."""
        tile = self.limits.decode_tile if count == 1 else self.ledger.geometry.tile
        return -(-length // tile) * tile

    def _preempt(self, request: Request) -> Request:
        self.stats.preemptions += 1
        self._requeue(request)
        return request

    def _requeue(self, request: Request) -> None:
        """It keeps its tokens, and its slot keeps their K and V until that memory is needed."""
        self._release(request, preempted=True)
        self.waiting.put_first(request)

    def _release(self, request: Request, preempted: bool = False) -> None:
        del self.running[request]
        self._fairness.released(request)
        self._step.released.append(request.req_id)
        self.slots.release(request, preempted)
        if request.adapter:
            self._adapters.release(request.adapter)

    def _offload(self, shrink: bool) -> None:
        """Save cached tokens to host memory before they are evicted: as many as can be copied while the step runs."""
        max_tokens = MIN_OFFLOADED_TOKENS + 2 * (sum(self._counts.values()) or self.limits.max_num_batched_tokens)
        self.slots.offload(self._step, self._demand.bytes_evicted_soon(shrink), MAX_CANDIDATES, max_tokens)

    def _update_gauges(self, computes: bool) -> None:
        stats, table = self.stats, self.ledger.table
        unused = sum([table.slots[request.req_id].capacity - request.num_computed_tokens for request in self.running])
        stats.running, stats.waiting, stats.snapshots = len(self.running), len(self.waiting), self.ledger.num_snapshots
        stats.adapters, stats.adapter_bytes = len(self._adapters), self._adapters.memory.mapped_bytes
        stats.mapped_bytes = table.mapped_bytes - stats.adapter_bytes
        stats.running_bytes = table.taken_bytes - stats.adapter_bytes
        stats.live_bytes = stats.running_bytes - unused * stats.token_bytes
        stats.peak_mapped_bytes = max(stats.peak_mapped_bytes, stats.mapped_bytes)
        stats.peak_running_bytes = max(stats.peak_running_bytes, stats.running_bytes)
        if computes:
            stats.steps += 1
            stats.unused_share_total += 1 - stats.live_bytes / stats.running_bytes if stats.running_bytes else 0
