"""The format of Llama 3.1 to 3.3: the whole reply is a JSON object, with no marker around it."""

from vattn.runtime.text.tool_formats.base import JsonObjectFormat

LLAMA = JsonObjectFormat(
    name="llama3_json",
    # The list of tools has the same two keys, but its parameters begin with a schema's keywords.
    signature=r'\{"name": "\w+", "parameters": \{"(?!type"|properties")',
    arguments_key="parameters",
    separator="; ",
    optional_prefix="<|python_tag|>",
)
