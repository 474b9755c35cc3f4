"""Works out which tokens a step's masked requests may sample: those with a grammar, bad words or allowed token ids.

A mask depends on the token before it, which is still on the device when the step is sent. So the step only names its
masked requests, and the workers hold its sampling back. The masks follow while its forward pass runs.
"""

import functools
import os
import weakref
from typing import TYPE_CHECKING

import numpy as np

from vattn.protos.worker_pb2 import Command, TokenMasks
from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.scheduling.request import Request
from vattn.runtime.scheduling.scheduler import ScheduledStep, Scheduler
from vattn.runtime.text.grammar import matcher_error
from vattn.runtime.token_filter import TokenFilter, ban

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

MAX_THREADS = 8


class MaskBuilder:
    """Only the engine's loop uses it."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._words = -(-scheduler.limits.vocab_size // 32)
        # Each request's matcher, and the length of the request when the matcher last read its tokens.
        self._matchers: weakref.WeakKeyDictionary[Request, tuple[LLMatcher, int]] = weakref.WeakKeyDictionary()
        # These are made only once a request runs, since a call may have thousands of filters.
        self._base_masks: weakref.WeakKeyDictionary[Request, np.ndarray] = weakref.WeakKeyDictionary()

    def masks_for(self, scheduled: ScheduledStep) -> Command:
        """The command that completes a step. The earlier tokens of its requests must have been recorded."""
        for known in self._matchers, self._base_masks:
            for request in [each for each in known if each.finish_reason]:
                del known[request]
        requests = [scheduled.requests[index] for index in scheduled.step.masked]
        # A request that has ended since may sample anything, as its token is dropped.
        masks = np.full((len(requests), self._words), -1, np.int32)
        live = {row: each for row, each in enumerate(requests) if scheduled.is_valid_for(each)}
        self._apply_grammars(masks, {row: each for row, each in live.items() if each.grammar})
        for row, request in live.items():
            if request.token_filter and not request.finish_reason:
                self._apply_filter(masks[row], request, request.token_filter)
        return Command(masks=TokenMasks(bits=masks.tobytes()))

    def _apply_grammars(self, masks: np.ndarray, requests: dict[int, Request]) -> None:
        """`requests` are by their rows of `masks`."""
        matchers = [self._matcher(each) for each in requests.values()]
        if requests and (grammar := next(iter(requests.values())).grammar):
            masks[list(requests)] = self._compute(matchers, grammar.mask_words)
        for request, matcher in zip(requests.values(), matchers, strict=True):
            if matcher.is_error():
                self._fail(request, f"The schema or grammar could not be followed: {matcher_error(matcher)}")

    def _apply_filter(self, mask: np.ndarray, request: Request, token_filter: TokenFilter) -> None:
        if (base_mask := self._base_masks.get(request)) is None:
            base_mask = self._base_masks[request] = token_filter.base_mask()
        mask &= base_mask
        if banned := token_filter.banned_after(request.tokens, request.prompt_length):
            ban(mask, banned)
        output_length = request.committed_length - request.prompt_length
        if is_too_short := output_length < request.params.min_tokens:
            ban(mask, request.stop_ids)  # The workers ban these too, so they do not count as tokens that are left.
        if not mask.any():
            mask[:] = -1  # The workers still sample for it, and must not get a row without a finite logit.
            rules = {
                "allowed_token_ids": request.params.allowed_token_ids,
                "bad_words": request.params.bad_words,
                "min_tokens": is_too_short,
                "the schema or grammar": request.grammar,
            }
            names = " and ".join(name for name, applies in rules.items() if applies)
            self._fail(request, f"No token is left to sample at position {output_length} of the output, under {names}.")

    def _fail(self, request: Request, message: str) -> None:
        request.request_error = InvalidRequestError(message)
        self._scheduler.finish(request, "error")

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
