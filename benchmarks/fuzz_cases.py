"""What benchmarks/fuzz.py sends. Wholly random requests are nearly all refused, so many of these are nearly right."""

import codecs
import json
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from hypothesis import strategies as st

from vattn.protos.v1 import inference_pb2 as pb

Strategy = st.SearchStrategy[Any]
VOCABULARY = 259


def mostly(good: Strategy, odd: Strategy, one_in: int = 12) -> Strategy:
    """Draws from `odd` once in `one_in` times, and otherwise from `good`."""
    return st.sampled_from([good] * (one_in - 1) + [odd]).flatmap(lambda each: each)


def some_of(fields: dict[str, Strategy], most: int) -> Strategy:
    """Dicts with up to `most` of the fields."""
    pairs = st.one_of(st.tuples(st.just(name), values) for name, values in fields.items())
    return st.lists(pairs, max_size=most).map(dict)


def merged(*parts: Strategy) -> Strategy:
    return st.tuples(*parts).map(lambda dicts: {name: value for each in dicts for name, value in each.items()})


PIECES = ["a", " b", "\n", "é", "\0", "\u2028", "😀", "<|im_end|>", "<|im_", "<tool_call>", "</think>", "{{ 1 }}", "%s"]
text = st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join) | st.text(min_size=1, max_size=8)
token = mostly(st.integers(0, VOCABULARY - 1), st.sampled_from([-1, VOCABULARY, 2**31 - 1]), 60)
tokens = st.lists(token, min_size=1, max_size=12)
KEYS = ["type", "role", "content", "text", "function", "name", "json", "schema", "body", "url", "custom_id", "1"]
any_json = st.recursive(
    st.none()
    | st.booleans()
    | st.sampled_from([-1, 0, 1, 0.5, 2**31, 2**64, 10**400, -1e308, "", "\ud800", *KEYS])
    | text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS) | text, inner, max_size=3),
    max_leaves=5,
)

REGEX = [
    "a",
    "[0-9]",
    "\\w",
    ".",
    "|",
    "*",
    "+",
    "{2,3}",
    "(",
    ")",
    "(?i)",
    "é",
    "\\b",
    "^",
    "$",
    "/",
    "\n",
    "[^\\s\\S]",
]
regex = st.lists(st.sampled_from(REGEX), max_size=4).map("".join)
KEYWORDS = ["type", "enum", "const", "minimum", "multipleOf", "maxLength", "required", "format", "x-guidance", "allOf"]
schema = st.recursive(
    st.sampled_from([{"type": kind} for kind in ("string", "integer", "number", "boolean", "null", "object")])
    | st.builds(lambda values: {"enum": values}, st.lists(text, max_size=2))
    | st.builds(lambda pattern: {"type": "string", "pattern": pattern}, regex)
    | st.just({"$ref": "#"})
    | st.dictionaries(st.sampled_from(KEYWORDS), any_json, max_size=2),
    lambda inner: (
        st.builds(lambda each: {"properties": each, "required": [*each]}, st.dictionaries(text, inner, max_size=2))
        | st.builds(lambda each: {"type": "array", "items": each, "minItems": 1}, inner)
        | st.builds(lambda each: {"anyOf": each}, st.lists(inner, max_size=2))
    ),
    max_leaves=3,
)
RULE = ['"a"', "/[0-9]+/", "[a-z]", "start", "root", "|", "*", "?", '""', "<|im_end|>", "<[5]>", "<[9999]>", "%json {}"]
grammar = st.builds(
    lambda head, parts: head + " ".join(parts),
    st.sampled_from(["start: ", "root ::= "]),
    st.lists(st.sampled_from(RULE), min_size=1, max_size=4),
)
constraint = st.one_of(
    st.fixed_dictionaries({name: values})
    for name, values in {
        "json": schema.map(json.dumps),
        "regex": regex,
        "choice": st.lists(text, min_size=1, max_size=3),
        "grammar": grammar,
        "json_object": st.just(True),
    }.items()
)

# Both APIs have these.
SAMPLING = {
    "n": st.integers(1, 3),
    "temperature": st.floats(0, 2) | st.floats(0, 1e6),
    "top_p": st.floats(0, 1, exclude_min=True),
    "top_k": st.integers(-1, 2**31 - 1),
    "min_p": st.floats(0, 1),
    "presence_penalty": st.floats(-2, 2),
    "frequency_penalty": st.floats(-2, 2),
    "repetition_penalty": st.floats(1e-6, 1e6),
    "logit_bias": st.dictionaries(token, st.floats(-100, 100), max_size=3),
    "seed": st.integers(0, 2**64 - 1),
    "min_tokens": st.integers(0, 2),
    "stop": st.lists(text, max_size=3),
    "stop_token_ids": tokens,
    "bad_words": st.lists(text, max_size=3),
    "allowed_token_ids": tokens,
    "prompt_logprobs": st.integers(0, 20),
    "cache_salt": text,
    "priority": st.integers(-2, 2) | st.integers(-(2**63), 2**63 - 1),
    "structured_outputs": constraint,
} | dict.fromkeys(["ignore_eos", "include_stop_str_in_output", "skip_special_tokens"], st.booleans())
length = st.fixed_dictionaries({"max_tokens": st.integers(1, 6)})
sampling = merged(length, some_of(SAMPLING, 4), mostly(st.just({}), some_of({"structured_outputs": constraint}, 1), 3))

parameters = st.builds(lambda each: {"type": "object", "properties": {"x": each}}, schema)
function = st.fixed_dictionaries({"name": st.just("f")}, optional={"parameters": parameters, "strict": st.booleans()})
tool = st.fixed_dictionaries({"type": st.just("function"), "function": function})
choice = st.sampled_from(["auto", "none", "required", {"type": "function", "function": {"name": "f"}}])
tool_fields = mostly(st.just({}), st.fixed_dictionaries({"tools": st.tuples(tool).map(list), "tool_choice": choice}), 3)
arguments = st.dictionaries(text, text, max_size=1).map(json.dumps)
calls = st.builds(lambda each: {"tool_calls": [{"function": {"name": "f", "arguments": each}}]}, arguments)
extra = mostly(st.just({}), calls | st.dictionaries(st.sampled_from(["tool_calls", "reasoning"]), any_json), 4)
plain_message = st.fixed_dictionaries(
    {"role": st.sampled_from(["system", "user", "assistant", "tool"]), "content": text}
)

_BOTH = dict.fromkeys(["return_token_ids", "return_tokens_as_token_ids"], st.booleans())
_BOTH["truncate_prompt_tokens"] = st.integers(-1, 9)
_BOTH |= {"store": st.booleans(), "verbosity": text, "an_unknown_field": any_json}
_prompt = st.fixed_dictionaries({"prompt": text | tokens | st.lists(text | tokens, min_size=1, max_size=3)})
_messages = st.fixed_dictionaries({"messages": st.lists(merged(plain_message, extra), min_size=1, max_size=3)})
_CHAT = dict.fromkeys(["logprobs", "continue_final_message", "parallel_tool_calls"], st.booleans())
_CHAT["reasoning_effort"] = st.sampled_from(["none", "low", "high"]) | text

# Anthropic's Messages API.
_text_block = st.fixed_dictionaries({"type": st.just("text"), "text": text})
_plain_content = text | st.lists(_text_block, max_size=2)
_thinking = st.fixed_dictionaries({"type": st.just("thinking"), "thinking": text, "signature": text})
_tool_use = st.fixed_dictionaries(
    {
        "type": st.just("tool_use"),
        "id": text,
        "name": st.just("f"),
        "input": st.dictionaries(text, any_json, max_size=1),
    }
)
_tool_result = st.fixed_dictionaries(
    {"type": st.just("tool_result"), "tool_use_id": text},
    optional={"content": _plain_content, "is_error": st.booleans()},
)
_turn = st.one_of(
    st.fixed_dictionaries({"role": st.just(role), "content": text | st.lists(_text_block | blocks, max_size=3)})
    for role, blocks in {"user": _tool_result, "assistant": _thinking | _tool_use, "system": _text_block}.items()
)
_custom_tool = st.fixed_dictionaries(
    {"name": st.just("f"), "input_schema": parameters}, optional={"description": text, "strict": st.booleans()}
)
_tool_use_choice = st.fixed_dictionaries(
    {"type": st.sampled_from(["auto", "any", "tool", "none"]), "name": st.just("f")},
    optional={"disable_parallel_tool_use": st.booleans()},
)
_custom_tools = st.fixed_dictionaries({"tools": st.tuples(_custom_tool).map(list), "tool_choice": _tool_use_choice})
_output_format = st.fixed_dictionaries({"type": st.just("json_schema"), "schema": schema})
_ANTHROPIC = {name: SAMPLING[name] for name in ("temperature", "top_p", "top_k", "cache_salt")} | {
    "system": _plain_content,
    "stop_sequences": SAMPLING["stop"],
    "thinking": st.fixed_dictionaries({"type": st.sampled_from(["enabled", "adaptive", "disabled"])}),
    "output_config": some_of({"format": _output_format, "effort": text}, 2),
    "metadata": any_json,
}
_anthropic_body = merged(
    st.fixed_dictionaries({"messages": st.lists(_turn, min_size=1, max_size=3), "max_tokens": st.integers(0, 6)}),
    mostly(st.just({}), _custom_tools, 3),
    some_of(_ANTHROPIC, 3),
)

# OpenAI's Responses API.
LAST_STORED = b"resp_last"  # The fuzzer replaces this with the id of the last response.
_parts = st.lists(st.fixed_dictionaries({"type": st.just("input_text"), "text": text}), max_size=2)
_named = st.fixed_dictionaries({"name": st.just("f"), "call_id": st.just("c")}, optional={"namespace": text})
_item = st.one_of(
    st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant", "developer"]), "content": text | _parts}),
    st.fixed_dictionaries({"type": st.just("reasoning"), "content": _parts}),
    merged(_named, st.fixed_dictionaries({"type": st.just("function_call"), "arguments": arguments | text})),
    merged(_named, st.fixed_dictionaries({"type": st.just("custom_tool_call"), "input": text})),
    merged(_named, st.fixed_dictionaries({"type": st.just("function_call_output"), "output": text | _parts})),
)
_flat_tools = st.tuples(merged(function, st.fixed_dictionaries({"type": st.sampled_from(["function", "custom"])})))
_namespace = st.fixed_dictionaries({"type": st.just("namespace"), "name": st.just("n"), "tools": _flat_tools.map(list)})
_named_choice = {"type": "function", "name": "f"}
_allowed_tools = {"type": "allowed_tools", "mode": "required", "tools": [_named_choice]}
_responses_tools = st.fixed_dictionaries(
    {
        "tools": (_flat_tools | st.tuples(_namespace)).map(list),
        "tool_choice": st.sampled_from(["auto", "none", "required", _named_choice, _allowed_tools]),
    }
)
_RESPONSES = {name: SAMPLING[name] for name in ("temperature", "top_p", "stop", "seed")} | {
    "instructions": text,
    "text": st.fixed_dictionaries({"format": _output_format}),
    "reasoning": st.fixed_dictionaries({"effort": _CHAT["reasoning_effort"]}),
    "metadata": st.dictionaries(text, any_json, max_size=1),
    "store": st.booleans(),
}
_responses_body = merged(
    st.fixed_dictionaries({"input": text | st.lists(_item, min_size=1, max_size=4)}),
    st.fixed_dictionaries({"max_output_tokens": st.integers(1, 6) | st.just(60)}),
    mostly(st.just({}), st.just({"previous_response_id": LAST_STORED.decode()}), 4),
    mostly(st.just({}), _responses_tools, 3),
    some_of(_RESPONSES, 3),
)

BODIES = {
    "/v1/completions": merged(
        _prompt, sampling, some_of(_BOTH | {"echo": st.booleans(), "logprobs": st.integers(0, 20)}, 3)
    ),
    "/v1/chat/completions": merged(_messages, sampling, tool_fields, some_of(_BOTH | _CHAT, 2)),
    "/v1/responses": _responses_body,
    "/v1/messages": _anthropic_body,
    "/v1/messages/count_tokens": _anthropic_body,
    "/tokenize": st.fixed_dictionaries({"prompt": text}) | merged(_messages, tool_fields),
    "/detokenize": st.fixed_dictionaries({"tokens": tokens}),
}


@st.composite
def spoiled(draw: st.DrawFn, value: Any) -> Any:
    """A copy of the value in which one part, at any depth, is replaced by any JSON."""
    if not value or not isinstance(value, dict | list) or draw(st.integers(0, 4)) == 4:
        return draw(any_json)
    copy, key = value.copy(), draw(st.sampled_from([*value] if isinstance(value, dict) else range(len(value))))
    copy[key] = draw(spoiled(value[key]))
    return copy


def _json_text(values: Strategy) -> Strategy:
    return mostly(values, values.flatmap(spoiled)).map(json.dumps)


def any_message(kind: Descriptor) -> Strategy:
    """Fields of the right types, with any values."""

    def one(field: FieldDescriptor) -> Strategy:
        if field.message_type:
            return any_message(field.message_type)
        return {
            field.CPPTYPE_INT32: st.integers(-1, 3) | st.integers(-(2**31), 2**31 - 1),
            field.CPPTYPE_INT64: st.integers(-(2**63), 2**63 - 1),
            field.CPPTYPE_UINT64: st.integers(0, 2**64 - 1),
            field.CPPTYPE_DOUBLE: st.floats(),
            field.CPPTYPE_BOOL: st.booleans(),
            field.CPPTYPE_STRING: st.binary() if field.type == field.TYPE_BYTES else text | any_json.map(json.dumps),
        }[field.cpp_type]

    def values(field: FieldDescriptor) -> Strategy:
        if field.message_type and field.message_type.GetOptions().map_entry:
            return st.dictionaries(*map(one, field.message_type.fields), max_size=2)
        return st.lists(one(field), max_size=2) if field.is_repeated else one(field)

    return some_of({field.name: values(field) for field in kind.fields}, 4) if kind.fields else st.just({})


_message = merged(plain_message, st.fixed_dictionaries({"extra_json": _json_text(extra)}))
_tool_fields = st.fixed_dictionaries(
    {"tools_json": _json_text(st.tuples(tool).map(list)), "tool_choice_json": _json_text(choice)}
)
_chat = merged(
    st.fixed_dictionaries({"messages": st.lists(_message, min_size=1, max_size=2)}), st.just({}) | _tool_fields
)
_input = st.one_of(
    st.fixed_dictionaries(each)
    for each in ({"text": text}, {"token_ids": st.fixed_dictionaries({"ids": tokens})}, {"chat": _chat})
)
_params = merged(
    sampling,
    some_of({"logprobs": st.integers(0, 20), "detokenize": st.booleans()}, 1),
    mostly(st.just({}), any_message(pb.SamplingParams.DESCRIPTOR), 6),
)
_generate = st.builds(
    pb.GenerateRequest,
    prompts=st.lists(merged(_input, some_of({"sampling_params": _params}, 1)), min_size=1, max_size=2),
    sampling_params=_params,
    whole_outputs=st.booleans(),
).map(pb.GenerateRequest.SerializeToString)
METHODS = pb.DESCRIPTOR.services_by_name["Inference"].methods_by_name


@st.composite
def damaged(draw: st.DrawFn, data: bytes) -> bytes:
    start = draw(st.integers(0, len(data)))
    return data[:start] + draw(st.binary(max_size=3)) + data[start + draw(st.integers(0, 3)) :]


def _any_call(name: str) -> Strategy:
    kind = METHODS[name].input_type
    sent = any_message(kind).map(lambda fields: getattr(pb, kind.name)(**fields).SerializeToString())
    return st.tuples(st.just(name), mostly(sent, sent.flatmap(damaged), 4))


_generating = st.sampled_from(["Generate", "GenerateStream"])
grpc_calls = mostly(
    st.tuples(_generating, mostly(_generate, _generate.flatmap(damaged), 8)), st.one_of(map(_any_call, METHODS)), 4
)


def _request(url: str) -> Strategy:
    label = some_of({"custom_id": text | st.integers(0, 3)}, 1)
    envelope = st.fixed_dictionaries({"method": st.just("POST"), "url": st.just(url), "body": BODIES[url]})
    return merged(label, BODIES[url] | envelope)


_requests = st.one_of(map(_request, ["/v1/completions", "/v1/chat/completions", "/v1/responses"]))
_ODD_LINES = ["", " \t", "\ufeff", "\x1a", "{", "[" * 2000, '{"prompt": NaN}', '{"prompt": 1e999}', "9" * 5000]
_DEEP = '{"messages": [{"role": "user", "content": "a", "x": %s}], "max_tokens": 1}'
_line = mostly(
    st.builds(json.dumps, mostly(_requests, _requests.flatmap(spoiled), 4), ensure_ascii=st.booleans()),
    st.sampled_from(_ODD_LINES) | text | st.integers(1, 1100).map(lambda depth: _DEEP % ("[" * depth + "]" * depth)),
    5,
)
_saved = st.builds(
    lambda lines, end, last, encoding: codecs.encode(end.join(lines) + end * last, encoding, "surrogatepass"),
    st.lists(_line, min_size=1, max_size=3),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.booleans(),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]),
)
batch_files = mostly(_saved, _saved.flatmap(damaged), 5)
