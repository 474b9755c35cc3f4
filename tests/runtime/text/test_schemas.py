"""Schemas as pydantic and Zod write them, and schemas that are too large."""

import decimal
import functools
import json
import pathlib
import random
import string
from typing import Annotated, Literal

import pytest
from pydantic import UUID4, BaseModel, Field, TypeAdapter

from tests.runtime.text.chat.templates import tokenizer_with
from tests.support import SMOLLM2
from tests.text_models import EOS, TEMPLATE
from vattn import InvalidRequestError, StructuredOutputsParams
from vattn.runtime.text.grammar import GrammarCompiler
from vattn.runtime.text.request_grammar import compile_request_grammar
from vattn.runtime.text.subgrammars import constraint_subgrammar
from vattn.runtime.text.tokenizer import Tokenizer
from vattn.workers.spec.files import SMALL_FILES, locate

UUID_4, UUID_1 = "123e4567-e89b-42d3-a456-426614174000", "123e4567-e89b-12d3-a456-426614174000"
STRING = {"type": "string"}


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]
    name: str


def of(type_):
    return TypeAdapter(type_).json_schema()


def record(keys):
    return {"type": "object", "propertyNames": keys, "additionalProperties": {"type": "integer"}}


def nested(schema):
    return {"type": "object", "properties": {"first": STRING, "then": schema}, "required": ["first", "then"]}


@functools.cache
def compiler():
    tokenizer = tokenizer_with(TEMPLATE)
    return GrammarCompiler(tokenizer, tokenizer.backend.get_vocab_size(), frozenset([EOS]))


def allows(schema, value):
    matcher = (
        compiler().compile(constraint_subgrammar(StructuredOutputsParams(json=schema))).initial_matcher.deep_copy()
    )
    token_ids = tokenizer_with(TEMPLATE).encode(json.dumps(value), add_special_tokens=False)
    return (
        all(matcher.compute_bitmask() and matcher.consume_token(each) for each in token_ids) and matcher.is_accepting()
    )


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (of(UUID4), UUID_4, UUID_1),
        (of(pathlib.Path), "/etc", 1),
        (of(set[int]), [1, 2], ["a"]),
        (of(set[Literal["a", "b", "c"]]), ["c", "a"], ["a", "a"]),
        (of(set[bool] | None), None, [True, True]),
        (of(dict[Literal["a", "b"], int]), {"b": 1}, {"c": 1}),
        (of(dict[UUID4, int]), {UUID_4: 1}, {"a": 1}),
        (of(decimal.Decimal), 1.5, None),
        (of(Annotated[Cat | Dog, Field(discriminator="kind")]), {"kind": "dog", "name": "R"}, {"kind": "dog"}),
        (record(STRING), {"any": 1}, {"any": "a"}),
        (record(STRING | {"pattern": "^k[0-9]$"}), {"k1": 1, "k2": 2}, {"key": 1}),
        (record(STRING | {"maxLength": 2}), {"ab": 1}, {"abc": 1}),
        (STRING | {"format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z.]+$"}, "a@b.org", "a"),
        (STRING | {"format": "starts_with", "pattern": "^id_.*"}, "id_7", "7"),
        ({"anyOf": [{"not": {}}, STRING]}, "a", 1),
        ({"type": "object", "properties": {"format": STRING, "uniqueItems": STRING}}, {"format": "a"}, {"format": 1}),
        ({"const": {"format": "path", "uniqueItems": True}}, {"format": "path", "uniqueItems": True}, {}),
    ],
)
def test_what_can_be_enforced_is(schema, good, bad):
    assert (allows(schema, good), allows(schema, bad)) == (True, False)


def optional_properties(count):
    return {"type": "object", "properties": {f"p{index}": STRING for index in range(count)}}


def branches(count):
    return {"anyOf": [{"type": "object", "properties": {"k": {"const": n}}, "required": ["k"]} for n in range(count)]}


@pytest.mark.parametrize(("schema", "value"), [(optional_properties(1024), {"p9": "a"}), (branches(2500), {"k": 7})])
def test_a_schema_near_the_limit_is_followed_to_the_end(schema, value):
    assert allows(nested(schema), {"first": "a", "then": value})


@pytest.mark.parametrize(
    "schema",
    [
        nested(optional_properties(1025)),
        nested(branches(4100)),
        nested({"anyOf": [{"$ref": "#/$defs/wide"}] * 3}) | {"$defs": {"wide": optional_properties(500)}},
        {"$ref": "#/$defs/0", "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(5000)}},
        {"prefixItems": [{"uniqueItems": True, "items": {"enum": [1, 2, 3, 4, 5]}}] * 1000},
    ],
    ids=["optional properties", "alternatives", "both", "a chain", "expanded"],
)
def test_a_schema_too_large_to_enforce_is_refused_before_generation(schema):
    with pytest.raises(InvalidRequestError, match="The schema is too large to enforce"):
        allows(schema, None)


def test_a_value_that_is_too_costly_for_a_real_vocabulary_is_refused_before_generation():
    tokenizer, rng = Tokenizer(locate(SMOLLM2, None, SMALL_FILES)), random.Random(0)
    real = GrammarCompiler(tokenizer, tokenizer.backend.get_vocab_size(), frozenset([EOS]))
    words = ["".join(rng.choices(string.ascii_lowercase, k=10)) for _ in range(50_000)]

    def compiled(schema):
        return compile_request_grammar(real, StructuredOutputsParams(json=nested(schema)), None, {})

    for fine in ({"enum": words[:5000]}, STRING | {"pattern": r"^\w{1,50}$"}):
        assert not compiled(fine).initial_matcher.is_error()
    with pytest.raises(InvalidRequestError, match=r"too large to enforce\. An enum has 50000 values"):
        compiled({"enum": words})
    with pytest.raises(InvalidRequestError, match=r"too large to enforce\. The pattern"):
        compiled(STRING | {"pattern": r"^(\w{1,50} ?){1,500}$"})
