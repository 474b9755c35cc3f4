"""How many tokens a step should have, where fewer than the most serve its requests better."""

from collections.abc import Collection
from itertools import accumulate, chain, islice

from vattn.kvmem.geometry import round_up
from vattn.runtime.scheduling.queue import OVERTAKEN, Waiting
from vattn.runtime.scheduling.request import Request

UNIT = 512  # from here on, a token costs what it does in the largest step
TILE = 128  # rows that matmuls take at a time
SMOOTH = 1536  # tokens in a step that streams wait for
CATCH_UP = 4  # steps in which a backlog of prompts is read all the same
LONGEST_QUEUE = 1024  # a longer one is not worth going through at every step


def step_size(running: Collection[Request], waiting: Waiting, seats: int, most: int) -> int:
    """`seats` is how many more requests may run."""
    unread = [request for request in running if request.unread > 1]
    if not (unread or (waiting and seats)):
        return most
    size = min(_for_a_batch(running, unread, waiting) or most, most)
    if any(request.streaming and request.unread < 2 for request in running):
        prompts = [request.unread for request in chain(unread, islice(waiting, seats))]
        passing = _passing(unread, waiting, most - len(running)) if seats else 0
        size = min(size, max(_for_streams(len(running), prompts), len(running) + 2 * passing))
    return size


def _for_a_batch(running: Collection[Request], unread: list[Request], waiting: Waiting) -> int | None:
    """Just enough for a batch to end with its longest running request. None if the prompts cannot wait.

    A step reads all the weights however few tokens it has, so prompts cost least when they are spread over the
    steps that decoding needs anyway.
    """
    if len(waiting) > LONGEST_QUEUE:
        return None
    call, tokens, pace, steps = None, 0, 0, 0
    for request in chain(unread, waiting):
        if call is None and request.call.batch:
            call = request.call
            steps = max((each.tokens_left for each in running if each.call is call and each.unread < 2), default=0)
        if request.call is not call or request.tokens_left >= steps:
            return None
        tokens += request.unread
        pace = max(pace, tokens // (steps - request.tokens_left))
    return round_up(len(running) + max(pace, 1), UNIT)


def _for_streams(running: int, prompts: list[int]) -> int:
    """A stream stands still for as long as a step takes. Only many prompts are worth that, and never one long one."""
    backlog = sum(min(tokens, 2 * SMOOTH) for tokens in prompts)
    catching_up = round_up(running + -(-backlog // CATCH_UP), UNIT)
    # A prompt's first token comes when its step ends, so the step ends with it if that leaves the step large enough.
    end = next((running + tokens for tokens in accumulate(prompts) if running + tokens >= UNIT), UNIT)
    return max(min(round_up(end, TILE), SMOOTH), catching_up)


def _passing(unread: list[Request], waiting: Waiting, most: int) -> int:
    """The tokens of a prompt that could pass a long one in the largest step, where it may have up to half."""
    long = next((request for request in unread if request.unread > most), None)
    others = waiting.passing(long, OVERTAKEN) if long else ()
    return next((request.unread for request in others if 2 * request.unread <= most), 0)
