"""A load of agent conversations, which begin at random times. Each turn is sent after the reply before it has ended.

A conversation lasts about as long as a short run does. So that such a run still measures a steady state, the load is
brought to its full rate at once, and it goes on until the last measured request has ended.
"""

import asyncio
import itertools
import random
import time
from collections.abc import AsyncGenerator, Coroutine, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from vattn.bench import workloads
from vattn.bench.arrivals import Arrival, Prompts, schedule, sleep_until
from vattn.bench.completions import Completions, Stream
from vattn.bench.traces import Row
from vattn.runtime.errors import ConfigError

# A hybrid model caches its state at the end of a shared prompt only once it has seen other prompts branch off there.
SYSTEM_PROMPT_USES = 3


@dataclass(frozen=True)
class Conversations:
    tool_seconds: float  # the mean time from a reply's end to the next turn
    ramp_up_seconds: float
    system_prompt_tokens: int = workloads.AGENT_SYSTEM_TOKENS
    turns: int = workloads.AGENT_TURNS
    new_tokens: int = workloads.TOOL_RESULT_TOKENS
    output_tokens: int = workloads.AGENT_OUTPUT_TOKENS

    def check_context(self, max_model_len: int | None) -> None:
        length = self.system_prompt_tokens + self.turns * (self.new_tokens + self.output_tokens)
        if max_model_len and length > max_model_len:
            raise ConfigError(f"A conversation grows to {length} tokens, but the server's context is {max_model_len}.")


class Turn(NamedTuple):
    arrival: Arrival
    stream: Stream


class ConversationRun:
    """One run, at `rate` requests a second. Its times are seconds after `start`, which is the end of the ramp-up."""

    def __init__(
        self, server: Completions, shape: Conversations, prompts: Prompts, rate: float, duration: float
    ) -> None:
        self._server, self._shape, self._prompts = server, shape, prompts
        self._rate, self._duration = rate, duration
        self._system_prompt = prompts.random(shape.system_prompt_tokens)
        self._tasks: list[asyncio.Task[None]] = []
        self._sent = self._unfinished = 0  # all requests, and the measured ones that have yet to end
        self._turn_ended = asyncio.Event()
        self.start = time.perf_counter()
        self.lag = 0.0  # the longest that a request was sent after it was due

    async def measure(self) -> list[Turn]:
        """The requests that were due within the duration, and any other that failed. The rest are hung up on."""
        for _ in range(SYSTEM_PROMPT_USES):
            prompt = self._system_prompt + self._prompts.random(self._shape.new_tokens)
            if error := (await self._server.stream(self._server.body(prompt, 1))).error:
                raise error
        self.start = time.perf_counter() + self._shape.ramp_up_seconds
        measured: list[Turn] = []

        async def record(turns: AsyncGenerator[Turn, None]) -> None:
            async for turn in turns:
                if self._is_measured(turn.arrival.time) or turn.stream.error:
                    measured.append(turn)

        def spawn(work: Coroutine[None, None, None]) -> None:
            self._tasks.append(group.create_task(work))

        async def begin_conversations() -> None:
            for number, due in enumerate(self._start_times()):
                spawn(record(self.converse(due, self._shape.turns, seed=f"whole {number}")))
                await sleep_until(self.start + due)

        async def ramp_up() -> None:
            """Stands in for the conversations that would have begun before the run, and have only some turns left."""
            turns_left = itertools.cycle(range(1, self._shape.turns))
            for number in range(int(self._shape.ramp_up_seconds * self._rate)):
                await sleep_until(self.start + (due := number / self._rate - self._shape.ramp_up_seconds))
                if self._sent < number:
                    spawn(record(self.converse(due, next(turns_left), seed=f"partial {number}")))

        async with asyncio.TaskGroup() as group:
            spawn(begin_conversations())
            spawn(ramp_up())
            await sleep_until(self.start + self._duration)
            while self._unfinished or not measured:
                self._turn_ended.clear()
                await self._turn_ended.wait()
            for task in self._tasks:
                task.cancel()
        return measured

    async def converse(self, due: float, turns: int, seed: str) -> AsyncGenerator[Turn, None]:
        """Yields each turn when its reply has ended. A turn that fails ends the conversation."""
        shape, history, tool_times = self._shape, self._system_prompt, random.Random(seed)
        for _ in range(turns):
            prompt = history + self._prompts.random(shape.new_tokens)
            body = self._server.body(prompt, shape.output_tokens)
            self._unfinished += self._is_measured(due)
            self.lag = max(self.lag, await sleep_until(self.start + due))
            self._sent += 1
            stream = await self._server.stream(body)
            self._unfinished -= self._is_measured(due)
            self._turn_ended.set()
            yield Turn(Arrival(due, Row(len(prompt), shape.output_tokens), 0), stream)
            if stream.error:
                return
            history = prompt + stream.token_ids
            due = time.perf_counter() - self.start + shape.tool_seconds * tool_times.expovariate(1)

    def _is_measured(self, due: float) -> bool:
        return 0 <= due < self._duration

    def _start_times(self) -> Iterator[float]:
        """Poisson times, as many within the duration as the rate asks for. They repeat before it and after it."""
        rate, earliest = self._rate / self._shape.turns, -self._shape.ramp_up_seconds
        times = [arrival.time for arrival in schedule([Row(0, 0)], rate, self._duration, poisson=True)]
        period = len(times) / rate
        for repetition in itertools.count(int(earliest // period)):
            yield from (due for each in times if (due := repetition * period + each) >= earliest)
