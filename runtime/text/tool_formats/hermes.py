"""The format of Hermes, Qwen2.5 and Qwen3: a JSON object between <tool_call> tags."""

from vattn.runtime.text.tool_formats.base import JsonObjectFormat

HERMES = JsonObjectFormat(
    name="hermes",
    signature=r'<tool_call>\s*\{\s*"name"',
    call_start="<tool_call>\n",
    call_end="\n</tool_call>",
    separator="\n",
)
