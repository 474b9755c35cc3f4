"""Finds out what a chat template can do, by rendering small made-up conversations with it."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from vattn.runtime.text.chat.reasoning import ReasoningFormat
from vattn.runtime.text.tool_formats.base import ToolCallLayout, ToolFormat
from vattn.runtime.text.tool_formats.hermes import HERMES
from vattn.runtime.text.tool_formats.json_values import to_json
from vattn.runtime.text.tool_formats.reader import split_lexemes
from vattn.runtime.text.tool_formats.registry import TOOL_FORMATS

JsonObjects = list[dict[str, Any]]
Render = Callable[[JsonObjects, JsonObjects | None], str]  # takes messages and tools; "" if the template refuses them

PROBE_ID = "ProbeId00"  # In a ToolCallLayout it stands for any tool call's id.
_QUESTION = {"role": "user", "content": "probe_question"}
_NAMES = ("probe_first", "probe_second")
_ARGUMENTS = {"probe_key": "probe_value"}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_TOOLS = [{"type": "function", "function": {"name": "probe_tool", "description": "-", "parameters": _PARAMETERS}}]


@dataclass(frozen=True)
class ToolSupport:
    """How a chat template handles tools."""

    format: ToolFormat | None  # None if the template has a format that we do not know
    layout: ToolCallLayout | None
    space_before_calls: str
    is_fallback: bool  # The template has no notion of tools, so we chose the format.
    lists_tools: bool
    writes_calls: bool
    writes_results: bool
    writes_several_calls: bool  # in one message
    writes_text_after_results: bool  # the text of a message with tool calls, which the model wrote before them
    needs_arguments_as_text: bool
    needs_short_ids: bool  # nine letters or digits


def probe_tool_support(render: Render, source: str, parser: str | None, added_tokens: Collection[str]) -> ToolSupport:
    """`source` is the template's text, and `parser` the value of --tool-call-parser."""

    def with_calls(
        count: int, arguments: object, call_id: str = PROBE_ID, then: Sequence[dict[str, Any]] = (), text: str = ""
    ) -> str:
        functions = [{"name": name, "arguments": arguments} for name in _NAMES[:count]]
        calls = [{"id": call_id, "type": "function", "function": function} for function in functions]
        return render([_QUESTION, {"role": "assistant", "content": text, "tool_calls": calls}, *then], _TOOLS)

    arguments: object = _ARGUMENTS
    one_call = with_calls(1, arguments)
    # A template that wants text either fails on an object or prints Python's repr of it.
    fails_on_objects = _NAMES[0] not in one_call or repr(_ARGUMENTS) in one_call
    if as_text := fails_on_objects and _NAMES[0] in with_calls(1, to_json(_ARGUMENTS)):
        one_call = with_calls(1, arguments := to_json(_ARGUMENTS))
    two_calls, no_calls = with_calls(2, arguments), render([_QUESTION], _TOOLS)
    result = {"role": "tool", "tool_call_id": PROBE_ID, "name": _NAMES[0], "content": "probe_result"}
    after_result = with_calls(1, arguments, then=[result], text="probe_text").partition("probe_result")[2]
    writes_calls, lists_tools = _NAMES[0] in one_call, "probe_tool" in no_calls

    candidates = TOOL_FORMATS[parser] if parser else [each for formats in TOOL_FORMATS.values() for each in formats]
    format = next((each for each in candidates if re.search(each.signature, one_call or no_calls)), None)
    is_fallback = not (format or parser or writes_calls or lists_tools or (not one_call and "tool_calls" in source))
    if is_fallback:
        format = HERMES
    elif parser and not format:
        format = max(candidates, key=lambda each: len({*each.markers} & {*added_tokens}))

    layout, space_before_calls = format.layout if format else None, ""
    if format and (found := _find_layout(format, two_calls if _NAMES[1] in two_calls else one_call)):
        space_before_calls, layout = found
        if xml := format.xml_arguments:
            layout = layout._replace(python_literals=xml.write({"k": "True"}) in with_calls(1, {"k": True}))
    return ToolSupport(
        format,
        layout,
        space_before_calls,
        is_fallback,
        lists_tools,
        writes_calls,
        writes_results=(writes_calls or lists_tools) and "probe_result" in with_calls(1, arguments, then=[result]),
        writes_several_calls=_NAMES[1] in two_calls,
        writes_text_after_results="probe_text" in after_result,
        needs_arguments_as_text=as_text,
        needs_short_ids=writes_calls and not with_calls(1, arguments, "call_0123456789abcdef"),
    )


def _find_layout(format: ToolFormat, text: str) -> tuple[str, ToolCallLayout] | None:
    """The white space before the probe's tool calls in `text`, and their layout. None if they are in another format."""
    usual, arguments = format.layout, re.escape(format.write_arguments(_ARGUMENTS))
    # Templates differ in their white space, and in whether they write the id. A JSON object has it as a last member.
    id_member = rf'(?:, "id": "{PROBE_ID}")?'
    found = re.search(
        rf"(\s*)({_any_spacing(usual.before_first_name)}\s*){_NAMES[0]}(.*?){arguments}"
        rf"(?:(.*?){_NAMES[1]}\3{arguments})?"
        rf"({id_member}\s*{_any_spacing(usual.after_last_arguments)}(?:\s+(?=\S))?)",
        text,
        re.DOTALL,
    )
    if not found or not re.search(format.signature, found[0]):
        return None
    return found[1], ToolCallLayout(found[2], found[3], found[4] or usual.between_calls, found[5])


def _any_spacing(fixed_text: str) -> str:
    return r"\s*".join(re.escape(lexeme.strip()) for lexeme in split_lexemes(fixed_text) if lexeme.strip())


def probe_reasoning_spacing(render: Render, format: ReasoningFormat) -> ReasoningFormat:
    """Return the format with the white space that the template writes around the reasoning, if it writes any."""
    reply = {"role": "assistant", "reasoning_content": "probe_reasoning", "content": "probe_answer"}
    pattern = rf"(\s*){re.escape(format.start)}\s*probe_reasoning\s*{re.escape(format.end)}(\s*)probe_answer"
    found = re.search(pattern, render([_QUESTION, reply], None))
    return format._replace(space_before=found[1], space_after=found[2]) if found else format
