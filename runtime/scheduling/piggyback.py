"""Spreads prompts over the steps that decoding needs anyway, within a limit on the delay of their first tokens.

A step of few decodes takes as long as reading the weights, so a small chunk of a prompt adds little to it. Each prompt
that can start gets a deadline in steps, and the token budget is the least that meets all deadlines. So the rule needs
no output lengths, and prefill cannot fall behind: a large backlog gets the full budget.
"""

from collections.abc import Iterable, Sequence
from itertools import chain

from vattn.kvmem.geometry import round_up
from vattn.runtime.scheduling.queue import MAX_CANDIDATES
from vattn.runtime.scheduling.request import Request
from vattn.workers.spec.step_sizes import EFFICIENT_STEP_TOKENS
from vattn.workers.spec.worker_config import WorkerConfig, WorkerInfo

MEMORY_BOUND_TOKENS = 256  # up to about this many rows, a dense model's matmuls take as long as reading their weights
MAX_RUNNING = 192  # more requests leave too few of those rows to a prompt
# Requests that arrive together end soonest if they are prefilled at once. So prompts piggyback only on a request that
# has already generated this many tokens.
MIN_GENERATED_TOKENS = 16
# Attention for a small chunk fills only part of the GPU. In a longer prompt that costs more than the matmuls save.
MAX_LENGTH_FOR_SMALL_CHUNKS = 8192
UNSTREAMED_FACTOR = 16  # an unstreamed prompt may take up to this many times the steps of a streamed one


def has_cheap_mixed_steps(config: WorkerConfig, info: WorkerInfo) -> bool:
    """Whether a small chunk adds only its own arithmetic to a decoding step, which has time to spare for that.

    A chunk makes a mixture of experts read more weights, and without CUDA graphs a step costs its launches. A pipeline
    has steps without decodes, and with speculation the drafts use the spare time.
    """
    is_dense = not (config.model.moe or config.model.runs_on_transformers)  # On the fallback, it is not known.
    return is_dense and info.prefills_in_graphs and config.pipeline_parallel_size == 1 and not config.speculative_config


def piggyback_budget(
    running: Sequence[Request], startable: Iterable[tuple[Request, int]], max_steps: int, budget: int
) -> int:
    """Lower the step's `budget` as far as the deadlines allow, and count the step against each prompt that it slows.

    `startable` has the waiting requests that could be admitted now, in order, each with the tokens that it must
    compute. A streamed prompt is slowed in at most `max_steps` steps.
    """
    if len(running) > MAX_RUNNING or not any(map(_has_decoded_for_long, running)):
        return budget
    prompts = [(request, request.num_uncomputed_tokens) for request in running if request.is_prefilling]
    slowed: list[Request] = []
    num_decodes, backlog, lowered = len(running) - len(prompts), 0, 0
    for request, tokens in chain(prompts, startable):
        steps_left = _allowed_steps(request, max_steps) - request.piggybacked_steps
        # An image may not fit a small step, and a paced call has a plan of its own.
        if steps_left <= 0 or request.images or request.group.paced:
            return budget
        backlog += tokens
        is_short = request.committed_length <= MAX_LENGTH_FOR_SMALL_CHUNKS
        multiple = MEMORY_BOUND_TOKENS if is_short else EFFICIENT_STEP_TOKENS
        lowered = max(lowered, round_up(num_decodes + -(-backlog // steps_left), multiple))
        slowed.append(request)
        if lowered >= budget or len(slowed) == MAX_CANDIDATES:  # the queue may have more than its candidates
            return budget
    for request in slowed:
        request.piggybacked_steps += 1
    return lowered or budget


def _allowed_steps(request: Request, max_steps: int) -> int:
    """Without a stream, only the request's end is seen. If its output must be short, it still cannot wait long."""
    if request.streaming:
        return max_steps
    return min(max(request.max_tokens_left, max_steps), UNSTREAMED_FACTOR * max_steps)


def _has_decoded_for_long(request: Request) -> bool:
    return request.committed_length - request.prompt_length >= MIN_GENERATED_TOKENS and not request.is_prefilling
