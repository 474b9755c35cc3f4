"""Works out which tokens a step's constrained requests may sample.

A mask depends on the token before it, which is still on the device when the step is sent. So the step only names its
constrained requests, and the workers hold its sampling back. The masks follow while its forward pass runs.
"""

import functools
import os
import weakref
from typing import TYPE_CHECKING

import numpy as np

from vattn.protos.worker_pb2 import Command, GrammarMasks
from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.scheduling.request import Request
from vattn.runtime.scheduling.scheduler import ScheduledStep, Scheduler
from vattn.runtime.text.grammar import matcher_error

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

MAX_THREADS = 8


class MaskBuilder:
    """Only the engine's thread uses it."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._words = -(-scheduler.limits.vocab_size // 32)
        # Each request's matcher, and the length of the request when the matcher last read its tokens.
        self._matchers: weakref.WeakKeyDictionary[Request, tuple[LLMatcher, int]] = weakref.WeakKeyDictionary()

    def masks_for(self, scheduled: ScheduledStep) -> Command:
        """The command that completes a step. Every step before it must have been recorded."""
        for request in [each for each in self._matchers if each.finish_reason]:
            del self._matchers[request]
        requests = [scheduled.requests[index] for index in scheduled.step.masked]
        # A request that has ended since may sample anything, as its token is dropped.
        masks = np.full((len(requests), self._words), -1, np.int32)
        live = {row: self._matcher(each) for row, each in enumerate(requests) if scheduled.is_valid_for(each)}
        if live and (grammar := requests[0].grammar):
            masks[list(live)] = self._compute(list(live.values()), grammar.mask_words)
        for row, matcher in live.items():
            if matcher.is_error():
                cause = matcher_error(matcher)
                requests[row].fault = InvalidRequestError(f"The schema or grammar could not be followed: {cause}")
                self._scheduler.finish(requests[row], "error")
        return Command(masks=GrammarMasks(bits=masks.tobytes()))

    def _matcher(self, request: Request) -> "LLMatcher":
        """The request's own matcher, once it has read all of the committed output."""
        assert request.grammar
        known = self._matchers.get(request)
        matcher, length = known or (request.grammar.initial_matcher.deep_copy(), request.prompt_length)
        if unread := request.tokens[length:]:
            matcher.consume_tokens(unread.tolist())
        self._matchers[request] = matcher, request.committed_length
        return matcher

    def _compute(self, matchers: list["LLMatcher"], words: int) -> np.ndarray:
        """llguidance computes the masks in parallel, and without the GIL."""
        from llguidance.numpy import fill_next_token_bitmask_par

        masks = np.empty((len(matchers), words), np.int32)
        fill_next_token_bitmask_par(self._threads, [(matcher, row) for row, matcher in enumerate(matchers)], masks)
        return masks[:, : self._words]

    @functools.cached_property
    def _threads(self) -> "LLExecutor":
        from llguidance import LLExecutor

        return LLExecutor(min(len(os.sched_getaffinity(0)), MAX_THREADS))
