"""JSON Schemas of the values that `Body` hands on whole. Tests hold them against the code that checks those."""

from dataclasses import fields

from vattn.runtime.api.common.limits import LABEL_CHARACTERS
from vattn.runtime.api.openai.errors import Json
from vattn.runtime.sampling_params import BIAS, COUNT, NUMBERS, Bounds, SamplingParams
from vattn.runtime.tool_choice import TOOL_NAME_PATTERN

TEXT, SWITCH, OBJECT, NULL = ({"type": name} for name in ("string", "boolean", "object", "null"))


def number(bounds: Bounds) -> Json:
    low = "minimum" if bounds.low_allowed else "exclusiveMinimum"
    return {"type": "integer" if bounds.kind is int else "number", low: bounds.low, "maximum": bounds.high}


def either(*shapes: Json) -> Json:
    return {"anyOf": [each for shape in shapes for each in shape.get("anyOf", [shape])]}


def listed(shape: Json, least: int = 0) -> Json:
    return {"type": "array", "items": shape} | ({"minItems": least} if least else {})


def record(required: Json, **optional: Json) -> Json:
    properties = required | {name: either(shape, NULL) if shape else shape for name, shape in optional.items()}
    return {"type": "object", "properties": properties} | ({"required": [*required]} if required else {})


LABEL = TEXT | {"maxLength": LABEL_CHARACTERS}
TOKEN_IDS = listed(number(COUNT))
_SOME_TEXT = TEXT | {"minLength": 1}
_ONE_PROMPT = either(_SOME_TEXT, listed(number(COUNT), 1))
PROMPT = either(_ONE_PROMPT, listed(_ONE_PROMPT, 1))
JSON_OBJECT = either(OBJECT, TEXT | {"contentMediaType": "application/json"})

_NAME = TEXT | {"pattern": f"^{TOOL_NAME_PATTERN}$"}
_FUNCTION = {"type": {"const": "function"}}
TOOLS = listed(record(_FUNCTION | {"function": record({"name": _NAME}, parameters=OBJECT)}))
TOOL_CHOICE = either({"enum": ["auto", "none", "required"]}, record(_FUNCTION | {"function": record({"name": _NAME})}))
_ROLE = _SOME_TEXT | {"examples": ["system", "user", "assistant", "tool"]}
_CONTENT = either(TEXT, listed(record({"type": {"const": "text"}, "text": TEXT})))
_CALL = record({"function": record({"name": TEXT}, arguments=JSON_OBJECT)})
MESSAGES = listed(record({"role": _ROLE}, content=_CONTENT, tool_calls=listed(_CALL)), 1)

_CONSTRAINT = record({}, json=JSON_OBJECT, regex=TEXT, choice=listed(TEXT, 1), grammar=TEXT, json_object=SWITCH)
_SAMPLING = {name: number(bounds) for name, bounds in NUMBERS.items()} | {
    "logit_bias": OBJECT | {"propertyNames": {"pattern": "^[0-9]{1,19}$"}, "additionalProperties": number(BIAS)},
    "stop": either(_SOME_TEXT, listed(_SOME_TEXT)),
    "stop_token_ids": TOKEN_IDS,
    "cache_salt": LABEL,
    "structured_outputs": _CONSTRAINT | {"additionalProperties": NULL, "description": "Exactly one of these."},
}
# The fields of SamplingParams that a body gives under the same name, with the same meaning.
SAMPLING = {
    each.name: (SWITCH if each.type is bool else _SAMPLING[each.name])
    | ({} if each.default is None else {"default": each.default})
    for each in fields(SamplingParams)
    if each.name not in ("max_tokens", "logprobs", "detokenize")
}
