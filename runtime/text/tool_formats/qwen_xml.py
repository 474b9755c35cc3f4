"""The format of Qwen3-Coder, Qwen3.5 and Nemotron 3: <function=name>, and <parameter=key> for each argument."""

from vattn.runtime.text.tool_formats.base import NameFirstFormat
from vattn.runtime.text.tool_formats.xml_arguments import XmlArguments

QWEN_XML = NameFirstFormat(
    name="qwen3_coder",
    signature=r"<tool_call>\s*<function=\w+>\s*<parameter=",
    call_start="<tool_call>\n<function=",
    after_name=">\n",
    xml_arguments=XmlArguments(before_key="<parameter=", before_value=">\n", after_value="\n</parameter>\n"),
    call_end="</function>\n</tool_call>",
    separator="\n",
)
