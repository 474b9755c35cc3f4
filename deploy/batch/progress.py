"""Shows how many rows are saved: as a bar on a terminal, and else as a log line every few seconds."""

import logging
import time

from tqdm import tqdm

log = logging.getLogger(__name__)

LOG_SECONDS = 10.0


class Progress:
    def __init__(self, total: int, done: int) -> None:
        self._total, self._initial, self._done, self._tokens = total, done, done, 0
        self._started = self._logged = time.monotonic()
        self._bar = tqdm(total=total, initial=done, unit="row", smoothing=0, disable=None)

    def add(self, tokens: int) -> None:
        """Count one more saved row, which has so many generated tokens."""
        self._done += 1
        self._tokens += tokens
        self._bar.set_postfix_str(self._speed(), refresh=False)
        self._bar.update()

    def tick(self) -> None:
        self._bar.refresh()
        if self._bar.disable and (now := time.monotonic()) - self._logged >= LOG_SECONDS:
            self._logged = now
            figures = {"ncols": 0, "unit": "row", "postfix": self._speed(), "initial": self._initial}
            log.info("%s", tqdm.format_meter(self._done, self._total, now - self._started, **figures).strip())

    def close(self) -> None:
        self._bar.close()

    def summary(self) -> str:
        return f"Generated {self._tokens} tokens in {time.monotonic() - self._started:.2f} s."

    def _speed(self) -> str:
        return f"{self._tokens / max(time.monotonic() - self._started, 1e-3):.0f} tokens/s"
