"""Runs a call, and passes its output as events to a protocol's writer."""

import contextlib
from collections.abc import AsyncGenerator, Iterator

from vattn.runtime.api.calls.adapter import ResponseWriter
from vattn.runtime.api.calls.call import Call
from vattn.runtime.api.calls.events import Pooled, Start, Usage, events_of
from vattn.runtime.api.calls.json_parts import join_into_pieces
from vattn.runtime.errors import VattnError
from vattn.runtime.frontend.streaming import count_items, run_output_work
from vattn.runtime.outputs import CompletionOutput, PromptScores, RequestOutput


class Response:
    """The text of one call's response: all that `run` yields, and then all that `end` does.

    Output is written as soon as it is read, also when it cannot be sent yet. As text it takes a tenth of the memory.
    """

    def __init__(self, call: Call, writer: ResponseWriter) -> None:
        self.faults: list[VattnError] = []  # Why choices have failed.
        self._call, self._writer = call, writer
        self._usage = Usage(sum(generation.prompt_length for generation in call.generations))
        self._first_choices, self._num_choices = list[int](), 0  # The number of each prompt's first choice.
        for generation in call.generations:
            generation.streams_tool_calls = call.stream
            self._first_choices.append(self._num_choices)
            self._num_choices += generation.params.n
        self._unstarted = [generation.params.n for generation in call.generations]  # Choices, for each prompt.
        self._starts: dict[int, Start] = {}  # For the prompts of which only some choices have started.
        self._started: set[int] = set()  # The choices whose `Start` has been written.

    async def run(self) -> AsyncGenerator[str, None]:
        """Yields nothing unless the call is streamed. Closing this aborts the call."""
        async with contextlib.aclosing(self._call.outputs()) as pieces:
            async for index, piece in pieces:
                items = count_items(piece) + (len(piece.prompt_token_ids) if self._unstarted[index] else 0)
                for text in join_into_pieces(await run_output_work(items, self._write, index, piece)):
                    yield text

    def end(self) -> Iterator[str]:
        """Raises if every choice has failed. If only some have, the others are worth sending."""
        if len(self.faults) == self._num_choices:
            raise self.faults[0]
        return join_into_pieces(self._writer.end(self._usage))

    def _write(self, index: int, piece: RequestOutput) -> list[str]:
        parts = []
        for output in piece.outputs:
            choice = self._first_choices[index] + output.index
            if output.finish_reason == "error" and (
                fault := self._call.generations[index].requests[output.index].request_error
            ):
                self.faults.append(fault)
            if self._call.score_only:
                output = _without_tokens(output)
            events = events_of(output, self._call.stream)
            if piece.pooled is not None:
                events.insert(0, Pooled(piece.pooled))
            if choice not in self._started:
                self._started.add(choice)
                events.insert(0, self._start(index, piece))
            self._usage.completion_tokens += len(output.token_ids)
            parts += self._writer.write(choice, events, self._usage)
        return parts

    def _start(self, index: int, piece: RequestOutput) -> Start:
        if index not in self._starts:
            self._starts[index] = Start(piece.prompt, piece.prompt_token_ids, piece.prompt_scores or PromptScores())
            self._usage.cached_tokens += piece.num_cached_tokens
        self._unstarted[index] -= 1
        return self._starts[index] if self._unstarted[index] else self._starts.pop(index)


def _without_tokens(output: CompletionOutput) -> CompletionOutput:
    if output.finish_reason == "error":
        return CompletionOutput(output.index, finish_reason="error", stop_reason=output.stop_reason)
    return CompletionOutput(output.index, finish_reason="length")
