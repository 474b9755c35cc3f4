"""Builds the grammar of a tool's arguments for the XML formats, in which strings are raw text and not JSON."""

from typing import NamedTuple

from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.text.json_schema import Schema, alternatives, standalone, types_of
from vattn.runtime.text.lark import ANY_TEXT, LarkBuilder, literal, regex, text_without
from vattn.runtime.text.schema_rewrite import enforceable_schema, string_patterns
from vattn.runtime.text.subgrammars import json_subgrammar
from vattn.runtime.text.tool_formats.xml_arguments import XmlArguments


def xml_arguments_rule(lark: LarkBuilder, xml: XmlArguments, schema: Schema, python_literals: bool) -> str:
    """The arguments come in the schema's order, as they do in JSON."""
    root = enforceable_schema(schema)
    builder = _ArgumentsBuilder(lark, xml, root, python_literals)
    return lark.rule(any_of([builder.arguments(each) for each in alternatives(root, root)]))


class _ArgumentsBuilder:
    def __init__(self, lark: LarkBuilder, xml: XmlArguments, root: Schema, python_literals: bool) -> None:
        self._lark, self._xml, self._root, self._python_literals = lark, xml, root, python_literals

    def arguments(self, schema: Schema) -> str:
        listed, required, free = properties_of(schema, self._root)
        sequence = [
            self._argument(literal(key), each) + ("" if key in required else "?") for key, each in listed.items()
        ]
        sequence += [self._argument(self._lark.terminal(rf"/[^<>\s]+/ & {keys}"), each) + "*" for keys, each in free]
        return " ".join(sequence) or '""'

    def _argument(self, key: str, schema: object) -> str:
        lark, xml = self._lark, self._xml
        return lark.rule(f"{lark.fixed(xml.before_key)} {key} {lark.fixed(xml.before_value)} ({self._value(schema)})")

    def _value(self, schema: object) -> str:
        """The value and the text that closes it."""
        lark, xml = self._lark, self._xml
        closing, choices, json_types = lark.fixed(xml.after_value), [], set[str]()
        for option in alternatives(schema, self._root):
            types = types_of(option)
            if "const" in option or isinstance(option.get("enum"), list):
                values = [option["const"]] if "const" in option else option["enum"]
            else:
                values = [True, False] * ("boolean" in types) + [None] * ("null" in types)
                json_types |= types - {"string", "boolean", "null"}
                if "string" in types:
                    text = " & ".join([text_without(xml.value_end_tag), *map(regex, string_patterns(option))])
                    choices.append(lark.text_then(text, xml.after_value))
            if words := [literal(xml.write_value(value, self._python_literals)) for value in values]:
                choices.append(lark.text_then(" | ".join(words), xml.after_value))
        if json_types:
            json_schema = standalone({"type": sorted(json_types), "allOf": [schema]}, self._root)
            choices.append(f"{lark.subgrammar(json_subgrammar(json_schema))} {closing}")
        return any_of(choices)


class Properties(NamedTuple):
    """What an object may hold."""

    listed: dict[str, object]  # each one's schema
    required: list[object]
    free: list[tuple[str, object]]  # a terminal expression for some of the other keys, and their values' schema


def properties_of(schema: Schema, root: Schema) -> Properties:
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not isinstance(properties, dict) or not isinstance(required, list):
        raise InvalidRequestError("In a tool's parameters, properties must be an object and required a list.")
    others = schema.get("additionalProperties", True)
    listed = properties | {str(key): others for key in required if str(key) not in properties}
    patterns = schema.get("patternProperties")
    free = [(regex(key), value) for key, value in patterns.items()] if isinstance(patterns, dict) else []
    if not free and others is not False:
        free = [(ANY_TEXT, others)]
    unlisted = "".join(f" & ~{literal(key)}" for key in listed)
    possible = {key: value for key, value in listed.items() if key in required or alternatives(value, root)}
    return Properties(possible, required, [(keys + unlisted, value) for keys, value in free])


def any_of(choices: list[str]) -> str:
    if not choices:
        raise InvalidRequestError("A tool's schema cannot be enforced: no value fits one of its required parts.")
    return " | ".join(choices)
