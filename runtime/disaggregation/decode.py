"""The engine that decodes. It receives the cache of a long prompt in place of computing it.

Such a request is admitted as usual, so it starts from its longest cached prefix, and can be preempted or aborted. But
it takes no part in a step: its slot is filled with what the ranks have received. When the transfer ends, well or not,
the request computes whatever it still lacks.
"""

import functools
import logging
import secrets
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from vattn.kvmem.geometry import MAX_DISCARDED_TOKENS, round_up
from vattn.kvmem.ledger import Ledger
from vattn.protos.worker_pb2 import KvTransfers
from vattn.runtime.cache.slots import PrefixMatch
from vattn.runtime.config import EngineConfig
from vattn.runtime.disaggregation.job import CacheLayout, Prefillers, PrefillJob
from vattn.runtime.disaggregation.transfers import Transfer, TransferScheduler
from vattn.runtime.engine.core import Engine
from vattn.runtime.executors.base import Executor
from vattn.runtime.lora.names import adapter_name
from vattn.runtime.scheduling.request import Request
from vattn.runtime.scheduling.scheduler import Scheduler
from vattn.workers.spec.worker_config import KV_STREAM_KEY_BYTES

log = logging.getLogger(__name__)

MAX_STEP_BYTES = 128 << 20  # of K and V that a step copies to a rank's device, since its tokens wait for that


class RemotePrefill(NamedTuple):
    prefillers: Prefillers
    min_tokens: int  # a prompt with fewer uncached tokens is computed here
    timeout: float  # the seconds after which a transfer that makes no progress is given up
    host: str  # the address at which the prefill engines can reach this node


class DecodeScheduler(TransferScheduler):
    role = "decode"

    def __init__(self, *args: Any, num_ranks: int, remote: RemotePrefill, layout: CacheLayout) -> None:
        self._remote, self._layout = remote, layout
        self._jobs: dict[Request, Future[None]] = {}
        self._admitting: Request | None = None  # it is being admitted, and will receive its cache
        self._advanced: set[Request] = set()  # those that have received tokens of which the workers have not been told
        self._fallen_back: weakref.WeakSet[Request] = weakref.WeakSet()
        super().__init__(*args, num_ranks=num_ranks)

    def start_over(self, ledger: Ledger) -> None:
        for request in list(self._transfers):
            self._close(request)
        self._advanced.clear()
        super().start_over(ledger)

    def _running_for_step(self) -> list[Request]:
        running = super()._running_for_step()
        return [each for each in running if each not in self._transfers] if self._transfers else running

    def _admit(self, request: Request, match: PrefixMatch) -> bool:
        start, num_tokens = match.num_cached_tokens, self._tokens_to_receive(request)
        is_long = num_tokens > start and request.prompt_length - start >= self._remote.min_tokens
        self._admitting = request if is_long and self._remote.prefillers.is_available else None
        is_admitted = super()._admit(request, match)
        if is_admitted and self._admitting:
            key, host = secrets.token_bytes(KV_STREAM_KEY_BYTES), self._remote.host
            self._open(request, KvTransfers.Stream(key=key, start=start, num_tokens=num_tokens, driver_host=host))
            self._promised_bytes += self._missing_bytes(request)
            if self.slots.snapshots and self.ledger.table.has_states:
                self.slots.snapshots.skip_to(request.req_id, num_tokens)
        elif is_admitted and is_long:
            self._count_fallback(request)
        self._admitting = None
        return is_admitted

    def _tokens_to_receive(self, request: Request) -> int:
        """It ends where the prompt's snapshot is due, so that a recurrent state arrives as it is at that point."""
        num_tokens = min(request.snapshot_position, request.max_cached_tokens)
        ends_in_image = request.images and request.images[-1].positions[-1] >= num_tokens
        # A request that is private or isolated is under suspicion, and must show what it does on these workers.
        return 0 if ends_in_image or request.private or self.isolated or request in self._fallen_back else num_tokens

    def _add_to_step(self, request: Request, count: int, drafts: int = 0) -> None:
        if request is self._admitting:
            self._follow_prompt(request, 0)  # A draft model's K and V that arrive count only if none before is missing.
            return
        if request in self._advanced:
            self._admit_again(request)
            drafts = 0  # A drafter starts from what the request's last step has left on the device.
        super()._add_to_step(request, count, drafts)

    def _admit_again(self, request: Request) -> None:
        """To the workers, the received tokens are then a hit in the prefix cache."""
        self._advanced.remove(request)
        self._step.released.append(request.req_id)
        request.write_admission(admission := self._step.admitted.add(), self.limits.vocab_size)
        if request.adapter:
            self._adapters.release(request.adapter)
            admission.adapter_slot = self._adapters.use(request.adapter)

    def _schedule_transfers(self) -> None:
        geometry = self.ledger.geometry
        tokens_left = max(MAX_STEP_BYTES // geometry.token_bytes, 1)
        for request, transfer in list(self._transfers.items()):
            if problem := self._problem(transfer):
                self._fall_back(transfer, problem)
            elif request not in self._jobs:
                if len(transfer.addresses) == self._num_ranks:
                    self._jobs[request] = self._remote.prefillers.submit(self._job(transfer))
            # No more than a step could compute, which is what a sliding window's memory was reckoned for.
            elif count := min(transfer.position - transfer.copied, tokens_left, self.limits.max_num_batched_tokens):
                tokens_left -= count
                self._fill_slot(transfer, transfer.copied + count)
        self._promised_bytes = sum(map(self._missing_bytes, self._transfers))
        self._demand.growth += min(self._promised_bytes, geometry.bytes_for(self._demand.lookahead_tokens))

    def _problem(self, transfer: Transfer) -> str:
        """Why the transfer must be given up, if it must."""
        job = self._jobs.get(transfer.request)
        if transfer.position == transfer.end:
            return ""
        if job and job.done() and (error := "It was cancelled." if job.cancelled() else job.exception()):
            return str(error) or type(error).__name__
        if transfer.position == transfer.start and not self._remote.prefillers.is_available:
            return "No prefill replica takes jobs."
        if time.monotonic() - transfer.progress_at > self._remote.timeout:
            return f"Nothing has arrived for {self._remote.timeout:g} s; see kv_transfer_timeout."
        return transfer.error

    def _job(self, transfer: Transfer) -> PrefillJob:
        request = transfer.request
        return PrefillJob(
            tokens=request.tokens[: transfer.num_tokens + 1],
            start=transfer.start,
            key=transfer.key,
            receivers=[address for _, address in sorted(transfer.addresses.items())],
            timeout=self._remote.timeout,
            layout=self._layout,
            priority=request.params.priority,
            cache_salt=request.params.cache_salt,
            adapter_name=adapter_name(request.params),
            adapter_digest=request.adapter.digest if request.adapter else b"",
            images=request.images,
            prompt_key=request.prompt_key,
        )

    def _fill_slot(self, transfer: Transfer, end: int) -> None:
        """Like a chunk of a prefill, but for the positions up to `end` that have been received."""
        request, ledger, snapshots = transfer.request, self.ledger, self.slots.snapshots
        if snapshots and not snapshots.take_due(request.req_id, request.num_valid_tokens):
            return
        if self._has_windows:
            ledger.slide(request.req_id, transfer.copied - MAX_DISCARDED_TOKENS)
        if not ledger.grow(request.req_id, min(end, transfer.num_tokens), request.scheduled_length):
            if not ledger.must_wait:  # As a request that computes, it may preempt others.
                self._fall_back(transfer, "The cache is full.")
            return
        self._copy(transfer, end)
        if end == transfer.end or not ledger.table.has_states:  # K and V are of no use without the state at their end.
            draft_model_tokens, received = self.slots.draft_model_tokens, min(end, transfer.num_tokens)
            if draft_model_tokens[request.req_id] == request.num_computed_tokens:
                draft_model_tokens[request.req_id] = received  # A prefill engine always runs its draft model.
            request.num_computed_tokens = received
            self._advanced.add(request)
        if end == transfer.end:
            del self._jobs[request]  # It is not cancelled, so that it ends as a request that has succeeded.
            self._complete(transfer)

    def _fall_back(self, transfer: Transfer, problem: str) -> None:
        log.warning("A prompt's transfer has failed, so the prompt is computed here. %s", problem)
        self._count_fallback(request := transfer.request)
        self._close(request)
        if self._has_windows and request.num_computed_tokens < transfer.copied:  # They may have slid past its state.
            self._requeue(request)

    def _count_fallback(self, request: Request) -> None:
        self.stats.transfer_fallbacks += 1
        self._fallen_back.add(request)

    def _missing_bytes(self, request: Request) -> int:
        geometry, capacity = self.ledger.geometry, self.ledger.slots[request.req_id].capacity
        needed = round_up(request.committed_length, geometry.tile)
        return max(geometry.peak_bytes(needed) - geometry.peak_bytes(capacity), 0)

    def _release(self, request: Request, preempted: bool = False) -> None:
        self._close(request)
        self._advanced.discard(request)
        super()._release(request, preempted)

    def _close(self, request: Request) -> None:
        if job := self._jobs.pop(request, None):
            job.cancel()
        super()._close(request)
        self._promised_bytes = self._promised_bytes if self._transfers else 0


class DecodeEngine(Engine):
    def __init__(self, config: EngineConfig, executor: Executor, remote: RemotePrefill) -> None:
        self._remote, self._num_ranks = remote, config.workers_per_engine
        super().__init__(config, executor)

    def _scheduler_type(self) -> Callable[..., Scheduler]:
        kind, layout = DecodeScheduler.for_limits(self.limits), CacheLayout.of(self._executor)
        return functools.partial(kind, num_ranks=self._num_ranks, remote=self._remote, layout=layout)
