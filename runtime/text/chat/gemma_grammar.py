"""Builds the grammar of a tool's arguments in Gemma 4's format. No part of it is JSON but the numbers."""

import json

from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.text.chat.xml_grammar import any_of, properties_of
from vattn.runtime.text.json_schema import Schema, alternatives, listed, too_large, types_of
from vattn.runtime.text.lark import LarkBuilder, literal, regex, text_without
from vattn.runtime.text.schema_rewrite import enforceable_schema, string_patterns
from vattn.runtime.text.subgrammars import json_subgrammar
from vattn.runtime.text.tool_formats.gemma import QUOTE, write_value

NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
UNSUPPORTED_KEYWORDS = (
    *("not", "if", "contains", "uniqueItems", "propertyNames", "minProperties", "maxProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
)


def gemma_arguments_rule(lark: LarkBuilder, name: str, schema: Schema) -> str:
    root = enforceable_schema(schema)
    try:
        return _ValueBuilder(lark, name, root).value(root)
    except RecursionError:
        raise too_large("Its objects and arrays nest too deeply.") from None


class _ValueBuilder:
    def __init__(self, lark: LarkBuilder, name: str, root: Schema) -> None:
        self._lark, self._name, self._root = lark, name, root

    def value(self, schema: object) -> str:
        def define() -> str:
            return any_of([choice for option in alternatives(schema, self._root) for choice in self._choices(option)])

        return self._lark.recursive_rule(json.dumps([self._name, schema]), define)

    def _choices(self, schema: Schema) -> list[str]:
        if keyword := next((each for each in UNSUPPORTED_KEYWORDS if schema.get(each)), None):
            raise InvalidRequestError(
                f"The schema of {self._name} cannot be enforced in Gemma's format: it has {keyword}."
            )
        if "const" in schema or "enum" in schema:
            return [*map(self._constant, [schema["const"]] if "const" in schema else listed(schema, "enum"))]
        types = types_of(schema)
        choices = ['"true"', '"false"'] * ("boolean" in types) + ['"null"'] * ("null" in types)
        if numbers := sorted(types & {"integer", "number"}):
            bounds = {keyword: schema[keyword] for keyword in NUMBER_KEYWORDS if keyword in schema}
            choices.append(self._lark.subgrammar(json_subgrammar({"type": numbers[-1], **bounds})))
        if "string" in types:
            choices.append(self._string(" & ".join([text_without(QUOTE), *map(regex, string_patterns(schema))])))
        if "array" in types:
            choices.append(f'"[" {self._items(schema)} "]"')
        if "object" in types:
            choices.append(f'"{{" {self._properties(schema)} "}}"')
        return choices

    def _constant(self, value: object) -> str:
        return self._string(literal(value)) if isinstance(value, str) else self._lark.fixed(write_value(value))

    def _string(self, text: str) -> str:
        return f"{self._lark.fixed(QUOTE)} {self._lark.text_then(text, QUOTE)}"

    def _items(self, schema: Schema) -> str:
        """An array has all its `prefixItems`, as far as `maxItems` allows."""
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if not all(type(each) is int and each >= 0 for each in (least, most or 0)) or (
            most is not None and most < least
        ):
            raise InvalidRequestError("minItems and maxItems must be whole numbers, with the first no greater.")
        first, rest = [*map(self.value, listed(schema, "prefixItems")[:most])], schema.get("items", True)
        if most == len(first) or (least <= len(first) and not alternatives(rest, self._root)):
            return ' "," '.join(first)
        may_be_empty, first = not (first or least), first or [self.value(rest)]
        limit = "" if most is None else most - len(first)
        more = f'("," {self.value(rest)}){{{max(least - len(first), 0)},{limit}}}' if limit != 0 else ""
        items = self._lark.rule(' "," '.join(first) + " " + more)
        return f"{items}?" if may_be_empty else items

    def _properties(self, schema: Schema) -> str:
        """They come in alphabetical order, as the template shows them to the model."""
        lark, (properties, required, free) = self._lark, properties_of(schema, self._root)
        # `whole` matches the properties from some point on if none came before, and `later` if one did.
        whole = later = '""'
        if others := [f'{lark.terminal(f"/[A-Za-z0-9_.-]+/ & {keys}")} ":" {self.value(each)}' for keys, each in free]:
            other = lark.rule(" | ".join(others))
            later = lark.rule(f'("," {other})*')
            whole = lark.rule(f"({other} {later})?")
        for key in sorted(properties, key=str.lower, reverse=True):
            own, is_optional = f'{literal(key)} ":" {self.value(properties[key])}', key not in required
            whole = lark.rule(f"{own} {later}" + f" | {whole}" * is_optional)
            later = lark.rule(f'("," {own}){"?" * is_optional} {later}')
        return whole
