"""DeepSeek's two formats. V3 and R1 put the arguments in a Markdown code block, and V3.1 does not."""

from vattn.runtime.text.tool_formats.base import NameFirstFormat


def _marker(words: str) -> str:
    """DeepSeek's markers have full-width bars, and U+2581 in place of spaces."""
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_CALL_START, _CALL_END, _SEPARATOR = _marker("tool call begin"), _marker("tool call end"), _marker("tool sep")
_LIST_START, _LIST_END = _marker("tool calls begin"), _marker("tool calls end")

DEEPSEEK_V3 = NameFirstFormat(
    name="deepseek_v3",
    signature=rf"{_CALL_START}function{_SEPARATOR}\w+\s*```",
    list_start=_LIST_START,
    call_start=f"{_CALL_START}function{_SEPARATOR}",
    after_name="\n```json\n",
    call_end=f"\n```{_CALL_END}",
    separator="\n",
    list_end=_LIST_END,
)
DEEPSEEK_V31 = NameFirstFormat(
    name="deepseek_v31",
    signature=rf"{_CALL_START}\w+{_SEPARATOR}\s*\{{",
    list_start=_LIST_START,
    call_start=_CALL_START,
    after_name=_SEPARATOR,
    call_end=_CALL_END,
    list_end=_LIST_END,
)
