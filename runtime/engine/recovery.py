"""Replaces workers that were lost, and finds the request that kills them, if one does.

The driver knows every request's tokens, so to new workers a request is only one that was preempted. A request that was
in flight at two losses in a row is a suspect, and runs alone. If the workers are lost then too, it fails.
"""

import logging
import time
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from vattn.kvmem.ledger import Ledger
from vattn.protos.worker_pb2 import AdoptCache, Command
from vattn.runtime.cache.survivors import Survivors, find_survivors
from vattn.runtime.config import EngineConfig
from vattn.runtime.engine.losses import LOSSES_TO_SUSPECT, Losses
from vattn.runtime.engine.startup import open_ledger
from vattn.runtime.engine.token_masks import MaskBuilder
from vattn.runtime.errors import EngineError, RequestFailedError
from vattn.runtime.executors.base import RestartableExecutor, WorkersDiedError, WorkersLostError
from vattn.runtime.sampling_params import SamplingParams
from vattn.runtime.scheduling.pipeline_drafts import scheduler_for
from vattn.runtime.scheduling.request import Request
from vattn.runtime.scheduling.scheduler import ScheduledStep, Scheduler

log = logging.getLogger(__name__)

STABLE_SECONDS = 60.0  # if idle workers are lost after this long, their restart still counts as a success
FIRST_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 1.0, 30.0  # the pause after a failed start, which doubles
POLL_SECONDS = 0.05


class Recovery:
    """Only the engine's thread uses it. While it waits it calls `serve_callers`, which raises if the engine stops."""

    def __init__(
        self,
        config: EngineConfig,
        executor: RestartableExecutor,
        scheduler: Scheduler,
        in_flight: deque[ScheduledStep],
        serve_callers: Callable[[], None],
        lose_weights: Callable[[], None],
        losses: Losses,
    ) -> None:
        """It calls `lose_weights` once it knows that the new workers will have the checkpoint's."""
        self._lose_weights, self._survivors = lose_weights, Survivors()
        self._config, self._executor, self._scheduler = config, executor, scheduler
        self._in_flight, self._serve_callers = in_flight, serve_callers
        self._max_model_len = min(executor.config.max_model_len, scheduler.ledger.longest_request)
        self._losses, self._failed_requests_seen = losses, 0
        self._restarts_without_progress = 0
        # The time, and the count of generated tokens, when the engine's loop last resumed.
        self._resumed_at, self._tokens_at_resume = time.monotonic(), 0

    def stop_workers(self, loss: WorkersLostError) -> None:
        """The engine's loop has lost the workers. Every request goes back to the queue."""
        idle = not any(scheduled.requests for scheduled in self._in_flight)
        stable = idle and time.monotonic() - self._resumed_at >= STABLE_SECONDS
        if stable or self._scheduler.stats.generation_tokens > self._tokens_at_resume:
            self._restarts_without_progress = 0
        self._record_loss(loss)

    def restart(self) -> None:
        """Start workers until some have computed every suspect's next token. Raises at --max-worker-restarts."""
        while True:
            try:
                self.start_workers()
            except Exception as failure:
                self._serve_callers()
                self._count_restart(failure)
                backoff = FIRST_BACKOFF_SECONDS * 2 ** min(self._restarts_without_progress - 2, 9)
                until = time.monotonic() + min(backoff, MAX_BACKOFF_SECONDS)
                while time.monotonic() < until:
                    self._serve_callers()
                    time.sleep(POLL_SECONDS)
                continue
            try:
                self._run_suspects()
                return
            except WorkersLostError as loss:
                if suspect := self._scheduler.isolated:
                    self._fail_request(suspect, loss)
                self._record_loss(loss)

    def start_workers(self) -> None:
        """One attempt. The workers must compute a token, so that no request is blamed for workers that can run none."""
        scheduler, began, keeps_memory = self._scheduler, time.monotonic(), self._config.keep_memory_on_restart
        try:
            self._start_executor()
            info = self._executor.info
            if not info.is_successor or info.geometry != scheduler.ledger.geometry:
                self.forget_cache()
            ledger = self._open_ledger()
            if ledger.longest_request < self._max_model_len:
                raise EngineError(
                    f"The new workers have room for {ledger.longest_request} tokens, not the {self._max_model_len} of "
                    "the old. See --max-model-len."
                )
            scheduler.limits = replace(scheduler.limits, decode_tile=info.decode_tile, host_blocks=info.host_blocks)
            self._probe(ledger)
            if keeps_memory:
                ledger = self._adopt_cache()
        except BaseException:
            self.forget_cache()  # these workers have taken its pages with them
            self._in_flight.clear()
            self._executor.stop()
            raise
        scheduler.start_over(ledger)
        scheduler.slots.adopt(self._survivors.keys)
        self.forget_cache()
        scheduler.stats.restarts += 1
        self._resumed_at, self._tokens_at_resume = time.monotonic(), scheduler.stats.generation_tokens
        log.warning("New workers are ready after %.1f s.", self._resumed_at - began)

    def forget_cache(self) -> None:
        """The next workers will map none of the lost ones' cache."""
        self._survivors = Survivors()

    def _start_executor(self) -> None:
        """Workers that fail to start may have read the checkpoint, and leave that to their own successors."""
        has_inherited = False
        try:
            self._executor.start(self._serve_callers)
            has_inherited = self._executor.info.is_successor
        finally:
            if self._config.keep_memory_on_restart and not has_inherited:
                self._lose_weights()

    def _open_ledger(self) -> Ledger:
        return open_ledger(self._config, self._executor.config.model, self._executor.info)

    def _adopt_cache(self) -> Ledger:
        ledger, message = self._open_ledger(), AdoptCache()
        for page, _ in self._survivors.pages:
            message.pages.add(**page._asdict())
        self._executor.send(Command(adopt_cache=message))
        self._executor.receive()
        self._survivors.restore(ledger)
        return ledger

    def _record_loss(self, loss: WorkersLostError) -> None:
        # To have found a request that kills workers is progress, whichever replica found it. Otherwise a series of
        # such requests would stop the engine.
        if self._failed_requests_seen < self._losses.num_failed_requests:
            self._failed_requests_seen, self._restarts_without_progress = self._losses.num_failed_requests, 0
        self._losses.record(self._in_flight)
        # After a fault the cache is suspect. So it is if the last workers, which mapped it, have made no progress.
        keeps_memory, scheduler = self._config.keep_memory_on_restart, self._scheduler
        if keeps_memory and isinstance(loss, WorkersDiedError) and not self._restarts_without_progress:
            in_flight = [(each.step, each.plan) for each in self._in_flight]
            self._survivors = find_survivors(scheduler.ledger, scheduler.slots, in_flight)
        self._in_flight.clear()
        self._scheduler.start_over(self._open_ledger())
        self._count_restart(loss)
        self._serve_callers()  # a replica hands its requests over now, as stopping lost workers may take long
        if not keeps_memory:
            self._lose_weights()
        self._executor.stop()

    def _count_restart(self, failure: Exception) -> None:
        if (restarts := self._restarts_without_progress) >= self._config.max_worker_restarts:
            raise EngineError(
                f"{failure} Restarts in a row that made no progress: {restarts}; see --max-worker-restarts."
            ) from failure
        self._restarts_without_progress += 1
        log.warning("%s The workers will be replaced.", failure)

    def _fail_request(self, request: Request, loss: WorkersLostError) -> None:
        if not request.finish_reason:
            request.request_error = RequestFailedError(
                f"The workers failed {LOSSES_TO_SUSPECT + 1} times on this request, last while it ran alone. {loss}"
            )
            self._scheduler.finish(request, "error")
        self._losses.num_failed_requests += 1

    def _probe(self, ledger: Ledger) -> None:
        """Have the workers compute one token, through a scheduler of its own so that the statistics do not count it."""
        limits = self._scheduler.limits
        scheduler = scheduler_for(limits)(ledger, limits, prefix_caching=False)
        scheduler.add(request := Request(array("i", [0]), SamplingParams(temperature=0), 1, 0, frozenset()))
        self._run_alone(scheduler, request)
        self._step(scheduler, MaskBuilder(scheduler))  # this step releases its slot

    def _run_suspects(self) -> None:
        scheduler = self._scheduler
        for request in reversed(list(scheduler.waiting)):  # reversed, since each goes to the front of the queue
            if self._losses.is_suspect(request):
                self._run_alone(scheduler, request)
        # These tokens are no progress, if the workers then fail on the whole batch again.
        self._tokens_at_resume = scheduler.stats.generation_tokens

    def _run_alone(self, scheduler: Scheduler, request: Request) -> None:
        """Run the request up to its next token, one step at a time."""
        length, masks = request.committed_length, MaskBuilder(scheduler)
        scheduler.isolate(request)
        while request.committed_length == length and not request.finish_reason:
            if not self._step(scheduler, masks).requests:  # it waits for memory
                time.sleep(POLL_SECONDS)
            self._serve_callers()
        scheduler.isolate(None)

    def _step(self, scheduler: Scheduler, masks: MaskBuilder) -> ScheduledStep:
        scheduled = scheduler.schedule(force=True)
        assert scheduled
        self._in_flight.append(scheduled)
        self._executor.send(Command(step=scheduled.step))
        if scheduled.step.masked:
            self._executor.send(masks.masks_for(scheduled))
        result = self._executor.receive()
        scheduler.record(self._in_flight.popleft(), result.step)
        return scheduled
