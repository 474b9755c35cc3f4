"""What benchmarks/fuzz.py sends. Wholly random requests are nearly all refused, so many of these are nearly right."""

import base64
import codecs
import functools
import json
from typing import Any, NamedTuple

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from hypothesis import strategies as st

from tests.images.models import file_of, picture
from vattn.protos.v1 import inference_pb2 as pb

Strategy = st.SearchStrategy[Any]
VOCABULARY = 259
POOLING = ("/v1/embeddings", "/v1/score", "/v1/rerank")


class Names(NamedTuple):
    """What a request's `model` may be, and whether those that generate take images."""

    generating: list[str]  # models and adapters
    pooling: list[str]
    take_images: bool

    def of_route(self, path: str) -> list[str]:
        return self.pooling if path in POOLING else self.generating


def mostly(good: Strategy, odd: Strategy, one_in: int = 12) -> Strategy:
    """Draws from `odd` once in `one_in` times, and otherwise from `good`."""
    return st.sampled_from([good] * (one_in - 1) + [odd]).flatmap(lambda each: each)


def some_of(fields: dict[str, Strategy], most: int) -> Strategy:
    """Dicts with up to `most` of the fields."""
    pairs = st.one_of(st.tuples(st.just(name), values) for name, values in fields.items())
    return st.lists(pairs, max_size=most).map(dict)


def merged(*parts: Strategy) -> Strategy:
    return st.tuples(*parts).map(lambda dicts: {name: value for each in dicts for name, value in each.items()})


def model_field(path: str, names: Names) -> Strategy:
    """Mostly a model that can serve the route."""
    anyone = st.sampled_from([*names.generating, *names.pooling])
    name = mostly(st.sampled_from(fitting), anyone) if (fitting := names.of_route(path)) else anyone
    return mostly(st.fixed_dictionaries({"model": name}), st.just({}))


@st.composite
def damaged(draw: st.DrawFn, data: bytes) -> bytes:
    start = draw(st.integers(0, len(data)))
    return data[:start] + draw(st.binary(max_size=3)) + data[start + draw(st.integers(0, 3)) :]


PIECES = ["a", " b", "\n", "é", "\0", "\u2028", "😀", "<|im_end|>", "<|im_", "<tool_call>", "</think>", "{{ 1 }}", "%s"]
PIECES += ["<image>", "<start_of_image>"]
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


@functools.cache
def _image_file(size: tuple[int, int], mode: str, format: str) -> bytes:
    return file_of(picture(*size).convert("RGB" if format == "JPEG" else mode), format)


# Images are always in the request itself, so no case makes the server fetch anything.
PNG_IN_BASE64 = b"iVBORw0KGg"
_whole_image = st.builds(
    _image_file,
    st.sampled_from([(16, 16), (1, 1), (30, 9), (2, 150), (300, 1)]),
    st.sampled_from(["RGB", "RGBA", "L", "P", "1"]),
    mostly(st.just("PNG"), st.sampled_from(["JPEG", "WEBP", "GIF"]), 4),
)
image_file = mostly(_whole_image, _whole_image.flatmap(damaged), 5)
_base64_image = image_file.map(lambda data: base64.b64encode(data).decode())
image_url = _base64_image.map("data:image/png;base64,{}".format)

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
_text_block = st.fixed_dictionaries({"type": st.just("text"), "text": text})
_image_part = st.builds(lambda url: {"type": "image_url", "image_url": {"url": url}}, image_url)
_in_parts = mostly(st.just({}), st.fixed_dictionaries({"content": st.lists(_image_part | _text_block, max_size=3)}))
_chat_message = merged(plain_message, extra, _in_parts)
_messages = st.fixed_dictionaries({"messages": st.lists(_chat_message, min_size=1, max_size=3)})
_CHAT = dict.fromkeys(["logprobs", "continue_final_message", "parallel_tool_calls"], st.booleans())
_CHAT["reasoning_effort"] = st.sampled_from(["none", "low", "high"]) | text

# Anthropic's Messages API.
_image_block = st.builds(
    lambda data: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}, _base64_image
)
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
    optional={"content": _plain_content | st.tuples(_image_block).map(list), "is_error": st.booleans()},
)
_turn = st.one_of(
    st.fixed_dictionaries({"role": st.just(role), "content": text | st.lists(_text_block | blocks, max_size=3)})
    for role, blocks in {
        "user": _tool_result | _image_block,
        "assistant": _thinking | _tool_use,
        "system": _text_block,
    }.items()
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
_input_text = st.fixed_dictionaries({"type": st.just("input_text"), "text": text})
_input_image = st.fixed_dictionaries({"type": st.just("input_image"), "image_url": image_url})
_parts = st.lists(mostly(_input_text, _input_image, 4), max_size=2)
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

# The routes of pooling models.
_long_text = st.integers(700, 800).map("x".__mul__)  # about as long as the context
_pooled = mostly(text | tokens, _long_text | st.just(""))
_pooled_inputs = _pooled | st.lists(_pooled, min_size=1, max_size=3)
_POOLING_FIELDS = {name: SAMPLING[name] for name in ("priority", "cache_salt")} | {
    "truncate_prompt_tokens": st.integers(-1, 9),
    "truncation_side": st.sampled_from(["left", "right"]),
    "use_activation": st.booleans(),
}
_EMBEDDING_FIELDS = _POOLING_FIELDS | {"dimensions": st.integers(0, 130), "add_special_tokens": st.booleans()}
_documents = st.lists(mostly(text | st.fixed_dictionaries({"text": text}), _long_text), min_size=1, max_size=3)

BODIES = {
    "/v1/embeddings": merged(
        st.fixed_dictionaries({"input": _pooled_inputs}, optional={"encoding_format": st.just("base64")}),
        some_of(_EMBEDDING_FIELDS, 3),
    ),
    "/v1/score": merged(
        st.fixed_dictionaries({"queries": _pooled_inputs, "documents": _pooled_inputs}), some_of(_POOLING_FIELDS, 3)
    ),
    "/v1/rerank": merged(
        st.fixed_dictionaries({"query": text, "documents": _documents}),
        some_of(_POOLING_FIELDS | {"top_n": st.integers(0, 4), "return_documents": st.booleans()}, 3),
    ),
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


_USER_IMAGES = {  # for each route: the field with the conversation, and a part of a user's message
    "/v1/chat/completions": ("messages", _image_part),
    "/v1/messages": ("messages", _image_block),
    "/v1/responses": ("input", _input_image),
}


@st.composite
def body(draw: st.DrawFn, path: str, names: Names) -> dict[str, Any]:
    """A body for one of the server's models. If they take images, many conversations end with some."""
    fields = draw(BODIES[path]) | draw(model_field(path, names))
    if names.take_images and path in _USER_IMAGES and draw(st.booleans()):
        name, part = _USER_IMAGES[path]
        earlier = fields[name] if isinstance(fields[name], list) else []
        fields[name] = [*earlier, {"role": "user", "content": draw(st.lists(part, min_size=1, max_size=2))}]
    return fields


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


_image = st.fixed_dictionaries({"data": image_file}) | st.fixed_dictionaries({"url": image_url})
_part = st.fixed_dictionaries({"image": _image}) | st.fixed_dictionaries({"text": text})
_message = merged(
    plain_message,
    st.fixed_dictionaries({"extra_json": _json_text(extra)}),
    mostly(st.just({}), st.fixed_dictionaries({"content": st.just(""), "parts": st.lists(_part, max_size=3)}), 3),
)
_tool_fields = st.fixed_dictionaries(
    {"tools_json": _json_text(st.tuples(tool).map(list)), "tool_choice_json": _json_text(choice)}
)
_chat = merged(
    st.fixed_dictionaries({"messages": st.lists(_message, min_size=1, max_size=2)}), st.just({}) | _tool_fields
)
_plain_input = st.one_of(
    st.fixed_dictionaries(each) for each in ({"text": text}, {"token_ids": st.fixed_dictionaries({"ids": tokens})})
)
_input = merged(
    _plain_input | st.fixed_dictionaries({"chat": _chat}),
    mostly(st.just({}), st.fixed_dictionaries({"images": st.lists(_image, max_size=2)})),
)
_params = merged(
    sampling,
    some_of({"logprobs": st.integers(0, 20), "detokenize": st.booleans()}, 1),
    mostly(st.just({}), any_message(pb.SamplingParams.DESCRIPTOR), 6),
)
_generate = st.fixed_dictionaries(
    {
        "prompts": st.lists(merged(_input, some_of({"sampling_params": _params}, 1)), min_size=1, max_size=2),
        "sampling_params": _params,
        "whole_outputs": st.booleans(),
    }
)
_plain_inputs = st.lists(_plain_input, min_size=1, max_size=3)
_embed = st.fixed_dictionaries({"inputs": _plain_inputs, "params": some_of(_EMBEDDING_FIELDS, 3)})
_score = st.fixed_dictionaries(
    {"queries": _plain_inputs, "documents": _plain_inputs, "params": some_of(_POOLING_FIELDS, 3)}
)
_NEARLY_VALID = {  # each method's fields, and the HTTP route that takes the same models
    "Generate": (_generate, "/v1/completions"),
    "GenerateStream": (_generate, "/v1/completions"),
    "Embed": (_embed, "/v1/embeddings"),
    "Score": (_score, "/v1/score"),
}
METHODS = pb.DESCRIPTOR.services_by_name["Inference"].methods_by_name


def _call(name: str, fields: Strategy, damaged_one_in: int) -> Strategy:
    sent = fields.map(lambda each: getattr(pb, METHODS[name].input_type.name)(**each).SerializeToString())
    return st.tuples(st.just(name), mostly(sent, sent.flatmap(damaged), damaged_one_in))


def grpc_calls(names: Names) -> Strategy:
    nearly_valid = st.one_of(
        _call(name, merged(fields, model_field(path, names)), 8)
        for name, (fields, path) in _NEARLY_VALID.items()
        if names.of_route(path)
    )
    return mostly(nearly_valid, st.one_of(_call(name, any_message(METHODS[name].input_type), 4) for name in METHODS), 4)


def _request(url: str, names: Names) -> Strategy:
    label = some_of({"custom_id": text | st.integers(0, 3)}, 1)
    envelope = st.fixed_dictionaries({"method": st.just("POST"), "url": st.just(url), "body": body(url, names)})
    return merged(label, body(url, names) | envelope)


_ODD_LINES = ["", " \t", "\ufeff", "\x1a", "{", "[" * 2000, '{"prompt": NaN}', '{"prompt": 1e999}', "9" * 5000]
_DEEP = '{"messages": [{"role": "user", "content": "a", "x": %s}], "max_tokens": 1}'


def batch_files(names: Names) -> Strategy:
    requests = st.one_of(_request(url, names) for url in ("/v1/completions", "/v1/chat/completions", "/v1/responses"))
    line = mostly(
        st.builds(json.dumps, mostly(requests, requests.flatmap(spoiled), 4), ensure_ascii=st.booleans()),
        st.sampled_from(_ODD_LINES) | text | st.integers(1, 1100).map(lambda n: _DEEP % ("[" * n + "]" * n)),
        5,
    )
    saved = st.builds(
        lambda lines, end, last, encoding: codecs.encode(end.join(lines) + end * last, encoding, "surrogatepass"),
        st.lists(line, min_size=1, max_size=3),
        st.sampled_from(["\n", "\r\n", "\r"]),
        st.booleans(),
        st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]),
    )
    return mostly(saved, saved.flatmap(damaged), 5)
