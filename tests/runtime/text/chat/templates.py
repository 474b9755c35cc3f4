"""Small chat templates, one for each tool-call format, and the published ones where they are present."""

import functools
import tempfile
from pathlib import Path

import pytest

from tests.text_models import save_byte_level
from vattn import CompletionOutput, RequestOutput, SamplingParams
from vattn.runtime.text.chat.template import ChatSettings
from vattn.runtime.text.output_parser import OutputParser
from vattn.runtime.text.tokenizer import Tokenizer

DEEPSEEK_MARKERS = [
    "<\uff5ctool\u2581" + words.replace(" ", "\u2581") + "\uff5c>"
    for words in ("calls begin", "call begin", "sep", "call end", "calls end")
]
_CALLS_BEGIN, _CALL_BEGIN, _SEP, _CALL_END, _CALLS_END = DEEPSEEK_MARKERS
MARKERS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", *DEEPSEEK_MARKERS),
]


def _template(call, start="", separator="", end="", checks="", tools="{{ tools | tojson if tools }}"):
    """A template with `call` for each tool call, whose function is `f`. In it, a backslash and n is a line break."""
    source = (
        tools + "{% for m in messages %}" + checks + "<{{ m.role }}>{{ m.content }}{{ m.tool_call_id or '' }}"
        "{% if 'tool_calls' in m %}" + start + "{% for c in m.tool_calls %}{% set f = c.function %}" + call
        + "{% if not loop.last %}" + separator + "{% endif %}{% endfor %}" + end + "{% endif %}</s>{% endfor %}"
        "{{ '<assistant>' if add_generation_prompt }}"
    )  # fmt: skip
    return source.replace("\\n", "{{ '\\n' }}")


def _each_argument(text):
    return "{% for key, value in f.arguments.items() %}" + text + "{% endfor %}"


_JSON_UNLESS_STRING = "{{ value if value is string else value | tojson }}"
_PYTHON_UNLESS_CONTAINER = "{{ value | tojson if value is iterable and value is not string else value | string }}"
_NINE_CHARACTER_IDS = (
    "{% for id in (m.tool_calls or []) | map(attribute='id') | list + [m.tool_call_id] * (m.role == 'tool') %}"
    "{{ raise_exception('An id must have 9 characters.') if id | length != 9 }}{% endfor %}"
)
_ONE_CALL = "{{ raise_exception('One tool call at a time.') if m.tool_calls and m.tool_calls | length > 1 }}"

OWN = {
    "hermes": _template(r"<tool_call>\n{{ f | tojson }}\n</tool_call>", separator=r"\n"),
    "llama3_json": _template('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}', checks=_ONE_CALL),
    "mistral": _template(
        '{{ (f | tojson)[:-1] }}, "id": "{{ c.id }}"}', "[TOOL_CALLS] [", ", ", "]", checks=_NINE_CHARACTER_IDS
    ),
    "mistral-args": _template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
    "mistral-ids": _template(
        "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}", checks=_NINE_CHARACTER_IDS
    ),
    "deepseek_v3": _template(
        _CALL_BEGIN + "{{ c.type }}" + _SEP + r"{{ f.name }}\n```json\n{{ '' + f.arguments }}\n```" + _CALL_END,
        *(_CALLS_BEGIN, r"\n", _CALLS_END),
        tools="",
    ),
    "deepseek_v31": _template(
        _CALL_BEGIN + "{{ f.name }}" + _SEP + "{{ f.arguments }}" + _CALL_END, _CALLS_BEGIN, "", _CALLS_END, tools=""
    ),
    "qwen3_coder": _template(
        r"<tool_call>\n<function={{ f.name }}>\n"
        + _each_argument(r"<parameter={{ key }}>\n" + _PYTHON_UNLESS_CONTAINER + r"\n</parameter>\n")
        + r"</function>\n</tool_call>",
        separator=r"\n",
    ),
    "glm45": _template(
        r"\n<tool_call>{{ f.name }}\n"
        + _each_argument(r"<arg_key>{{ key }}</arg_key>\n<arg_value>" + _JSON_UNLESS_STRING + r"</arg_value>\n")
        + "</tool_call>"
    ),
    "glm47": _template(
        "<tool_call>{{ f.name }}"
        + _each_argument("<arg_key>{{ key }}</arg_key><arg_value>" + _JSON_UNLESS_STRING + "</arg_value>")
        + "</tool_call>"
    ),
}
GEMMA_4 = """{% macro write(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ '{' }}\
{% for key, each in v | dictsort %}{{ key }}:{{ write(each) }}{{ ',' if not loop.last }}{% endfor %}}\
{% elif v is sequence %}[{% for each in v %}{{ write(each) }}{{ ',' if not loop.last }}{% endfor %}]\
{% else %}{{ v | tojson }}{% endif %}{% endmacro %}{{ tools | tojson if tools }}{% for m in messages %}<{{ m.role }}>\
{{ '<|channel>thought\\n' + m.reasoning + '\\n<channel|>' if m.reasoning }}{% for c in m.tool_calls %}\
<|tool_call>call:{{ c.function.name }}{{ write(c.function.arguments) }}<tool_call|>{% endfor %}{{ m.content }}</s>\
{% endfor %}{% if add_generation_prompt %}<assistant>{{ '<|channel>thought\\n<channel|>' if not enable_thinking }}\
{% endif %}"""
HARMONY = """Reasoning: {{ reasoning_effort }}{% for t in tools or [] %}{{ '// ' + t.function.description }}\
{{ t.function.name }}{% for p in (t.function.parameters or {}).get('properties', {}).values() %}\
{{ '// default: ' + (p.default if p.enum or p.oneOf else p.default | tojson) if p.default is defined }}{% endfor %}\
{% endfor %}{% for m in messages %}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}\
{{ raise_exception('Not both.') if m.thinking and m.content }}{% if m.thinking or m.content %}\
<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking or m.content }}<|end|>{% endif %}\
<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>\
{% else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>\
{% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"""
PUBLISHED = {  # each one's format
    "deepseekv3": "deepseek_v3",
    "glm4moe": "glm45",
    "llama3_1": "llama3_json",
    "nemotron_3_nano": "qwen3_coder",
    "qwen2_5": "hermes",
    "qwen3": "hermes",
    "qwen3_5_think": "qwen3_coder",
    "qwen3_instruct_2507": "hermes",
}
WITH_TOOLS = [*OWN, *PUBLISHED]


def source_of(name):
    if name in OWN:
        return OWN[name]
    if not (path := Path(__file__).parents[5] / "shared" / "templates" / f"{name}.jinja").exists():
        pytest.skip("the published templates are not here")
    return path.read_text()


@functools.cache
def tokenizer_with(source, special_tokens=(), **settings):
    with tempfile.TemporaryDirectory() as folder:
        backend = save_byte_level(Path(folder))
        backend.add_special_tokens(list(special_tokens))
        backend.save(f"{folder}/tokenizer.json")
        return Tokenizer(Path(folder), source, chat_settings=ChatSettings(**settings))


def prompt_of(tokenizer, chat):
    return tokenizer.unescape(tokenizer.chat_template.render(chat))


def reply_spec(tokenizer, chat):
    return tokenizer.chat_template.reply_spec(chat, prompt_of(tokenizer, chat))


def parse_reply(tokenizer, reply, text, cuts=None, finish_reason="stop", deltas=False, **params):
    """Parse `text` as a model's output, whose tokens come in pieces that end at `cuts`, or else one by one."""
    token_ids = tokenizer.encode(text, add_special_tokens=False)
    cuts = range(1, len(token_ids) + 1) if cuts is None else sorted(cuts)
    parser = OutputParser(tokenizer, [], SamplingParams(**params), (), reply, deltas)
    whole, all_deltas = RequestOutput("", None, []), []
    for start, end in zip([0, *cuts], [*cuts, None], strict=True):
        piece = CompletionOutput(
            0, token_ids=token_ids[start:end], finish_reason=finish_reason if end is None else None
        )
        parser.parse(piece)
        whole.add(RequestOutput("", None, [], [piece]))
        all_deltas += piece.tool_call_deltas
        if piece.finish_reason:
            break
    whole.outputs[0].tool_call_deltas = all_deltas
    return whole.outputs[0]
