"""The table of tool-call formats."""

from vattn.runtime.text.tool_formats.base import ToolFormat
from vattn.runtime.text.tool_formats.deepseek import DEEPSEEK_V3, DEEPSEEK_V31
from vattn.runtime.text.tool_formats.gemma import GEMMA_4
from vattn.runtime.text.tool_formats.glm import GLM_45, GLM_47
from vattn.runtime.text.tool_formats.harmony import HARMONY
from vattn.runtime.text.tool_formats.hermes import HERMES
from vattn.runtime.text.tool_formats.llama import LLAMA
from vattn.runtime.text.tool_formats.mistral import MISTRAL_ARGS, MISTRAL_LIST
from vattn.runtime.text.tool_formats.qwen_xml import QWEN_XML

# The keys are the values of --tool-call-parser, which are vLLM's. Where a name covers several formats, the template
# or the tokenizer decides among them. Detection tries the formats in this order.
TOOL_FORMATS: dict[str, tuple[ToolFormat, ...]] = {
    "qwen3_coder": (QWEN_XML,),
    "qwen3_xml": (QWEN_XML,),
    "glm45": (GLM_45, GLM_47),
    "glm47": (GLM_47, GLM_45),
    "deepseek_v3": (DEEPSEEK_V3,),
    "deepseek_v31": (DEEPSEEK_V31,),
    "gemma4": (GEMMA_4,),
    "openai": (HARMONY,),
    "hermes": (HERMES,),
    "mistral": (MISTRAL_LIST, MISTRAL_ARGS),
    "llama3_json": (LLAMA,),
    "llama4_json": (LLAMA,),
}
