"""Mistral's two formats: a JSON list of tool calls, and since Mistral Small 3.2 a name and [ARGS] for each."""

from vattn.runtime.text.tool_formats.base import JsonObjectFormat, NameFirstFormat

MISTRAL_LIST = JsonObjectFormat(
    name="mistral", signature=r"\[TOOL_CALLS\]\s*\[\s*\{", list_start="[TOOL_CALLS][", separator=", ", list_end="]"
)
MISTRAL_ARGS = NameFirstFormat(
    name="mistral",
    signature=r"\[TOOL_CALLS\]\w+(\[CALL_ID\]\w+)?\[ARGS\]",
    call_start="[TOOL_CALLS]",
    id_marker="[CALL_ID]",
    after_name="[ARGS]",
)
