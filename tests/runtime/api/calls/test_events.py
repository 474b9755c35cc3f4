from vattn.runtime.api.calls.events import Tokens, ToolCallArguments, ToolCallEnd, ToolCallStart, events_of
from vattn.runtime.outputs import CompletionOutput, ToolCall, ToolCallDelta


def test_a_tool_call_ends_before_the_next_starts_and_an_unfinished_one_does_not_end():
    deltas = [ToolCallDelta(0, arguments="}"), ToolCallDelta(1, "b", "g", "{}"), ToolCallDelta(2, "c", "h", "{")]
    completed = [ToolCall("a", "f", "{}"), ToolCall("b", "g", "{}")]
    assert events_of(CompletionOutput(0, tool_calls=completed, tool_call_deltas=deltas), streamed=True) == [
        *(ToolCallArguments(0, "}"), ToolCallEnd("a")),
        *(ToolCallStart(1, "b", "g"), ToolCallArguments(1, "{}"), ToolCallEnd("b")),
        *(ToolCallStart(2, "c", "h"), ToolCallArguments(2, "{")),
        Tokens([], []),
    ]
