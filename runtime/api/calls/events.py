"""The events that a call's output is made of. Every protocol writes its response from these, streamed or not.

A choice's events begin with `Start` and end with `Finish`. The events of several choices may interleave.
"""

from dataclasses import dataclass

from vattn.runtime.outputs import CompletionOutput, TokenLogprobs


@dataclass(eq=False)
class Start:
    """A choice begins. The choices of one prompt get the same object, so what is written from it can be shared."""

    prompt: str | None  # None if it was given as token ids, or truncated.
    prompt_token_ids: list[int]
    prompt_logprobs: list[TokenLogprobs | None]  # Empty unless asked for, and short if the request failed early.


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

    index: int


@dataclass(slots=True)
class Tokens:
    """The tokens that were sampled. Their text may come in a later event, as while it could begin a stop string."""

    ids: list[int]
    logprobs: list[TokenLogprobs]  # Empty unless asked for.


@dataclass(slots=True)
class Finish:
    reason: str  # These two are CompletionOutput's finish_reason and stop_reason.
    stop_reason: str | int | None


Event = Start | Reasoning | Text | ToolCallStart | ToolCallArguments | ToolCallEnd | Tokens | Finish


@dataclass(slots=True)
class Usage:
    """The call's totals so far. They come with each group of events, and at the end."""

    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0


def events_of(output: CompletionOutput, earlier_tool_calls: int) -> list[Event]:
    """The events for a piece of one choice, apart from `Start`."""
    events: list[Event] = []
    if output.reasoning:
        events.append(Reasoning(output.reasoning))
    if output.text:
        events.append(Text(output.text))
    for index, tool_call in enumerate(output.tool_calls, earlier_tool_calls):
        start = ToolCallStart(index, tool_call.id, tool_call.name)
        events += start, ToolCallArguments(index, tool_call.arguments), ToolCallEnd(index)
    events.append(Tokens(output.token_ids, output.logprobs or []))
    if output.finish_reason:
        events.append(Finish(output.finish_reason, output.stop_reason))
    return events
