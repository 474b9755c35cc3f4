"""Finds how many tokens a step can have within a given time, from the times of the latest large steps.

That number depends on the model, the GPU and the lengths of the running requests, so it is measured while serving.
"""

from collections import deque
from statistics import median_low

from vattn.workers.spec.step_sizes import EFFICIENT_STEP_TOKENS, MATMUL_TILE_ROWS

TIMINGS = 5  # The median of this many ignores a step that captured a graph, or whose result was read late.


class StepTimer:
    """A step's fixed costs count as those of its tokens.

    So `max_tokens` errs towards the sizes that were timed, and comes closer as steps of the new size are timed.
    """

    def __init__(self, target_seconds: float) -> None:
        self._target_seconds = target_seconds
        self._token_seconds = deque[float](maxlen=TIMINGS)
        self._last_end = 0.0
        self.max_tokens: int | None = None  # until a step has been timed

    def record(self, tokens: int, sent: float, ended: float) -> None:
        """Take note of each step, in order. A step begins when it is sent, or when the step before it ends."""
        seconds, self._last_end = ended - max(sent, self._last_end), ended
        if tokens >= EFFICIENT_STEP_TOKENS and seconds > 0:  # a smaller step's time says little about a token's cost
            self._token_seconds.append(seconds / tokens)
            tiles = int(self._target_seconds / median_low(self._token_seconds)) // MATMUL_TILE_ROWS
            self.max_tokens = tiles * MATMUL_TILE_ROWS
