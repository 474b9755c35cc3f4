"""Pausing an engine and putting it to sleep, with vLLM's modes, levels and tags."""

from collections.abc import Collection
from typing import get_args

from vattn.runtime.engine.factory import AnyEngine, hold_requests, release_requests, replicas_of
from vattn.runtime.engine.held_requests import PauseMode
from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.frontend.weight_updates import WeightUpdates
from vattn.runtime.sampling_params import brief

MEMORY_TAGS = {"weights", "kv_cache"}
TAGS = (*sorted(MEMORY_TAGS), "scheduling")


class Controls:
    def __init__(self, engine: AnyEngine, updates: WeightUpdates) -> None:
        self._engine, self._updates = engine, updates
        self.is_paused = self._is_at_level_0 = False
        self._woken_tags: set[str] = set()

    @property
    def is_sleeping(self) -> bool:
        return self._engine.is_sleeping or self._is_at_level_0

    def pause(self, mode: PauseMode, clear_cache: bool) -> None:
        """Returns once nothing runs. Until `resume`, new requests are refused, but in the mode "keep" they wait."""
        _check_mode(mode)
        self.is_paused = True
        for replica in replicas_of(self._engine):
            replica.is_refusing = mode != "keep"
        hold_requests(self._engine, "pause", mode)
        if clear_cache:
            self._engine.reset_prefix_cache()

    def resume(self) -> None:
        if not self.is_paused:  # One of several models is woken without `wake_up`, so nothing would end the hold below.
            return
        if self._engine.is_sleeping:  # The requests that the pause has kept must now wait for the weights.
            for replica in replicas_of(self._engine):
                replica.hold("sleep", "wait")
            self._release_if_awake()  # another thread may have woken it meanwhile
        release_requests(self._engine, "pause")
        for replica in replicas_of(self._engine):
            replica.is_refusing = False
        self.is_paused = False

    def sleep(self, level: int | None, mode: PauseMode) -> None:
        _check_mode(mode)
        if isinstance(level, bool) or level not in (None, 0, 1, 2):
            raise InvalidRequestError(f"level must be 0, 1 or 2, not {brief(level)}.")
        with self._updates.none_in_progress():
            if level == 0 or mode != "wait":
                hold_requests(self._engine, "sleep", mode)
            if level == 0:
                self._is_at_level_0 = True
                return
            self._woken_tags = set()
            try:
                self._engine.sleep(level)
            finally:
                self._release_if_awake()

    def wake_up(self, tags: Collection[str] | None) -> bool:
        """Returns whether the engine is now fully awake. The cache has no memory to wake, so its tag only counts."""
        if tags is not None and not (isinstance(tags, list | tuple | set) and all(tag in TAGS for tag in tags)):
            raise InvalidRequestError(f"tags must be a list of some of {', '.join(TAGS)}, not {brief(tags)}.")
        woken = self._woken_tags | set(MEMORY_TAGS if tags is None else tags)
        if "weights" in woken:
            self._engine.wake_up(only_weights=not woken >= MEMORY_TAGS)
        self._woken_tags, self._is_at_level_0 = woken, self._is_at_level_0 and self._engine.is_sleeping
        self._release_if_awake()
        return not self.is_sleeping

    def _release_if_awake(self) -> None:
        if not self.is_sleeping:
            release_requests(self._engine, "sleep")


def _check_mode(mode: object) -> None:
    if mode not in get_args(PauseMode):
        raise InvalidRequestError(f"mode must be abort, wait or keep, not {brief(mode)}.")
