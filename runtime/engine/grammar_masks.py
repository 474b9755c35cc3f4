"""Which tokens a step's constrained requests may draw.

A mask needs the token before it, which is still on the device when the step is sent. So the step only names its
constrained rows, and the workers hold its sampling back. The masks follow while its forward pass runs.
"""

import functools
import os
from typing import TYPE_CHECKING

import numpy as np

from vattn.protos.worker_pb2 import Step
from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.scheduling.request import Request
from vattn.runtime.scheduling.scheduler import Scheduled, Scheduler
from vattn.runtime.text.grammar import matcher_error

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

MOST_THREADS = 8


class Masks:
    """For the engine's thread."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._words = -(-scheduler.limits.vocab_size // 32)

    def following(self, scheduled: Scheduled) -> Step:
        """The message that completes a step. Every step before it must have been recorded."""
        requests = [scheduled.requests[index] for index in scheduled.step.masked]
        # A request that has ended since may draw anything, as its token is dropped.
        masks = np.full((len(requests), self._words), -1, np.int32)
        live = {row: _caught_up(request) for row, request in enumerate(requests) if scheduled.counts_for(request)}
        if live and (grammar := requests[0].grammar):
            masks[list(live)] = self._compute(list(live.values()), grammar.mask_words)
        for row, matcher in live.items():
            if matcher.is_error():
                cause = matcher_error(matcher)
                requests[row].fault = InvalidRequestError(f"The schema or grammar could not be followed: {cause}")
                self._scheduler.finish(requests[row], "error")
        return Step(masks=masks.tobytes())

    def _compute(self, matchers: list["LLMatcher"], words: int) -> np.ndarray:
        """In parallel, and without the GIL."""
        from llguidance.numpy import fill_next_token_bitmask_par

        masks = np.empty((len(matchers), words), np.int32)
        fill_next_token_bitmask_par(self._executor, [(matcher, row) for row, matcher in enumerate(matchers)], masks)
        return masks[:, : self._words]

    @functools.cached_property
    def _executor(self) -> "LLExecutor":
        from llguidance import LLExecutor

        return LLExecutor(min(len(os.sched_getaffinity(0)), MOST_THREADS))


def _caught_up(request: Request) -> "LLMatcher":
    """Its own matcher, which has read all of its output. A preemption changes neither; a restart drops it."""
    assert request.grammar
    if not request.matcher:
        request.matcher = request.grammar.initial_matcher.deep_copy()
        if output := request.tokens[request.prompt_length :]:
            request.matcher.consume_tokens(output.tolist())
    else:
        request.matcher.consume_token(request.tokens[-1])  # there is one mask for each token
    return request.matcher
