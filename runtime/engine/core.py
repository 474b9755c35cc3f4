"""The engine's loop: schedule a step, send it, record a result. It has a thread of its own, and deals in token ids."""

import copy
import functools
import gc
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from vattn.protos.worker_pb2 import Command, Sleep, WakeUp
from vattn.runtime.config import EngineConfig
from vattn.runtime.engine.commands import WorkerCommands
from vattn.runtime.engine.held_requests import HeldRequests, HoldReason, PauseMode
from vattn.runtime.engine.losses import Losses
from vattn.runtime.engine.occupancy import Occupancy, measure_occupancy
from vattn.runtime.engine.recovery import Recovery
from vattn.runtime.engine.startup import context_limit, open_ledger
from vattn.runtime.engine.token_masks import MaskBuilder
from vattn.runtime.engine.weight_state import WeightState
from vattn.runtime.errors import EngineError
from vattn.runtime.executors.base import Executor, InProcessExecutor, RestartableExecutor, WorkersLostError
from vattn.runtime.scheduling.piggyback import has_cheap_mixed_steps
from vattn.runtime.scheduling.pipeline_drafts import scheduler_for
from vattn.runtime.scheduling.request import Request
from vattn.runtime.scheduling.scheduler import ScheduledStep, Scheduler, SchedulerLimits
from vattn.runtime.scheduling.stats import Stats

log = logging.getLogger(__name__)

POLL_SECONDS = 0.05  # with nothing to run: how often to ask for memory again, and to see if the device is low on it
HEARTBEAT_SECONDS = 1.0  # with no pages mapped either: how often to check that the workers are alive


class Engine:
    """It owns `executor`. Any thread may call it: calls post work to an inbox that the loop reads between steps."""

    def __init__(self, config: EngineConfig, executor: Executor, losses: Losses | None = None) -> None:
        try:
            ledger = open_ledger(config, executor.config.model, executor.info)
            self.max_model_len = context_limit(config, executor.config.max_model_len, ledger)
        except BaseException:
            executor.close()
            raise
        worker_config, info = executor.config, executor.info
        self.limits = SchedulerLimits(
            worker_config.max_num_seqs,
            worker_config.max_num_batched_tokens,
            worker_config.model.vocab_size,
            info.decode_tile,
            info.host_blocks,
            speculation=worker_config.speculative_config,
            chunked_prefill=not worker_config.model.encoder,
            stages=config.pipeline_parallel_size,
            piggyback_steps=config.piggyback_steps if has_cheap_mixed_steps(worker_config, info) else 0,
            stream_step_seconds=config.stream_step_seconds,
        )
        self.error: EngineError | None = None  # why it has stopped
        self.recovering = False  # its workers are being replaced; requests wait meanwhile
        self.is_sleeping = False  # also while it is on its way to sleep
        self.is_refusing = False  # it is paused, and takes no requests meanwhile
        self.weights = WeightState()
        self._executor, self._idle_seconds = executor, config.kv_cache_idle_seconds
        self._in_process = executor if isinstance(executor, InProcessExecutor) else None
        self._keeps_memory = config.keep_memory_on_restart
        prefix_caching = config.enable_prefix_caching and worker_config.model.can_skip_prefix
        self._scheduler = self._scheduler_type()(ledger, self.limits, prefix_caching, config.schedule_by_max_tokens)
        self._commands = WorkerCommands(executor, config.workers_per_engine, self.weights, self._scheduler.stats)
        self._held = HeldRequests()
        self._in_flight: deque[ScheduledStep] = deque()
        self._recovery: Recovery | None = None
        if config.max_worker_restarts and isinstance(executor, RestartableExecutor):
            self._recovery = Recovery(
                config,
                executor,
                self._scheduler,
                self._in_flight,
                self._serve_callers,
                self._lose_weights,
                losses or Losses(),
            )
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._resets: list[Future[None]] = []  # answered once no idle page is left
        # Nothing enters the inbox after `error` is set. It is re-entrant, as the garbage collector may abort a stream.
        self._accepting = threading.RLock()
        self._changing_sleep = threading.Lock()
        self._thread = threading.Thread(target=self._main, name="vattn-engine", daemon=True)
        gc.collect()  # otherwise the first large call pays for a full collection of all that was just imported
        self._thread.start()

    @property
    def has_weights(self) -> bool:
        """Whether they are on the device. A sleeping engine's may be, to be updated."""
        return self._commands.has_weights

    @property
    def refusal(self) -> str | None:
        """Why the engine would not take a request."""
        if self.error or self.is_sleeping:
            return str(self.error or "The engine is asleep; wake it up first.")
        return "The engine is paused; resume it first." if self.is_refusing else self.weights.refusal

    def context_limit_beside(self, size: int) -> int:
        """The longest context of a request whose adapter takes `size` bytes of the pool."""
        return min(self.max_model_len, self._scheduler.ledger.longest_request_beside(size))

    def check_ready(self) -> None:
        if refusal := self.refusal:
            raise EngineError(refusal)

    def submit(self, requests: Sequence[Request]) -> None:
        with self._accepting:
            self.check_ready()
            self._post(functools.partial(self._queue, requests))

    def finish(self, requests: Sequence[Request], reason: str = "abort") -> None:
        """End requests early. Their memory is free from the next step on."""
        for request in (request for request in requests if not request.finish_reason):
            self._post(functools.partial(self._scheduler.finish, request, reason))

    def stats(self) -> Stats:
        """A copy, taken without waiting for the step that is running."""
        stats = copy.copy(self._scheduler.stats)
        stats.finished = stats.finished.copy()
        stats.waiting += len(self._held)
        return copy.deepcopy(stats)

    def occupancy(self) -> Occupancy:
        """Like `stats`, it does not wait for the step that is running."""
        computed = {each.req_id: each.num_computed_tokens for each in list(self._scheduler.running)}
        return measure_occupancy(self._scheduler.ledger, computed)

    def reset_prefix_cache(self) -> None:
        """Forget every cached token, and give the pages back."""
        self._post_with_future(self._resets.append).result()

    def hold(self, reason: HoldReason, mode: PauseMode) -> None:
        """Keep new requests waiting until `release`. Those that it has are aborted, left to finish, or held too."""

        def hold() -> None:
            self._held.reasons.add(reason)
            self._held.wants_all |= mode == "keep"
            if mode == "abort":
                for request in [*self._scheduler.running, *self._scheduler.waiting, *self._held]:
                    self._scheduler.finish(request, "abort")

        self._post(hold)

    def release(self, reason: HoldReason) -> None:
        def release() -> None:
            self._held.reasons.discard(reason)
            for call in self._held.release():  # they are held again if there is another reason
                self._queue(call)

        self._post(release)

    def run_when_idle(self, command: Command | None = None) -> Future[None]:
        """Have the workers run a command that is no step, once every request that is not held has finished."""
        return self._post_with_future(functools.partial(self._commands.add, command))

    def sleep(self, level: int | None = None) -> None:
        """Refuse new requests, let the others finish, then give up the cache and the weights.

        Level 1 keeps the weights in host memory, and level 2 does not. By default, only updated weights are kept.
        """
        with self._changing_sleep:
            with self._accepting:
                was_sleeping, self.is_sleeping = self.is_sleeping, True
            stats, keep = self._scheduler.stats, level == 1 or (level is None and bool(self.weights.updated))
            keep = keep and (self.has_weights or bool(stats.host_weight_bytes))
            try:
                self.run_when_idle(Command(sleep=Sleep(keep_weights=keep))).result()
            except EngineError:
                if not self.error:  # some rank lacks the host memory, and the others have left the device
                    self._load_weights()
                    self.is_sleeping = was_sleeping
                raise

    def wake_up(self, only_weights: bool = False) -> None:
        """If there is no room for the weights, this raises and the engine stays asleep."""
        with self._changing_sleep:
            if self.is_sleeping:
                self._load_weights()
                self.is_sleeping = only_weights

    def _load_weights(self) -> None:
        try:
            self.run_when_idle(Command(wake_up=WakeUp(skipped=self.weights.missing))).result()
        except EngineError:
            if not self.error:  # the other ranks may have woken
                keep = bool(self._scheduler.stats.host_weight_bytes)
                self.run_when_idle(Command(sleep=Sleep(keep_weights=keep))).result()
            raise

    def close(self) -> None:
        """Fail what has not finished, stop the workers and give all memory back.

        A listener or the garbage collector may call it from within the loop. Then it does not wait for the loop to end.
        """
        self._stop(EngineError("The engine is closed."))
        on_worker_thread = self._in_process and self._in_process.is_on_worker_thread()
        if not on_worker_thread and threading.current_thread() is not self._thread:
            self._thread.join()

    def _scheduler_type(self) -> Callable[..., Scheduler]:
        return scheduler_for(self.limits)

    def _post(self, work: Callable[[], object]) -> bool:
        with self._accepting:
            if not self.error:
                self._inbox.put(work)
            return not self.error

    def _post_with_future(self, work: Callable[[Future[None]], None]) -> Future[None]:
        done: Future[None] = Future()
        if not self._post(functools.partial(work, done)):
            done.set_exception(EngineError(str(self.error)))
        return done

    def _stop(self, error: EngineError) -> None:
        with self._accepting:
            self.error = self.error or error
            self._inbox.put(lambda: None)

    # The rest runs on the engine's thread, or on the worker's while the engine's waits in `repeat_while_quick`.

    def _main(self) -> None:
        try:
            while not self.error:
                try:
                    self._loop()
                except WorkersLostError as loss:
                    if self.error or not self._recovery:
                        raise
                    self.recovering = True
                    self._scheduler.stats.host_weight_bytes = 0
                    self._recovery.stop_workers(loss)
                    self._recover(self._recovery)
                    self.recovering = False
        except BaseException as cause:
            if not self.error:
                log.error("The engine has failed: %s", cause, exc_info=not isinstance(cause, EngineError))
            self._stop(EngineError(f"The engine has failed: {str(cause) or type(cause).__name__}"))
        self.recovering = False
        try:
            self._read_inbox()
        finally:
            self._fail_requests()
            for done in [*self._resets, *self._commands.futures]:
                done.set_exception(EngineError(str(self.error)))
            self._scheduler.stats.running = self._scheduler.stats.waiting = 0
            try:
                self._executor.close()
            except Exception as cause:
                log.warning("The workers did not close cleanly: %s", cause)

    def _fail_requests(self) -> None:
        for request in [*self._scheduler.running, *self._scheduler.waiting, *self._held]:
            request.engine_error, request.finish_reason = self.error, "error"
            request.notify()

    def _queue(self, requests: Sequence[Request]) -> None:
        """Take the requests of one call. Those that have run before, here or on a lost replica, go first."""
        if self._held.reasons or not self.has_weights:
            return self._held.calls.append(requests)
        if refusal := self.weights.refusal:
            self._refuse(requests, refusal)
        self._scheduler.add(*requests)
        for request in reversed(requests):
            if request.cached_tokens is not None and not request.finish_reason:
                self._scheduler.waiting.put_first(request)
        return None

    def _lose_weights(self) -> None:
        self.weights.lose("The updated weights were lost with the workers")
        if refusal := self.weights.refusal:
            self._refuse(list(self._scheduler.waiting), refusal)

    def _refuse(self, requests: Sequence[Request], reason: str) -> None:
        for request in (request for request in requests if not request.finish_reason):
            request.engine_error = EngineError(reason)
            self._scheduler.finish(request, "error")

    def _loop(self) -> None:
        masks, self._busy_at = MaskBuilder(self._scheduler), time.monotonic()
        self._busy = self._memory_low = self._poll = False
        while not self.error:
            self._schedule(masks)
            if self._in_process and self._in_flight:
                self._in_process.repeat_while_quick(lambda: self._record_and_schedule(masks))
            if self._in_flight:
                self._record()
            else:
                self._run_command_or_wait()

    def _schedule(self, masks: MaskBuilder) -> None:
        """Send steps until each stage has one to run, and one more is queued."""
        scheduler, executor, in_flight, stages = self._scheduler, self._executor, self._in_flight, self.limits.stages
        self._read_inbox()
        if self._held.wants_all and not in_flight:
            self._held.take_all(scheduler)
        if self._resets:  # at every turn, or what is cached meanwhile would be offloaded instead of dropped
            scheduler.slots.reset()
        self._busy = bool(scheduler.running or scheduler.waiting)
        if self._busy:
            self._busy_at = time.monotonic()
        idle = not self._busy and (self.is_sleeping or time.monotonic() - self._busy_at >= self._idle_seconds)
        shrink = self._memory_low or idle or bool(self._resets)
        while len(in_flight) <= stages:
            if stages == 1 and in_flight and in_flight[0].step.masked:  # the step before it has just been recorded
                executor.send(masks.masks_for(in_flight[0]))
            if self._held.wants_all or not (scheduled := scheduler.schedule(shrink=shrink, force=self._poll)):
                break
            executor.send(Command(step=scheduled.step))
            in_flight.append(scheduled)
            if stages > 1 and scheduled.step.masked:  # Its requests have no token in flight to wait for.
                executor.send(masks.masks_for(scheduled))
            self._poll = False

    def _record(self) -> None:
        """Wait for the oldest step in flight, and commit its tokens."""
        result = self._executor.receive().step
        if self._busy:  # before `record`, which frees slots: under load, idle_bytes is never 0 after it
            self._answer_resets()
        self._scheduler.record(self._in_flight.popleft(), result)
        self._memory_low = result.memory_low

    def _record_and_schedule(self, masks: MaskBuilder) -> bool:
        """One turn of the loop. Returns whether there is another step to record."""
        self._record()
        if self.error:
            return False
        self._schedule(masks)
        return bool(self._in_flight)

    def _run_command_or_wait(self) -> None:
        """The loop's work while no step is in flight."""
        scheduler = self._scheduler
        if self._resets and not scheduler.ledger.idle_bytes:
            self._answer_resets()
        elif self._commands and not self._busy:
            self._commands.run_next()
        else:
            wait = POLL_SECONDS if self._busy or scheduler.ledger.idle_bytes else HEARTBEAT_SECONDS
            try:
                self._inbox.get(timeout=scheduler.poll_seconds or wait)()
            except queue.Empty:
                self._poll = True

    def _recover(self, recovery: Recovery) -> None:
        """A sleeping engine starts no workers until it is woken, since another process may be using their memory."""
        while True:
            sleeping = self.is_sleeping  # read first, as no request comes after it is set
            self._serve_callers()
            holds_memory = self._keeps_memory and self.has_weights  # only new workers can give that up
            self.recovering = not sleeping or holds_memory or bool(self._scheduler.waiting)
            if self.recovering:
                return recovery.restart()
            if not self._commands:
                time.sleep(POLL_SECONDS)
            elif self._commands.run_without_workers(recovery.start_workers):
                return None

    def _serve_callers(self) -> None:
        """Keep taking requests, aborts and resets while the workers are being replaced."""
        if self.error:
            raise EngineError(str(self.error))
        self._read_inbox()
        self._scheduler.stats.waiting = len(self._scheduler.waiting)
        if self._resets and self._recovery:
            self._recovery.forget_cache()
        if not self._scheduler.isolated:  # then nothing is cached
            self._answer_resets()

    def _read_inbox(self) -> None:
        while not self._inbox.empty():
            self._inbox.get()()

    def _answer_resets(self) -> None:
        scheduler = self._scheduler
        if self._resets and not scheduler.ledger.idle_bytes:
            scheduler.stats.peak_mapped_bytes = scheduler.stats.peak_running_bytes = 0
            while self._resets:
                self._resets.pop().set_result(None)
