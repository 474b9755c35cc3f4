"""Replaces workers that were lost, and finds the request that kills them, if one does.

The driver knows every request's tokens, so to new workers a request is only one that was preempted.
"""

import logging
import time
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from vattn.kvmem.ledger import Ledger
from vattn.runtime.config import EngineConfig
from vattn.runtime.engine.grammar_masks import Masks
from vattn.runtime.engine.startup import open_ledger
from vattn.runtime.errors import EngineError, RequestFailedError
from vattn.runtime.executors.base import ReplaceableGroup, WorkersLostError
from vattn.runtime.sampling_params import SamplingParams
from vattn.runtime.scheduling.request import Request
from vattn.runtime.scheduling.scheduler import Scheduled, Scheduler

log = logging.getLogger(__name__)

STRIKES = 2  # losses that a request may be part of, with no token between them, before it must run alone
SETTLED_SECONDS = 60.0  # workers that are lost while idle, after this long, were no failed restart
PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1.0, 30.0  # after a start that failed; it doubles
POLL_SECONDS = 0.05


class Recovery:
    """For the engine's thread. While it waits it calls `tend`, which raises if the engine is to stop."""

    def __init__(
        self,
        config: EngineConfig,
        group: ReplaceableGroup,
        scheduler: Scheduler,
        in_flight: deque[Scheduled],
        tend: Callable[[], None],
    ) -> None:
        self._config, self._group, self._scheduler = config, group, scheduler
        self._in_flight, self._tend = in_flight, tend
        self._context = min(group.config.max_model_len, scheduler.ledger.longest_request)
        self._strikes: dict[Request, tuple[int, int]] = {}  # its length then, and how many losses at that length
        self._fruitless = 0  # restarts since the last progress
        self._resumed_at, self._tokens = time.monotonic(), 0  # when the engine's loop last took over

    def stop_workers(self, loss: WorkersLostError) -> None:
        """The engine's loop has lost them. Every request goes back to the queue."""
        settled = not self._computing() and time.monotonic() - self._resumed_at >= SETTLED_SECONDS
        if settled or self._scheduler.stats.generation_tokens > self._tokens:
            self._fruitless = 0
        self._lose(loss)

    def restart(self) -> None:
        """Returns with workers that have computed every suspect's next token, or raises at the bound."""
        while True:
            try:
                self.start_workers()
            except Exception as failure:
                self._tend()
                self._count(failure)
                until = time.monotonic() + min(PAUSE_SECONDS * 2 ** min(self._fruitless - 2, 9), LONGEST_PAUSE_SECONDS)
                while time.monotonic() < until:
                    self._tend()
                    time.sleep(POLL_SECONDS)
                continue
            try:
                self._try_suspects()
                return
            except WorkersLostError as loss:
                if suspect := self._scheduler.alone:
                    self._convict(suspect, loss)
                self._lose(loss)

    def start_workers(self) -> None:
        """One attempt. They must compute a token, so that no request is blamed for workers that can run none."""
        scheduler, began = self._scheduler, time.monotonic()
        try:
            self._group.start(self._tend)
            info = self._group.info
            ledger = open_ledger(self._config, info)
            if ledger.longest_request < self._context:
                raise EngineError(
                    f"The new workers have room for {ledger.longest_request} tokens, not the {self._context} of the "
                    "old. See --max-model-len."
                )
            scheduler.limits = replace(scheduler.limits, decode_tile=info.decode_tile, host_blocks=info.host_blocks)
            self._probe(ledger)
        except BaseException:
            self._in_flight.clear()
            self._group.stop()
            raise
        scheduler.start_over(ledger)
        scheduler.stats.restarts += 1
        self._resumed_at, self._tokens = time.monotonic(), scheduler.stats.generation_tokens
        log.warning("New workers are ready after %.1f s.", self._resumed_at - began)

    def _computing(self) -> set[Request]:
        return {request for scheduled in self._in_flight for request in scheduled.requests}

    def _lose(self, loss: WorkersLostError) -> None:
        for request in self._computing():
            self._strikes[request] = len(request.tokens), self._strikes_of(request) + 1
        self._strikes = {request: each for request, each in self._strikes.items() if self._strikes_of(request)}
        self._in_flight.clear()
        self._scheduler.start_over(open_ledger(self._config, self._group.info))
        self._count(loss)
        self._group.stop()

    def _strikes_of(self, request: Request) -> int:
        length, strikes = self._strikes.get(request, (0, 0))
        return strikes if length == len(request.tokens) and not request.finish_reason else 0

    def _count(self, failure: Exception) -> None:
        if self._fruitless >= self._config.max_worker_restarts:
            raise EngineError(
                f"{failure} Restarts in a row that made no progress: {self._fruitless}; see --max-worker-restarts."
            ) from failure
        self._fruitless += 1
        log.warning("%s The workers will be replaced.", failure)

    def _convict(self, request: Request, loss: WorkersLostError) -> None:
        if not request.finish_reason:
            request.fault = RequestFailedError(
                f"The workers failed {STRIKES + 1} times on this request, last while it ran alone. {loss}"
            )
            self._scheduler.finish(request, "error")
        self._fruitless = 0  # or a series of such requests would stop the engine

    def _probe(self, ledger: Ledger) -> None:
        scheduler = Scheduler(ledger, self._scheduler.limits, prefix_caching=False)  # with statistics of its own
        scheduler.add(request := Request(array("i", [0]), SamplingParams(temperature=0), 1, 0, frozenset()))
        self._run_alone(scheduler, request)
        self._step(scheduler, Masks(scheduler))  # which releases its slot

    def _try_suspects(self) -> None:
        scheduler = self._scheduler
        for request in reversed(list(scheduler.waiting)):  # each goes to the front of the queue
            if self._strikes_of(request) >= STRIKES:
                self._run_alone(scheduler, request)
        self._tokens = scheduler.stats.generation_tokens  # no progress, if the workers then fail on the batch again

    def _run_alone(self, scheduler: Scheduler, request: Request) -> None:
        """Up to its next token, one step at a time."""
        length, masks = len(request.tokens), Masks(scheduler)
        scheduler.isolate(request)
        while len(request.tokens) == length and not request.finish_reason:
            if not self._step(scheduler, masks).requests:  # it waits for memory
                time.sleep(POLL_SECONDS)
            self._tend()
        scheduler.isolate(None)

    def _step(self, scheduler: Scheduler, masks: Masks) -> Scheduled:
        scheduled = scheduler.schedule(force=True)
        assert scheduled
        self._in_flight.append(scheduled)
        self._group.send(scheduled.step)
        if scheduled.step.masked:
            self._group.send(masks.following(scheduled))
        result = self._group.receive()
        scheduler.record(self._in_flight.popleft(), result)
        return scheduled
