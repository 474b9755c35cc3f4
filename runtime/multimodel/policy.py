"""Decides which models are awake and which goes next. It is plain Python on plain data, and reads no clock.

Models wake in the order in which they began to wait, and a model that wakes admits all its waiting calls. To make room,
idle models sleep first. A model that is in use is drained only when it has had its turn and the other model has waited
for one. So no model starves, and models that are all in use switch at most once a turn.
"""

import enum
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

TURN_PER_WAKE = 4  # A turn lasts at least this many times as long as the model took to wake.
KEEP_IN_HOST_MEMORY, DROP_WEIGHTS = 1, 2  # The levels of `Engine.sleep`.


class State(enum.StrEnum):
    AWAKE = "awake"
    DRAINING = "draining"  # It finishes its running calls, and new ones wait.
    FALLING_ASLEEP = "falling asleep"
    ASLEEP = "asleep"
    WAKING = "waking"
    FAILED = "failed"


@dataclass(eq=False)
class Model:
    """What the policy knows of one model. Times are in seconds, on any one clock."""

    devices: frozenset[str]
    weight_bytes: int  # What its weights take on each of those devices, when it is awake.
    copy_bytes: int  # What a copy of all its workers' weights takes in host memory.
    host_bytes: int = 0  # What it holds in host memory now, or is about to. It keeps a copy when it wakes.
    state: State = State.AWAKE
    suspended: bool = False  # The operator has put it to sleep, so it takes no calls.
    running: int = 0  # Calls that have been admitted and have not finished.
    waiting: int = 0  # Calls that have not been admitted.
    waiting_since: float = 0.0
    awake_since: float = -math.inf
    idle_since: float = -math.inf
    slept_at: float = -math.inf
    wake_seconds: float = 0.0  # How long its last wake took.
    draining_since: float = 0.0
    draining_for: "Model | None" = None
    max_neighbors: float = math.inf  # After a failed wake, it tries again with at most this many models beside it.
    fails_alone: bool = False  # Its last wake failed with nothing beside it, so making more room would not help.


class Sleep(NamedTuple):
    model: Model
    level: int
    losing_copies: Sequence[Model] = ()  # Sleeping models that must first drop their weights from host memory.


class Wake(NamedTuple):
    model: Model


class Admit(NamedTuple):
    """All the model's waiting calls may run. The policy already counts them as running."""

    model: Model


Action = Sleep | Wake | Admit


@dataclass
class Policy:
    """Call `decide` after every event, and often while a model waits. Report the end of each `Sleep` and `Wake`."""

    models: list[Model]
    max_awake_bytes: Mapping[str, int]  # By device. A device that is not listed has no limit.
    max_host_bytes: int
    turn_seconds: float

    def plan_copies(self) -> None:
        """At the start, give host memory to the models that will have to take turns, the first in the list first."""
        for model in self.models:
            must_take_turns = not self._fits(model, [each for each in self.models if each is not model])
            if (
                must_take_turns
                and sum(each.host_bytes for each in self.models) + model.copy_bytes <= self.max_host_bytes
            ):
                model.host_bytes = model.copy_bytes

    def call_arrived(self, model: Model, now: float) -> None:
        if not model.waiting:
            model.waiting_since = now
        model.waiting += 1

    def call_finished(self, model: Model, now: float) -> None:
        model.running -= 1
        model.idle_since = now

    def woke(self, model: Model, now: float, seconds: float) -> None:
        model.state, model.wake_seconds = State.AWAKE, seconds
        model.awake_since = model.idle_since = now
        model.max_neighbors, model.fails_alone = math.inf, False

    def wake_failed(self, model: Model, neighbors: int) -> bool:
        """Return whether it will try again with fewer `neighbors`, since their caches may have filled the device."""
        model.state = State.ASLEEP
        model.fails_alone |= not neighbors
        model.max_neighbors = math.inf if model.fails_alone else neighbors - 1
        return not model.fails_alone

    def decide(self, now: float) -> list[Action]:
        """Change the models' states, and return what must be done to match them."""
        actions: list[Action] = []
        next_in_line, taken_devices = list[Model](), set[str]()
        sleepers = [model for model in self.models if model.state is State.ASLEEP and model.waiting]
        for model in sorted(sleepers, key=lambda model: model.waiting_since):
            if not model.devices & taken_devices:
                if self.has_room(model):
                    model.state = State.WAKING
                    actions.append(Wake(model))
                    continue
                next_in_line.append(model)
            taken_devices |= model.devices  # No later model overtakes this one, even if it would fit.

        for model in self.models:
            if model.suspended and model.state in (State.AWAKE, State.DRAINING):
                model.state = State.DRAINING
                actions += [] if model.running else [self.put_to_sleep(model, now)]
            elif model.state is State.DRAINING and model.draining_for not in next_in_line:
                model.state = State.AWAKE
            if model.state is State.AWAKE and model.waiting:
                model.running, model.waiting = model.running + model.waiting, 0
                actions.append(Admit(model))

        for model in next_in_line:
            actions += self._make_room(model, now)
        return actions

    def neighbors(self, model: Model) -> list[Model]:
        """The other models that have weights on any of its devices."""
        holders = (each for each in self.models if each.state not in (State.ASLEEP, State.FAILED))
        return [each for each in holders if each is not model and each.devices & model.devices]

    def has_room(self, model: Model) -> bool:
        return self._fits(model, self.neighbors(model))

    def put_to_sleep(self, model: Model, now: float) -> Sleep:
        """Its weights go to host memory if the budget has room for them. Otherwise they are read again on waking.

        It may take the room of models that have had no call since it last fell asleep. Taking that of the least
        recently used would leave no model a copy when many are used in rotation.
        """
        others = [each for each in self.models if each is not model and each.host_bytes]
        unused = [each for each in others if each.state is State.ASLEEP and not each.waiting]
        unused = sorted((each for each in unused if each.idle_since < model.slept_at), key=lambda each: each.idle_since)
        model.state, model.slept_at = State.FALLING_ASLEEP, now
        missing, losing = sum(each.host_bytes for each in others) + model.copy_bytes - self.max_host_bytes, []
        while missing > 0 and unused:
            losing.append(unused.pop(0))
            missing -= losing[-1].host_bytes
        if missing > 0:
            return Sleep(model, DROP_WEIGHTS)
        for each in losing:
            each.host_bytes = 0
        model.host_bytes = model.copy_bytes
        return Sleep(model, KEEP_IN_HOST_MEMORY, losing)

    def _fits(self, model: Model, neighbors: Collection[Model]) -> bool:
        def fits_on(device: str) -> bool:
            taken = sum(each.weight_bytes for each in neighbors if device in each.devices)
            return not taken or taken + model.weight_bytes <= self.max_awake_bytes.get(device, math.inf)

        return len(neighbors) <= model.max_neighbors and all(map(fits_on, model.devices))

    def _make_room(self, model: Model, now: float) -> list[Sleep]:
        staying = [each for each in self.neighbors(model) if each.state is not State.FALLING_ASLEEP]
        idle = sorted((each for each in staying if self._is_idle(each, now)), key=lambda each: each.idle_since)
        in_use = (
            [each for each in staying if each not in idle] if now - model.waiting_since >= self.turn_seconds else []
        )
        victims = self._fewest_to_leave(model, staying, idle + self._drain_order(in_use, now))
        if not any(each.running for each in victims):
            return [self.put_to_sleep(each, now) for each in victims]
        for each in victims:
            if each.state is State.AWAKE and each not in idle:  # An idle one may serve until the others are drained.
                each.state, each.draining_since, each.draining_for = State.DRAINING, now, model
        return []

    def _is_idle(self, model: Model, now: float) -> bool:
        """A pause between two calls does not count, unless it lasts as long as waking the model again would."""
        has_paused = model.state is State.AWAKE and now - model.idle_since >= model.wake_seconds
        return not model.running and (has_paused or model.state is State.DRAINING)

    def _drain_order(self, in_use: Sequence[Model], now: float) -> list[Model]:
        """Those that may be drained, best first.

        One that has been draining for a whole turn has a long request. It comes last, so that another is drained too.
        """
        draining = [each for each in in_use if each.state is State.DRAINING]
        slow = [each for each in draining if now - each.draining_since >= self.turn_seconds]
        had_turn = [
            each
            for each in in_use
            if each.state is State.AWAKE
            and now - each.awake_since >= max(self.turn_seconds, TURN_PER_WAKE * each.wake_seconds)
        ]
        had_turn.sort(key=lambda each: (each.running, each.awake_since))
        return [each for each in draining if each not in slow] + had_turn + slow

    def _fewest_to_leave(self, model: Model, staying: Sequence[Model], candidates: Sequence[Model]) -> list[Model]:
        """The candidates that must leave for `model` to fit, earlier ones first. It is empty if all are too few."""
        kept = [each for each in staying if each not in candidates]
        if not self._fits(model, kept):
            return []
        for each in reversed(candidates):
            if self._fits(model, [*kept, each]):
                kept.append(each)
        return [each for each in candidates if each not in kept]
