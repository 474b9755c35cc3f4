"""Constraints to llguidance's matchers. This runs on the caller's thread, so that the engine never waits for it."""

import functools
import json
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.sampling_params import StructuredOutputsParams
from vattn.runtime.text.grammar_trial import try_out
from vattn.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Part = dict[str, Any]  # {"lark_grammar": ...} or {"json_schema": ...}

MAX_CHARACTERS = 1 << 20
REMEMBERED = 64
# One line, spaced as json.dumps does it. Given the choice, a model may write white space until max_tokens.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar(NamedTuple):
    initial_matcher: "LLMatcher"  # to copy, never to advance
    mask_words: int  # in one of its masks; a tokenizer may have more tokens than its model


def lark_part(*rules: str) -> Part:
    return {"lark_grammar": "\n".join(rules)}


def schema_part(schema: Mapping[str, Any]) -> Part:
    if not isinstance(options := schema.get("x-guidance", {}), Mapping):
        raise InvalidRequestError("A schema's x-guidance must be an object.")
    return {"json_schema": {**schema, "x-guidance": {**SPACING, **options}}}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def part_for(wanted: StructuredOutputsParams) -> Part:
    from llguidance import regex_to_lark
    from llguidance.gbnf_to_lark import any_to_lark

    if wanted.regex is not None:
        return lark_part(f"start: /{regex_to_lark(wanted.regex, 'dw')}/")
    if wanted.choice is not None:
        return lark_part("start: CHOICE", "CHOICE: " + " | ".join(map(literal, wanted.choice)))
    if wanted.grammar is not None:
        _check_size(wanted.grammar)
        try:
            return lark_part(any_to_lark(wanted.grammar))
        except Exception as error:  # its parser raises plain Exceptions
            raise InvalidRequestError(
                f"The grammar has no Lark rule named start, and is not valid GBNF: {_one_line(str(error))}"
            ) from None
    return schema_part(json.loads(wanted.json) if isinstance(wanted.json, str) else {"type": "object"})


class Grammars:
    """Any thread may use it. It loads nothing until the first constraint comes."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._eos_token_ids = sorted(token for token in eos_token_ids if token < vocab_size)
        self._loading = threading.Lock()
        self._vocabulary: LLTokenizer | None = None
        self._remembered = functools.lru_cache(REMEMBERED)(self._compile)

    def compile(self, start: Part, **parts: Part) -> Grammar:
        """A Lark rule refers to one of `parts` as @name."""
        text = json.dumps({"grammars": [start, *({"name": name, **part} for name, part in parts.items())]})
        _check_size(text)
        return self._remembered(text)

    def _compile(self, text: str) -> Grammar:
        from llguidance import LLMatcher, LLParserLimits

        try_out(text)
        vocabulary = self._load()
        matcher = LLMatcher(vocabulary, text, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # some faults show only now
        if matcher.is_error():
            raise InvalidRequestError(f"The schema or grammar cannot be enforced: {matcher_error(matcher)}")
        return Grammar(matcher, -(-vocabulary.vocab_size // 32))

    def _load(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        if not self._eos_token_ids:
            raise InvalidRequestError("Constrained output ends with an EOS token, and this model names none.")
        with self._loading:
            if not self._vocabulary:
                backend = self._tokenizer.backend
                size = max(self._vocab_size, max(backend.get_vocab().values()) + 1)
                try:
                    self._vocabulary = LLTokenizer(backend.to_str(), size, self._eos_token_ids)
                except ValueError as error:
                    raise InvalidRequestError(f"Output cannot be constrained with this tokenizer: {error}") from None
            return self._vocabulary


def matcher_error(matcher: "LLMatcher") -> str:
    fault = matcher.get_error().replace("<non-verbose/>", "").partition("<backtrace>")[0]
    return "No token can continue the output." if fault.startswith("NoExtension") else _one_line(fault)


def _one_line(message: str) -> str:
    return " ".join(message[:400].split())


def _check_size(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise InvalidRequestError(f"The schema or grammar has {len(text)} characters; the most is {MAX_CHARACTERS}.")
