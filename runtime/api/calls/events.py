"""The events that a call's output is made of. Every protocol writes its response from these, streamed or not.

A choice's events begin with `Start` and end with `Finish`. The events of several choices may interleave.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from vattn.runtime.outputs import CompletionOutput, PromptScores, TokenLogprobs, ToolCall, ToolCallDelta, Vector


@dataclass(eq=False)
class Start:
    """A choice begins. The choices of one prompt get the same object, so what is written from it can be shared."""

    prompt: str | None  # None if it was given as token ids, or truncated.
    prompt_token_ids: list[int]
    prompt_logprobs: PromptScores  # Empty unless asked for.


@dataclass(slots=True)
class Reasoning:
    text: str


@dataclass(slots=True)
class Text:
    text: str


@dataclass(slots=True)
class ToolCallStart:
    index: int  # Counts the tool calls of one choice.
    id: str
    name: str


@dataclass(slots=True)
class ToolCallArguments:
    index: int
    text: str  # The next part of the arguments' JSON.


@dataclass(slots=True)
class ToolCallEnd:
    """The tool call is complete. One that is cut off has no such event."""

    id: str


@dataclass(slots=True)
class Tokens:
    """The tokens that were sampled. Their text may come in a later event, as while it could begin a stop string."""

    ids: list[int]
    logprobs: list[TokenLogprobs]  # Empty unless asked for.


@dataclass(slots=True)
class Pooled:
    """A pooling model's result for the prompt: an embedding, or a cross-encoder's one score."""

    vector: Vector


@dataclass(slots=True)
class Finish:
    reason: str  # These two are CompletionOutput's finish_reason and stop_reason.
    stop_reason: str | int | None


Event = Start | Reasoning | Text | ToolCallStart | ToolCallArguments | ToolCallEnd | Tokens | Pooled | Finish


@dataclass(slots=True)
class Usage:
    """The call's totals so far. They come with each group of events, and at the end."""

    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0


def events_of(output: CompletionOutput, streamed: bool) -> list[Event]:
    """The events for a piece of one choice, apart from `Start`. A stream's tool calls come as they are written."""
    events: list[Event] = []
    if output.reasoning:
        events.append(Reasoning(output.reasoning))
    if output.text:
        events.append(Text(output.text))
    if output.tool_calls or output.tool_call_deltas:
        whole = [
            ToolCallDelta(index, each.id, each.name, each.arguments) for index, each in enumerate(output.tool_calls)
        ]
        events += _tool_call_events(output.tool_call_deltas if streamed else whole, output.tool_calls)
    events.append(Tokens(output.token_ids, output.logprobs or []))
    if output.finish_reason:
        events.append(Finish(output.finish_reason, output.stop_reason))
    return events


def _tool_call_events(deltas: list[ToolCallDelta], completed: list[ToolCall]) -> Iterator[Event]:
    """Each completed tool call ends before the next one starts."""
    completed_ids = {tool_call.id for tool_call in completed}
    open_ids = completed_ids - {delta.id for delta in deltas}  # It may have started in an earlier piece.
    for delta in deltas:
        if delta.id and delta.name:
            yield from map(ToolCallEnd, open_ids)
            open_ids = completed_ids & {delta.id}
            yield ToolCallStart(delta.index, delta.id, delta.name)
        if delta.arguments:
            yield ToolCallArguments(delta.index, delta.arguments)
    yield from map(ToolCallEnd, open_ids)
