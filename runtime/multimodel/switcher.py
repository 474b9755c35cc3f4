"""Carries out the policy's decisions: it makes calls wait for their model, and puts engines to sleep and wakes them."""

import asyncio
import contextlib
import contextvars
import copy
import logging
import math
import time
from collections.abc import AsyncIterator, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from vattn.runtime.engine.factory import AnyEngine
from vattn.runtime.engine.held_requests import PauseMode
from vattn.runtime.errors import EngineError, InvalidRequestError, UnavailableError
from vattn.runtime.frontend.generation import Generation
from vattn.runtime.frontend.processor import Frontend
from vattn.runtime.multimodel.model_set import ModelFailedError, ModelSet, TrackRequests
from vattn.runtime.multimodel.policy import DROP_WEIGHTS, KEEP_IN_HOST_MEMORY, Admit, Model, Policy, Sleep, State, Wake
from vattn.runtime.multimodel.reports import ModelReport, SharingReport, Switches
from vattn.runtime.multimodel.sleeping import host_bytes_of, sleep_engine
from vattn.runtime.scheduling.request import Request

log = logging.getLogger(__name__)

POLL_SECONDS = 0.02  # How often the policy is asked while a model waits or drains. Otherwise there is no timer.


class _Call:
    def __init__(self) -> None:
        self.arrived = time.monotonic()
        self.answered = asyncio.Event()  # It has been admitted, or else has a `refusal`.
        self.refusal: EngineError | None = None
        self._unfinished: list[Request] | None = None

    def track(self, generations: Sequence[Generation]) -> None:
        self._unfinished = [request for each in generations for request in each.requests]

    def has_finished(self) -> bool:
        """Whether the engine is done with the call, though its client may still be reading."""
        while self._unfinished and self._unfinished[-1].finish_reason:
            self._unfinished.pop()
        return self._unfinished == []


@dataclass(eq=False)
class _Entry:
    name: str
    engine: AnyEngine
    model: Model
    # The engine's sleeps and wakes run here, in the order in which the policy decided them.
    thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, "vattn-switch"))
    waiting: dict[_Call, None] = field(default_factory=dict)  # In the order of arrival.
    running: set[_Call] = field(default_factory=set)
    switches: Switches = field(default_factory=Switches)
    wake_error: str | None = None
    refuses_until: float = -math.inf  # After a failed wake, so that its calls do not keep other models from the device.


class Switcher(ModelSet):
    """Several models that take turns. Apart from `error` and `close`, it is for one asyncio loop."""

    def __init__(self, names: Sequence[str], frontends: Sequence[Frontend], policy: Policy) -> None:
        super().__init__(frontends)
        self._policy = policy
        engines = (each.engine for each in frontends)
        self._entries = [_Entry(*each) for each in zip(names, engines, policy.models, strict=True)]
        self._entry_of = {entry.model: entry for entry in self._entries}
        self._dropping_copies: list[Future[None]] = []
        self._tasks: set[asyncio.Task[None]] = set()  # The loop keeps only weak references to tasks.
        self._timer: asyncio.TimerHandle | None = None

    def close(self) -> None:
        super().close()
        for entry in self._entries:
            entry.thread.shutdown(wait=False)

    def check_ready(self, index: int) -> None:
        if refusal := self._refusal(self._entries[index]):
            raise refusal

    @contextlib.asynccontextmanager
    async def hold(self, index: int) -> AsyncIterator[TrackRequests]:
        self.check_ready(index)
        entry, call = self._entries[index], _Call()
        entry.waiting[call] = None
        self._policy.call_arrived(entry.model, call.arrived)
        try:
            self._step()
            await call.answered.wait()
            if call.refusal:
                raise call.refusal
            yield call.track
        finally:
            self._release(entry, call)
            self._step()

    async def sleep(self, index: int | None, level: int | None = None, mode: PauseMode = "wait") -> None:
        if level not in (None, 1) or mode != "wait":
            raise InvalidRequestError(
                "With several models, running requests always finish, and --max-host-weights decides where the weights "
                "go. Leave out level and mode, or give this model a server of its own."
            )
        entries = self._chosen(index)
        for entry in entries:
            entry.model.suspended = True
        self._step()
        while any(each.model.suspended and each.model.state not in (State.ASLEEP, State.FAILED) for each in entries):
            await asyncio.sleep(POLL_SECONDS)

    async def wake_up(self, index: int | None, tags: Sequence[str] | None = None) -> None:
        """A model that is named wakes as it would for a call. Of all models, those wake that have room."""
        if tags is not None:
            raise InvalidRequestError("With several models, a model wakes whole. Leave out tags.")
        for entry in self._chosen(index):
            entry.model.suspended, entry.refuses_until = False, -math.inf
        for each, entry in enumerate(self._entries):
            if each == index or (index is None and not entry.engine.error and self._policy.has_room(entry.model)):
                async with self.hold(each):
                    pass

    async def pause(self, mode: PauseMode, clear_cache: bool) -> None:
        raise InvalidRequestError(
            "A server with several models cannot pause. Use /sleep?model=NAME, or give the model a server of its own."
        )

    def is_sleeping(self, index: int | None) -> bool:
        return all(entry.model.suspended for entry in self._chosen(index))

    def report(self) -> SharingReport:
        self._step()
        models = [self._model_report(entry) for entry in self._entries]
        return SharingReport(dict(self._policy.max_awake_bytes), self._policy.max_host_bytes, models)

    def _model_report(self, entry: _Entry) -> ModelReport:
        model, error = entry.model, entry.engine.error or entry.wake_error
        return ModelReport(
            entry.name,
            model.state.value,
            sorted(model.devices),
            model.weight_bytes,
            0 if model.state in (State.ASLEEP, State.FAILED) else model.weight_bytes,
            host_bytes_of(entry.engine),
            model.running,
            model.waiting,
            copy.deepcopy(entry.switches),
            str(error) if error else None,
        )

    def _chosen(self, index: int | None) -> list[_Entry]:
        return self._entries if index is None else [self._entries[index]]

    def _refusal(self, entry: _Entry) -> EngineError | None:
        if error := entry.engine.error:
            return ModelFailedError(f"The model {entry.name} is not available. {error}")
        if entry.model.suspended:
            return UnavailableError(f"The model {entry.name} was put to sleep; wake it up first.")
        if time.monotonic() < entry.refuses_until:
            return ModelFailedError(f"The model {entry.name} could not wake. {entry.wake_error}")
        return None

    def _release(self, entry: _Entry, call: _Call) -> None:
        if call in entry.running:
            entry.running.remove(call)
            self._policy.call_finished(entry.model, time.monotonic())
        elif call in entry.waiting:
            del entry.waiting[call]
            entry.model.waiting -= 1

    def _refuse_waiting_calls(self, entry: _Entry, refusal: EngineError) -> None:
        for call in list(entry.waiting):
            self._release(entry, call)
            call.refusal = copy.copy(refusal)  # Raising one error many times would join all the tracebacks.
            call.answered.set()

    def _step(self) -> None:
        """Tell the policy of failures, and do what it decides."""
        for entry in self._entries:
            if entry.engine.error and entry.model.state is not State.FAILED:
                entry.model.state, entry.model.host_bytes = State.FAILED, 0
            if entry.waiting and (refusal := self._refusal(entry)):
                self._refuse_waiting_calls(entry, refusal)
        for action in self._policy.decide(now := time.monotonic()):
            entry = self._entry_of[action.model]
            match action:
                case Admit():
                    for call in entry.waiting:
                        entry.switches.wait_time.observe(now - call.arrived)
                        call.answered.set()
                    entry.running.update(entry.waiting)
                    entry.waiting.clear()
                case Sleep(level=level, losing_copies=others):
                    self._drop_copies([self._entry_of[each] for each in others])
                    self._start(self._sleep(entry, level))
                case Wake():
                    self._start(self._wake(entry, len(self._policy.neighbors(entry.model))))
        if not self._timer and any(each.waiting or each.model.state is State.DRAINING for each in self._entries):
            self._timer = asyncio.get_running_loop().call_later(POLL_SECONDS, self._poll, context=contextvars.Context())

    def _poll(self) -> None:
        self._timer = None
        for entry in self._entries:
            for call in [call for call in entry.running if call.has_finished()]:
                self._release(entry, call)
        self._step()

    def _start(self, switch: Coroutine[None, None, None]) -> None:
        """A switch is a task of its own, so that it ends even if the call that caused it is cancelled."""
        self._tasks.add(task := asyncio.create_task(switch, context=contextvars.Context()))
        task.add_done_callback(self._tasks.discard)

    def _drop_copies(self, entries: Sequence[_Entry]) -> None:
        self._dropping_copies = [each for each in self._dropping_copies if not each.done()]
        for each in entries:
            self._dropping_copies.append(each.thread.submit(sleep_engine, each.name, each.engine, DROP_WEIGHTS))

    async def _sleep(self, entry: _Entry, level: int) -> None:
        await asyncio.gather(*map(asyncio.wrap_future, self._dropping_copies))  # Or the host's budget might not hold.
        await self._sleep_engine(entry, level)
        entry.model.state = State.ASLEEP
        self._step()

    async def _sleep_engine(self, entry: _Entry, level: int) -> None:
        if not entry.engine.error:
            await asyncio.wrap_future(entry.thread.submit(sleep_engine, entry.name, entry.engine, level))
        entry.model.host_bytes = host_bytes_of(entry.engine)

    async def _wake(self, entry: _Entry, neighbors: int) -> None:
        model, start = entry.model, time.monotonic()
        try:
            await asyncio.wrap_future(entry.thread.submit(entry.engine.wake_up))
        except Exception as error:
            entry.wake_error = str(error)
            entry.switches.failed_wakes += 1
            # Some of its data-parallel replicas may have woken.
            await self._sleep_engine(entry, KEEP_IN_HOST_MEMORY if model.host_bytes else DROP_WEIGHTS)
            if not self._policy.wake_failed(model, neighbors) and not entry.engine.error:
                log.error("The model %s could not wake: %s", entry.name, error)
                entry.refuses_until = time.monotonic() + self._policy.turn_seconds
                self._refuse_waiting_calls(entry, ModelFailedError(f"The model {entry.name} could not wake. {error}"))
        else:
            now = time.monotonic()
            self._policy.woke(model, now, now - start)
            model.host_bytes, entry.wake_error = host_bytes_of(entry.engine), None
            entry.switches.wakes += 1
            entry.switches.wake_seconds += now - start
        self._step()
