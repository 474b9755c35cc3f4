"""Chooses a step's token budget. Two kinds of work are better served by less than --max-num-batched-tokens.

A stream gets no token while a step runs, so steps are kept short while one is being answered. And a paced call, which
has several unstreamed requests with known max_tokens, ends soonest if its prefill is spread over the steps that its
decoding needs anyway: a step reads all the weights however few tokens it has. `piggyback.py` may then lower the
budget further, for the prompts of other calls.
"""

from collections.abc import Collection
from itertools import accumulate, chain, islice

from vattn.kvmem.geometry import round_up
from vattn.runtime.scheduling.images import longest_whole_image
from vattn.runtime.scheduling.queue import WaitingQueue
from vattn.runtime.scheduling.request import Request
from vattn.workers.spec.step_sizes import EFFICIENT_STEP_TOKENS, MATMUL_TILE_ROWS, MAX_STEP_TOKENS_WHILE_STREAMING

BACKLOG_STEPS = 4  # even while streaming, the budget is raised so that a backlog of prompts takes this many steps
MAX_PACED_QUEUE = 1024  # waiting requests; going through more at every step costs more than planning gains


def token_budget(
    running: Collection[Request],
    waiting: WaitingQueue,
    free_sequences: int,
    max_budget: int,
    num_drafts: int,
    timed_limit: int | None,
) -> int:
    """`timed_limit` is the most tokens that a step computes in the time for which a stream may wait, if it is known.

    Whatever lowers the budget, it has room for a prompt beside the running requests and their `num_drafts` each.
    """
    prefilling = [request for request in running if request.is_prefilling]
    if not (prefilling or (waiting and free_sequences)):
        return max_budget
    decode_tokens = len(running) * (1 + num_drafts)
    budget = min(_for_a_paced_call(running, prefilling, waiting, decode_tokens) or max_budget, max_budget)
    if any(request.streaming and not request.is_prefilling for request in running):
        prompts = [request.num_uncomputed_tokens for request in chain(prefilling, islice(waiting, free_sequences))]
        short_prompt = (
            _overtaking_prompt_length(prefilling, waiting, max_budget - decode_tokens) if free_sequences else 0
        )
        for_streams = _while_streaming(decode_tokens, prompts)
        if timed_limit is not None:  # Prompts must go on even if the decodes alone take longer than that.
            least = round_up(decode_tokens + MATMUL_TILE_ROWS, EFFICIENT_STEP_TOKENS)
            for_streams = min(for_streams, max(timed_limit, least))
        budget = min(budget, max(for_streams, decode_tokens + 2 * short_prompt))
    if budget == max_budget:
        return budget
    upcoming = chain(prefilling, islice(waiting.candidates(), free_sequences))
    whole = max((longest_whole_image(each.images, each.num_computed_tokens) for each in upcoming), default=0)
    return min(max(budget, decode_tokens + whole), max_budget)


def _for_a_paced_call(
    running: Collection[Request], prefilling: list[Request], waiting: WaitingQueue, decode_tokens: int
) -> int | None:
    """The least budget with which all of the call's requests end no later than its longest running one.

    None if the prompts cannot wait: they belong to another call, or one of them would end last.
    """
    if len(waiting) > MAX_PACED_QUEUE:
        return None
    call, prompt_tokens, tokens_per_step, steps_left = None, 0, 0, 0
    for request in chain(prefilling, waiting):
        if call is None and request.group.paced:
            call = request.group
            decoding = (each for each in running if each.group is call and not each.is_prefilling)
            steps_left = max((each.max_tokens_left for each in decoding), default=0)
        if request.group is not call or request.max_tokens_left >= steps_left:
            return None
        prompt_tokens += request.num_uncomputed_tokens
        tokens_per_step = max(tokens_per_step, prompt_tokens // (steps_left - request.max_tokens_left))
    return round_up(decode_tokens + max(tokens_per_step, 1), EFFICIENT_STEP_TOKENS)


def _while_streaming(decode_tokens: int, prompts: list[int]) -> int:
    """Many waiting prompts raise the budget. A single long prompt does not, since each counts only up to a cap."""
    backlog = sum(min(tokens, 2 * MAX_STEP_TOKENS_WHILE_STREAMING) for tokens in prompts)
    for_the_backlog = round_up(decode_tokens + -(-backlog // BACKLOG_STEPS), EFFICIENT_STEP_TOKENS)
    # A prompt's first token waits for its whole step, so the step ends with a prompt once it is large enough.
    ends = (decode_tokens + tokens for tokens in accumulate(prompts))
    end = next((each for each in ends if each >= EFFICIENT_STEP_TOKENS), EFFICIENT_STEP_TOKENS)
    return max(min(round_up(end, MATMUL_TILE_ROWS), MAX_STEP_TOKENS_WHILE_STREAMING), for_the_backlog)


def _overtaking_prompt_length(prefilling: list[Request], waiting: WaitingQueue, max_budget: int) -> int:
    """The length of a waiting prompt that could overtake a long one, with up to half of a full step. Else 0."""
    long = next((request for request in prefilling if request.num_uncomputed_tokens > max_budget), None)
    lengths = (request.num_uncomputed_tokens for request in (waiting.candidates(overtaking=long) if long else ()))
    return next((length for length in lengths if 2 * length <= max_budget), 0)
