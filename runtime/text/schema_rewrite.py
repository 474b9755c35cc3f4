"""Rewrites the JSON schemas that pydantic and Zod produce into the keywords that llguidance can enforce.

docs/structured-output.md lists what is enforced and what is only an annotation.
"""

import itertools
import json
import re

from vattn.runtime.text.json_schema import Schema, alternatives, listed, map_schemas, resolve, too_large

# llguidance's parser tracks every way in which the text may go on: one item for each branch of an anyOf, and four for
# each optional property. The time for a token mask grows with their number, and the whole batch waits for it.
MAX_PARSER_ITEMS = 4096
ITEMS_PER_OPTIONAL_PROPERTY = 4
MAX_REWRITE_STEPS = 200_000  # Rewriting adds schemas and follows $refs, so the input's size does not bound its work.
MAX_UNIQUE_ARRAYS = 400  # enough for every arrangement of five values

_BUILT_IN_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_LOOK_AROUND = re.compile(r"(?<!\\)\(\?<?[=!]")
_HEX = "[0-9a-fA-F]"
_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31|02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_FORMAT_PATTERNS = {
    **{f"uuid{n}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$" for n in range(1, 9)},
    # llguidance has these too, but only for JSON strings, not for keys or raw text.
    "uuid": f"^{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}T{_TIME}$",
}


def enforceable_schema(root: Schema) -> Schema:
    """Return the rewritten schema, or raise an error if it is too large to enforce."""
    widths: dict[int, int] = {}
    steps = 0

    def count(more_steps: int) -> None:
        nonlocal steps
        if (steps := steps + more_steps) > MAX_REWRITE_STEPS:
            raise too_large("It has too many parts once its $refs and lists of values are expanded.")

    def expand(schema: object) -> list[Schema]:
        options = alternatives(schema, root)
        count(sum(1 + len(listed(option, "enum")) for option in options))
        return options

    def rewrite(schema: Schema) -> Schema:
        count(1 + len(listed(schema, "enum")))
        _check_width(_width(schema, root, widths))
        schema = dict(schema)
        _rewrite_unions(schema)
        _rewrite_format(schema)
        if "propertyNames" in schema:
            _rewrite_property_names(schema, expand(schema.pop("propertyNames")))
            _check_width(_width(schema, root, {}))
        if schema.pop("uniqueItems", False):
            _rewrite_unique_items(schema, expand(schema.get("items", True)))
        return schema

    try:
        rewritten: Schema = map_schemas(root, rewrite)
    except RecursionError:
        raise too_large("Its parts or $refs nest too deeply.") from None
    return rewritten


def string_patterns(schema: Schema) -> list[str]:
    """Regexes that a string must match in order to fit the schema."""
    patterns = [schema.get("pattern"), _FORMAT_PATTERNS.get(str(schema.get("format")))]
    if "minLength" in schema or "maxLength" in schema:
        patterns.append(f"^(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})$")
    return [pattern for pattern in patterns if isinstance(pattern, str)]


def _rewrite_unions(schema: Schema) -> None:
    if "discriminator" in schema and "oneOf" in schema and "anyOf" not in schema:
        schema["anyOf"] = schema.pop("oneOf")  # The branches cannot overlap, but llguidance does not see that.
    if schema.get("not") in ({}, True):  # Zod's `never`
        del schema["not"]
        schema["allOf"] = [False]
    # pydantic's Decimal is a number or a string with a look-ahead. Output that fits one branch fits the schema.
    if branches := [each for each in listed(schema, "anyOf") if not _needs_look_around(each)]:
        schema["anyOf"] = branches


def _needs_look_around(schema: object) -> bool:
    if not isinstance(schema, dict) or str(schema.get("format")) in _BUILT_IN_FORMATS:
        return False
    return bool(_LOOK_AROUND.search(str(schema.get("pattern"))))


def _rewrite_format(schema: Schema) -> None:
    if not isinstance(format := schema.get("format"), str):
        return
    if format not in _BUILT_IN_FORMATS:
        del schema["format"]
        if format in _FORMAT_PATTERNS:
            schema.setdefault("pattern", _FORMAT_PATTERNS[format])
    elif _LOOK_AROUND.search(str(schema.get("pattern"))):
        del schema["pattern"]  # Zod writes its own regex for a format beside the format's name.


def _rewrite_property_names(schema: Schema, options: list[Schema]) -> None:
    """`options` are the alternatives for a property's name."""
    values = schema.get("additionalProperties", True)
    if values is False or "patternProperties" in schema or not isinstance(schema.get("properties", {}), dict):
        return
    if (names := _finite_values(options)) is not None:
        allowed = {name: values for name in names if isinstance(name, str)}
        schema["properties"] = allowed | schema.get("properties", {})
        schema["additionalProperties"] = False
    elif len(options) == 1 and (patterns := string_patterns(options[0])) and not _LOOK_AROUND.search(patterns[0]):
        schema["patternProperties"], schema["additionalProperties"] = {patterns[0]: values}, False


def _rewrite_unique_items(schema: Schema, options: list[Schema]) -> None:
    """No grammar can compare arbitrary items. But if there are few possible items, all valid arrays can be listed."""
    if schema.keys() & {"prefixItems", "enum", "const", "anyOf"} or (values := _finite_values(options)) is None:
        return
    shortest, longest = schema.get("minItems", 0), schema.get("maxItems", len(values))
    if isinstance(shortest, int) and isinstance(longest, int):
        lengths = range(max(shortest, 0), min(longest, len(values)) + 1)
        arrays = (list(array) for length in lengths for array in itertools.permutations(values, length))
        if len(found := list(itertools.islice(arrays, MAX_UNIQUE_ARRAYS + 1))) <= MAX_UNIQUE_ARRAYS:
            schema["anyOf"] = [{"const": array} for array in found] + [{"not": {}}] * (not found)
            if "null" in listed(schema, "type"):
                schema["anyOf"].append({"type": "null"})


def _finite_values(options: list[Schema]) -> list[object] | None:
    """The distinct values that fit one of the options, or None if the options do not list them."""
    values: list[object] = []
    for option in options:
        if "const" in option or "enum" in option:
            values += [option["const"]] if "const" in option else listed(option, "enum")
        elif option.get("type") in ("boolean", "null"):
            values += [True, False] if option["type"] == "boolean" else [None]
        else:
            return None
    return list({json.dumps(value, sort_keys=True): value for value in values}.values())


def _width(schema: object, root: Schema, known: dict[int, int]) -> int:
    """About how many items the parser must track at once inside a value of this schema, nested values aside."""
    if not isinstance(schema, dict):
        return 1
    if not schema.keys() & {"properties", "anyOf", "oneOf", "allOf", "$ref"}:
        return 1
    if id(schema) not in known:
        known[id(schema)] = 0  # for a $ref that leads back here
        parts = listed(schema, "anyOf") + listed(schema, "oneOf") + listed(schema, "allOf")
        if "$ref" in schema:
            parts.append(resolve(schema["$ref"], root))
        properties = schema.get("properties")
        optional = properties.keys() - map(str, listed(schema, "required")) if isinstance(properties, dict) else ()
        width = ITEMS_PER_OPTIONAL_PROPERTY * len(optional) + sum(_width(part, root, known) for part in parts)
        known[id(schema)] = max(width, 1)
    return known[id(schema)]


def _check_width(width: int) -> None:
    if width > MAX_PARSER_ITEMS:
        raise too_large(
            "One value may have at most "
            f"{MAX_PARSER_ITEMS // ITEMS_PER_OPTIONAL_PROPERTY} optional properties, or {MAX_PARSER_ITEMS} "
            "alternatives. Make more of the properties required, or split the schema."
        )
