"""Turns a schema, a regex, a choice or a grammar into the JSON that llguidance compiles."""

import json
from collections.abc import Mapping
from typing import Any

from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.json_text import read_json_text
from vattn.runtime.sampling_params import StructuredOutputsParams
from vattn.runtime.text.json_schema import Schema
from vattn.runtime.text.schema_rewrite import enforceable_schema

Subgrammar = dict[str, Any]  # {"lark_grammar": ...} or {"json_schema": ...}

MAX_CHARACTERS = 1 << 20
# JSON is written on one line, spaced as json.dumps does it. Given the choice, a model may write white space until
# max_tokens. The loose spacing is for continuing JSON that the caller has spaced in another way.
FIXED_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
LOOSE_SPACING = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,64}"}


def lark_subgrammar(*rules: str) -> Subgrammar:
    return {"lark_grammar": "\n".join(rules)}


def json_subgrammar(schema: Schema, spacing: Mapping[str, object] = FIXED_SPACING) -> Subgrammar:
    if not isinstance(options := schema.get("x-guidance", {}), Mapping):
        raise InvalidRequestError("A schema's x-guidance must be an object.")
    return {"json_schema": {**enforceable_schema(schema), "x-guidance": {**spacing, **options}}}


def constraint_subgrammar(wanted: StructuredOutputsParams, spacing: Mapping[str, object] = FIXED_SPACING) -> Subgrammar:
    from llguidance import regex_to_lark
    from llguidance.gbnf_to_lark import any_to_lark

    if wanted.regex is not None:
        return lark_subgrammar(f"start: /{regex_to_lark(wanted.regex, 'dw')}/")
    if wanted.choice is not None:
        choices = (json.dumps(choice, ensure_ascii=False) for choice in wanted.choice)
        return lark_subgrammar("start: CHOICE", "CHOICE: " + " | ".join(choices))
    if wanted.grammar is not None:
        check_size(len(wanted.grammar))
        try:
            return lark_subgrammar(any_to_lark(wanted.grammar))
        except Exception as error:  # Its parser raises plain Exceptions.
            raise InvalidRequestError(
                f"The grammar has no Lark rule named start, and is not valid GBNF: {one_line(str(error))}"
            ) from None
    schema = wanted.json if isinstance(wanted.json, str) else '{"type": "object"}'
    check_size(len(schema))
    return json_subgrammar(read_json_text(schema), spacing)


def one_line(message: str) -> str:
    return " ".join(message[:400].split())


def check_size(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise InvalidRequestError(f"The schema or grammar has {characters} characters; the most is {MAX_CHARACTERS}.")
