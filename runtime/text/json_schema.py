"""Answers questions about a JSON schema. A malformed part counts as absent; llguidance reports it if it is enforced."""

import functools
import json
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from vattn.runtime.errors import InvalidRequestError

Schema = dict[str, Any]

ALL_TYPES = frozenset({"string", "integer", "number", "boolean", "null", "array", "object"})
MAX_EXPANDED_SCHEMAS = 16384  # $refs can make the number of alternatives exponential in a schema's size.
MAX_EXPANDED_DEPTH = 32

_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_KEYWORDS_WITH_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_KEYWORDS_WITH_SCHEMAS = {
    *("items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames", "anyOf", "oneOf", "allOf")
}


def too_large(reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"The schema is too large to enforce. {reason}")


def map_schemas(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """Return a copy with `change` applied to the schema and to each schema inside it, from the outside in."""
    if isinstance(schema, list):
        return [map_schemas(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema
    changed = dict(change(schema))
    for keyword, value in changed.items():
        if keyword in _KEYWORDS_WITH_SCHEMAS:
            changed[keyword] = map_schemas(value, change)
        elif keyword in _KEYWORDS_WITH_NAMED_SCHEMAS and isinstance(value, dict):
            changed[keyword] = {name: map_schemas(each, change) for name, each in value.items()}
    return changed


def resolve(reference: object, root: Schema) -> object:
    """The part of `root` that a $ref points to. True, which is the schema of any value, if there is none."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return True
    target: object = root
    for step in reference.split("/")[1:]:
        step = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            target = {str(index): each for index, each in enumerate(target)}
        target = target.get(step, True) if isinstance(target, dict) else True
    return target


def standalone(part: Schema, root: Schema) -> Schema:
    """Turn a part of `root` into a schema of its own, whose $refs still resolve."""

    def rebase(schema: Schema) -> Schema:
        reference = schema.get("$ref")
        is_local = isinstance(reference, str) and reference.startswith("#")
        return schema | {"$ref": "#/$defs/root" + str(reference)[1:]} if is_local else schema

    if '"$ref"' not in json.dumps(part):
        return part
    nested_root = {keyword: value for keyword, value in root.items() if keyword not in ("$id", "$schema")}
    rebased: Schema = map_schemas(part | {"$defs": {"root": nested_root}}, rebase)
    return rebased


def alternatives(schema: object, root: Schema) -> list[Schema]:
    """The schemas of which a value must fit one, with $ref, allOf, anyOf and oneOf expanded at the top level."""
    budget = MAX_EXPANDED_SCHEMAS

    def expand(schema: object, depth: int) -> list[Schema]:
        nonlocal budget
        budget -= 1
        if depth > MAX_EXPANDED_DEPTH:
            raise too_large("Its unions or $refs nest too deeply.")
        if not isinstance(schema, dict):
            return [] if schema is False else [{}]
        groups = [[each] for each in listed(schema, "allOf")] + [listed(schema, "anyOf"), listed(schema, "oneOf")]
        if "$ref" in schema:
            groups.append([resolve(schema["$ref"], root)])
        merged = [{key: value for key, value in schema.items() if key not in ("$ref", "allOf", "anyOf", "oneOf")}]
        for group in filter(None, groups):
            options = [option for each in group for option in expand(each, depth + 1)]
            budget -= len(merged) * len(options)
            if budget < 0:
                raise too_large("One of its values has too many alternatives.")
            merged = [_both(first, second) for first in merged for second in options]
        return merged

    return expand(schema, 0)


def listed(schema: Schema, keyword: str) -> list[Any]:
    return value if isinstance(value := schema.get(keyword), list) else []


def _both(first: Schema, second: Schema) -> Schema:
    """Merge two schemas that both apply. Properties add up; for any other keyword, `first` wins."""
    merged = second | first
    if isinstance(first.get("properties"), dict) and isinstance(second.get("properties"), dict):
        merged["properties"] = second["properties"] | first["properties"]
    if required := listed(first, "required") + listed(second, "required"):
        merged["required"] = required
    return merged


def types_of(alternative: Schema) -> frozenset[str]:
    """The JSON types that one of `alternatives` allows."""
    if values := [alternative["const"]] if "const" in alternative else listed(alternative, "enum"):
        return frozenset(_TYPE_NAMES.get(type(value), "null") for value in values)
    declared = listed(alternative, "type") or [alternative.get("type")]
    types = ALL_TYPES.intersection(map(str, declared)) or ALL_TYPES
    return types | {"null"} if alternative.get("nullable") is True else types


def property_types(schema: Schema, key: str) -> frozenset[str]:
    """The JSON types that an object's schema allows for one property. All of them, if it does not say."""
    try:
        return _declared_types(schema, key) or ALL_TYPES
    except InvalidRequestError:  # The schema is too large to read, which is no error while it is not enforced.
        return ALL_TYPES


def _declared_types(schema: Schema, key: str) -> frozenset[str]:
    objects = alternatives(schema, schema)
    declared = [each["properties"][key] for each in objects if key in _named(each, "properties")]
    declared = declared or [each for object_ in objects for each in _named(object_, "patternProperties").values()]
    declared = declared or [each.get("additionalProperties", True) for each in objects]
    types = (types_of(option) for each in declared for option in alternatives(each, schema))
    return functools.reduce(frozenset.union, types, frozenset[str]())


def _named(schema: Schema, keyword: str) -> Schema:
    return value if isinstance(value := schema.get(keyword), dict) else {}
