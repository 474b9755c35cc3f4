"""The clients of benchmarks/soak.py."""

import asyncio
import contextlib
import itertools
import math
import random
import sys
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from benchmarks.setups import PICTURE_TOKENS, TWO_TOKENS, Setup, picture_marker
from vattn import AsyncLLM, EngineError, LoRARequest, SamplingParams
from vattn.runtime.outputs import CompletionOutput, RequestOutput

REQUEST_TIMEOUT_SECONDS = 300
SECONDS_BETWEEN_CONTROLS = 3  # on average
MAX_LOGPROB_ERROR = 0.01  # in float32
SAMPLING_CHOICES: list[dict[str, Any]] = [
    *[{"temperature": 0}] * 4,
    {"temperature": 0, "logprobs": 2},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 1, "top_k": 20, "frequency_penalty": 0.3},
    {"temperature": 1, "n": 3},
]
FAILURES = ("wrong", "unanswered", "scored differently")


class Load:
    """Clients that each send one request after another."""

    def __init__(self, llm: AsyncLLM, setup: Setup, clients: int, seed: int) -> None:
        self._llm, self._setup, self._clients, self._rng = llm, setup, clients, random.Random(seed)
        self._context, self._sent = llm.max_model_len, itertools.count()
        self._earlier: deque[tuple[list[int], LoRARequest | None]] = deque(maxlen=24)  # prompts and conversations
        self.outcomes: Counter[str] = Counter()

    async def run(self, keep_running: Callable[[], bool]) -> None:
        self._sent = itertools.count()

        async def client() -> None:
            while keep_running():
                try:
                    outcome = await asyncio.wait_for(self._request(), REQUEST_TIMEOUT_SECONDS)
                except TimeoutError:
                    outcome = "unanswered"
                self.outcomes[outcome] += 1

        await asyncio.gather(*(client() for _ in range(self._clients)))

    def _length(self, most: int) -> int:
        return int(math.exp(self._rng.uniform(0, math.log(most))))

    def _new_tokens(self, length: int) -> list[int]:
        return self._rng.choices(range(self._setup.vocabulary), k=length)

    def _prompt(self, room: int) -> tuple[list[int], LoRARequest | None]:
        rng, start, adapters = self._rng, [], [None, *self._setup.adapters]
        adapter = rng.choice(adapters)
        if self._earlier and rng.random() < 0.5:  # the next turn, or a branch
            start, own_adapter = rng.choice(self._earlier)
            start = start[: rng.choice([len(start), rng.randint(1, len(start))])]
            adapter = own_adapter if rng.random() < 0.8 else adapter
        length = rng.randint(room // 2, room) if rng.random() < 0.004 else self._length(self._context // 8)
        prompt = start + self._new_tokens(length)
        sizes = itertools.accumulate(PICTURE_TOKENS if token < 0 else 1 for token in prompt)
        prompt = prompt[: sum(size <= room for size in sizes)]
        self._earlier.append((prompt, adapter))
        return prompt, adapter

    def _sampling(self) -> dict[str, Any]:
        return self._rng.choice(SAMPLING_CHOICES)

    def _output_length(self) -> int:
        return self._length(self._context // 64)

    async def _request(self) -> str:
        rng, tokens = self._rng, self._output_length()
        index, sampling = next(self._sent), self._sampling()
        if index % 500 == 0:  # choices that are admitted together, and then outgrow the pool
            sampling, tokens = {"n": 32}, self._context // 16
        prompt, adapter = self._prompt(self._context - tokens - 1)
        sampling = sampling | {"seed": rng.getrandbits(32), "lora_request": adapter}
        params = SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False, **sampling)
        # One in ten is aborted in mid-stream, and one in twenty after a moment, which is mostly while it is queued.
        wanted = rng.randint(1, tokens) if index % 10 == 5 else math.inf
        result = RequestOutput("", None, [])
        try:
            async with (
                asyncio.timeout(rng.uniform(0, 0.05) if index % 20 == 7 else None),
                contextlib.aclosing(self._llm.stream(self._setup.prompt(prompt), params)) as pieces,
            ):
                async for piece in pieces:
                    result.add(piece)
                    if result.outputs and len(result.outputs[0].token_ids) >= wanted and not piece.finished:
                        return "aborted"
        except TimeoutError:
            return "aborted"
        self._earlier.append((prompt + self._setup.as_prompt(result.outputs[0].token_ids), adapter))
        if [(each.finish_reason, len(each.token_ids)) for each in result.outputs] != [("length", tokens)] * params.n:
            return "wrong"
        return await self._checked(prompt, adapter, result.outputs[-1])

    async def _checked(self, prompt: list[int], adapter: LoRARequest | None, output: CompletionOutput) -> str:
        """The outcome of a request that has all its tokens."""
        return "answered"


class FeatureLoad(Load):
    """For a setup of benchmarks/setups.py. It adds images, pauses and sleeps, and checks the values of some outputs."""

    _sleeps = 0  # It rises before each sleep and after each wake, so it is odd while the engine may refuse requests.

    async def run(self, keep_running: Callable[[], bool]) -> None:
        async def control() -> None:
            while keep_running():
                await asyncio.sleep(self._rng.uniform(0, 2 * SECONDS_BETWEEN_CONTROLS))
                await asyncio.wait_for(self._control(), REQUEST_TIMEOUT_SECONDS)
                self.outcomes["controls"] += 1

        await asyncio.gather(super().run(keep_running), control())

    async def _control(self) -> None:
        """None of these may change a request's output."""
        llm, rng = self._llm, self._rng
        match rng.choice(["reset", "pause", "sleep", "sleep"]):
            case "reset":
                await llm.reset_prefix_cache()
            case "pause":
                await llm.pause_generation(mode="keep", clear_cache=rng.random() < 0.5)
                await llm.resume_generation()
            case "sleep":
                self._sleeps += 1
                await llm.sleep(rng.choice([0, 1, 2]), rng.choice(["keep", "keep", "wait"]))
                await llm.wake_up()
                self._sleeps += 1

    def _new_tokens(self, length: int) -> list[int]:
        tokens = super()._new_tokens(length)
        if self._setup.image_token and self._rng.random() < 0.15:
            tokens.insert(self._rng.randint(0, length), picture_marker(self._rng))
        return tokens

    def _sampling(self) -> dict[str, Any]:
        sampling = super()._sampling() | (TWO_TOKENS if self._rng.random() < 0.5 else {})
        return sampling | ({"logprobs": 0} if self._rng.random() < 0.25 else {})

    def _output_length(self) -> int:
        return self._length(self._context // 16)  # Some outputs are longer than a sliding window.

    async def _request(self) -> str:
        sleeps = self._sleeps
        try:
            return await super()._request()
        except EngineError as error:
            if "asleep" not in str(error) or (sleeps == self._sleeps and sleeps % 2 == 0):
                raise
        while self._sleeps % 2:
            await asyncio.sleep(0.05)
        return "refused while asleep"

    async def _checked(self, prompt: list[int], adapter: LoRARequest | None, output: CompletionOutput) -> str:
        """Score the output as a prompt, which uses no draft, snapshot or cached token, and compare the two."""
        if not output.logprobs or not (tokens := self._setup.as_prompt(output.token_ids)):
            return "answered"
        params = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False, cache_salt=str(self._rng.random()))
        (scored,) = await self._llm.generate([self._setup.prompt(prompt + tokens)], params, lora_request=adapter)
        rows = zip(tokens, output.logprobs, scored.prompt_logprobs[-len(tokens) :], strict=False)
        errors = [abs(streamed[token].logprob - found[token].logprob) for token, streamed, found in rows]
        self.outcomes["scored"] += 1
        if max(errors) <= MAX_LOGPROB_ERROR:
            return "answered"
        print(f"The output {tokens} of {prompt} with {adapter} is off by {errors}.", file=sys.stderr, flush=True)
        return "scored differently"
