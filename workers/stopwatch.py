"""Times the phases of a start."""

import time


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}  # by phase, in the order of their first ends
        self._last_lap = time.monotonic()

    def lap(self, phase: str) -> None:
        """Add the time since the last lap to `phase`."""
        began, self._last_lap = self._last_lap, time.monotonic()
        self.seconds[phase] = self.seconds.get(phase, 0) + self._last_lap - began
