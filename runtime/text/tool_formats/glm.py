"""GLM's format: the name, then <arg_key> and <arg_value> for each argument. GLM-4.7 leaves out the line breaks."""

from vattn.runtime.text.tool_formats.base import NameFirstFormat
from vattn.runtime.text.tool_formats.xml_arguments import XmlArguments


def _glm(name: str, line_break: str) -> NameFirstFormat:
    return NameFirstFormat(
        name=name,
        signature=rf"<tool_call>\w+{line_break}<arg_key>",
        call_start="<tool_call>",
        after_name=line_break,
        xml_arguments=XmlArguments("<arg_key>", f"</arg_key>{line_break}<arg_value>", f"</arg_value>{line_break}"),
        call_end="</tool_call>",
        separator=line_break,
    )


GLM_45, GLM_47 = _glm("glm45", "\n"), _glm("glm47", "")
