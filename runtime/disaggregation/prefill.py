"""The engine that prefills. It computes a job as a request for one token, and sends each chunk's cache as it goes.

A step copies the chunk that it has computed to host memory, and the ranks send that during the following steps. The
request's last token waits until all is sent, and its slot then stays in this engine's prefix cache.
"""

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError

from vattn.kvmem.ledger import Ledger
from vattn.protos.worker_pb2 import KvTransfers, StepResult
from vattn.runtime.config import EngineConfig
from vattn.runtime.disaggregation.job import CacheLayout, PrefillJob
from vattn.runtime.disaggregation.transfers import Transfer, TransferScheduler
from vattn.runtime.engine.core import Engine
from vattn.runtime.errors import EngineError
from vattn.runtime.executors.base import Executor
from vattn.runtime.sampling_params import SamplingParams
from vattn.runtime.scheduling.adapters import Adapter
from vattn.runtime.scheduling.request import Request
from vattn.runtime.scheduling.scheduler import ScheduledStep, Scheduler

MAX_UNSENT_BYTES = 2 << 30  # in a rank's host memory. Beyond that, prompts wait for the network.


class _JobRequest(Request):
    def __init__(self, job: PrefillJob, adapter: Adapter | None) -> None:
        params = SamplingParams(temperature=0, max_tokens=1, priority=job.priority, cache_salt=job.cache_salt)
        super().__init__(job.tokens, params, 1, 0, frozenset(), adapter)
        self.images, self.prompt_key = job.images, job.prompt_key
        self.job, self.is_sent = job, False
        self.hit_limit = len(job.tokens)

    @property
    def max_cached_tokens(self) -> int:
        return min(super().max_cached_tokens, self.hit_limit)


class PrefillScheduler(TransferScheduler):
    role = "prefill"

    def start_over(self, ledger: Ledger) -> None:
        """No job waits for new workers, since its decode engine can compute the prompt sooner."""
        super().start_over(ledger)
        for request in list(self.waiting):
            self._give_up(request, "The prefill replica has lost its workers.")

    def add(self, *requests: Request) -> None:
        for request in requests:
            # A hit further on would lack the tokens to send, where a sliding window has left them behind.
            if isinstance(request, _JobRequest) and self._has_windows:
                request.hit_limit = request.job.start
        super().add(*requests)

    def finish(self, request: Request, reason: str) -> None:
        self._close(request)
        super().finish(request, reason)

    def record(self, scheduled: ScheduledStep, result: StepResult) -> None:
        super().record(scheduled, result)
        for transfer in [each for each in self._transfers.values() if each.error]:
            self._give_up(transfer.request, transfer.error)

    def _running_for_step(self) -> list[Request]:
        return [each for each in super()._running_for_step() if self._may_compute(each)]

    def _may_compute(self, request: Request) -> bool:
        """Its chunks so far must have been copied, since the next one may unmap them behind a sliding window."""
        transfer, computed = self._transfers.get(request), request.num_computed_tokens
        return not transfer or (computed <= transfer.copied and computed < transfer.num_tokens)

    def _add_to_step(self, request: Request, count: int, drafts: int = 0) -> None:
        if isinstance(request, _JobRequest) and not request.is_sent:
            job = request.job
            if request not in self._transfers:
                stream = KvTransfers.Stream(key=job.key, receivers=job.receivers, timeout=job.timeout)
                stream.start, stream.num_tokens = job.start, len(job.tokens) - 1
                self._open(request, stream)
            count = min(count, len(job.tokens) - 1 - request.num_computed_tokens)
        if count:
            if isinstance(request, _JobRequest):
                self._run_draft_model(request, count)
            super()._add_to_step(request, count, drafts)

    def _run_draft_model(self, request: Request, count: int) -> None:
        """It computes every token of every job, since the decode engine relies on its K and V.

        So any hit has them too, even one in host memory or from lost workers, for which `Slots` assumes none.
        """
        if self._catch_ups:
            start = self.slots.draft_model_tokens[request.req_id] = request.num_computed_tokens
            self._catch_ups.reach(request, start, start + count, self._step)

    def _schedule_transfers(self) -> None:
        room = MAX_UNSENT_BYTES - sum(map(self._unsent_bytes, self._transfers.values()))
        for request, transfer in list(self._transfers.items()):
            assert isinstance(request, _JobRequest)
            if transfer.position == transfer.end:
                request.is_sent = True
                self._complete(transfer)
            elif room > 0 and request in self.running:  # One that was preempted goes on where it was.
                computed = request.num_computed_tokens
                ready = transfer.end if computed == transfer.num_tokens else computed
                end = min(ready, transfer.copied + 1 + room // self.ledger.geometry.token_bytes)
                if end > transfer.copied:
                    room += self._unsent_bytes(transfer)
                    self._copy(transfer, end)
                    room -= self._unsent_bytes(transfer)

    def _unsent_bytes(self, transfer: Transfer) -> int:
        geometry, has_state = self.ledger.geometry, transfer.position <= transfer.num_tokens < transfer.copied
        return (transfer.copied - transfer.position) * geometry.token_bytes + has_state * geometry.state_bytes

    def _give_up(self, request: Request, problem: str) -> None:
        request.engine_error = EngineError(problem)
        self.finish(request, "abort")


class PrefillEngine(Engine):
    def __init__(self, config: EngineConfig, executor: Executor) -> None:
        self._num_ranks = config.workers_per_engine
        super().__init__(config, executor)

    def check_takes_jobs(self) -> None:
        """A job that could not start soon is refused, since its decode engine would only wait."""
        self.check_ready()
        if self.recovering or self._held.reasons:
            raise EngineError("The prefill replica is paused, or is replacing its workers.")

    def run(self, job: PrefillJob, adapter: Adapter | None = None) -> Future[None]:
        """The future ends once the ranks have sent the job's cache. Cancelling it aborts the job."""
        self.check_takes_jobs()
        self._check_job(job, adapter)
        request, done = _JobRequest(job, adapter), Future[None]()

        def answer() -> None:
            request.notify = lambda: None  # These functions and the request refer to each other.
            with contextlib.suppress(InvalidStateError):  # It has been cancelled.
                if request.is_sent:
                    done.set_result(None)
                else:
                    done.set_exception(request.engine_error or EngineError("The prefill replica has aborted it."))

        request.notify = answer
        done.add_done_callback(lambda _: self.finish([request]))
        self.submit([request])
        return done

    def _check_job(self, job: PrefillJob, adapter: Adapter | None) -> None:
        ours = CacheLayout.of(self._executor)
        differences = [name for name in ours._fields if getattr(ours, name) != getattr(job.layout, name)]
        if differences or len(job.receivers) != self._num_ranks:
            raise EngineError(
                f"The caches of the prefill and decode replicas differ in {', '.join(differences) or 'their ranks'}. "
                "Give device and dtype, so that all replicas choose the same."
            )
        if job.adapter_digest != (adapter.digest if adapter else b""):
            raise EngineError(
                f"The prefill replica has other weights for the adapter {job.adapter_name!r}. If its files have "
                "changed, deploy the application again."
            )
        if len(job.tokens) >= (limit := self.context_limit_beside(adapter.size if adapter else 0)):
            raise EngineError(f"The prefill replica has room for only {limit} tokens. See max_model_len.")

    def _scheduler_type(self) -> Callable[..., Scheduler]:
        return functools.partial(PrefillScheduler.for_limits(self.limits), num_ranks=self._num_ranks)
