"""What an engine has done, and how it stands. Plain numbers, written by the engine's loop alone."""

import bisect
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

SECONDS = tuple(float(f"{digits}e{power}") for power in range(-3, 4) for digits in (1, 1.5, 2, 3, 5, 7.5))
TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))


@dataclass
class Histogram:
    """counts[i] values were above bounds[i - 1] and at most bounds[i]; the last count is of those above all."""

    bounds: Sequence[float] = SECONDS
    counts: list[int] = field(init=False)
    total: float = 0.0

    def __post_init__(self) -> None:
        self.counts = [0] * (len(self.bounds) + 1)

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect.bisect_left(self.bounds, value)] += times
        self.total += value * times


@dataclass
class Stats:
    # Now. Bytes are one worker's.
    running: int = 0
    waiting: int = 0
    token_bytes: int = 0
    reserved_bytes: int = 0  # addresses
    ceiling_bytes: int = 0  # the most that the pool may hold
    pool_bytes: int = 0  # physical memory, mapped or not yet mapped
    mapped_bytes: int = 0
    running_bytes: int = 0  # mapped for running requests; the rest is idle slots'
    live_bytes: int = 0  # filled by running requests' tokens and states

    # Since the start.
    steps: int = 0
    prompt_tokens: int = 0
    generation_tokens: int = 0
    cached_tokens: int = 0  # prompt tokens that the prefix cache spared
    preemptions: int = 0
    restarts: int = 0  # times that new workers took over from lost ones
    stalled_steps: int = 0
    stalled_seconds: float = 0.0  # the device was idle while a step waited for its pages
    unused_share_total: float = 0.0  # 1 - live_bytes / running_bytes, summed over the steps
    peak_mapped_bytes: int = 0  # both since the last reset of the prefix cache
    peak_running_bytes: int = 0
    finished: Counter[str] = field(default_factory=Counter)  # by finish_reason
    queue_time: Histogram = field(default_factory=Histogram)
    time_to_first_token: Histogram = field(default_factory=Histogram)
    time_between_tokens: Histogram = field(default_factory=Histogram)
    request_time: Histogram = field(default_factory=Histogram)
    # These four are of requests that got a token. Time spent preempted counts.
    prefill_time: Histogram = field(default_factory=Histogram)  # from the first admission to the first token
    decode_time: Histogram = field(default_factory=Histogram)  # from the first token to the last
    inference_time: Histogram = field(default_factory=Histogram)  # both together
    time_per_output_token: Histogram = field(default_factory=Histogram)  # each one's mean, if it got two or more
    step_tokens: Histogram = field(default_factory=lambda: Histogram(TOKENS))
    longest_choice_tokens: Histogram = field(default_factory=lambda: Histogram(TOKENS))  # one value for each prompt
    request_prompt_tokens: Histogram = field(default_factory=lambda: Histogram(TOKENS))
    request_generation_tokens: Histogram = field(default_factory=lambda: Histogram(TOKENS))

    # Now, for models with recurrent layers or sliding windows.
    state_bytes: int = 0  # of one recurrent state; each running request and each snapshot has one
    snapshots: int = 0

    adapters: int = 0  # LoRA adapters on the device
    adapter_bytes: int = 0  # what they take of the pool; `mapped_bytes` leaves it out

    weight_bytes: int = 0  # on the device, while the engine is awake
    # Of all its workers together. The copy that a sleep at level 1 makes stays, awake too, until a sleep at level 2.
    host_weight_bytes: int = 0

    # Since the start, with speculation.
    drafts: int = 0  # times that a request had draft tokens in a step
    draft_tokens: int = 0
    accepted_tokens: int = 0
    accepted_by_position: list[int] = field(default_factory=list)  # empty without speculation

    # With prefill apart from decode. All but the role count since the start.
    role: str = ""  # "prefill" or "decode"
    transfers: int = 0  # prompts whose cache it has sent, or received, to the end
    transferred_tokens: int = 0
    transfer_seconds: float = 0.0  # of those prompts, from their admission
    transfer_fallbacks: int = 0  # long prompts that a decode engine computed itself, wholly or in part
