"""gpt-oss's format, as its template writes it. chat/harmony.py puts the model's other headers in this form."""

from vattn.runtime.text.tool_formats.base import NameFirstFormat

HARMONY = NameFirstFormat(
    name="openai",
    signature=r"to=functions\.\w+\s*<\|(channel|constrain|message)\|>",
    call_start="<|start|>assistant to=functions.",
    after_name="<|channel|>commentary json<|message|>",
)
