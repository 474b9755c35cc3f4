"""Compiles constraints into llguidance's matchers. This runs on the caller's thread, so the engine never waits."""

import functools
import json
import re
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.sampling_params import StructuredOutputsParams
from vattn.runtime.text.grammar_subprocess import check_in_subprocess
from vattn.runtime.text.json_schema import Schema
from vattn.runtime.text.schema_rewrite import MAX_PARSER_ITEMS, enforceable_schema

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

    from vattn.runtime.text.tokenizer import Tokenizer

Subgrammar = dict[str, Any]  # {"lark_grammar": ...} or {"json_schema": ...}

MAX_CHARACTERS = 1 << 20
CACHED_GRAMMARS = 64
# JSON is written on one line, spaced as json.dumps does it. Given the choice, a model may write white space until
# max_tokens. The loose spacing is for continuing JSON that the caller has spaced in another way.
FIXED_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
LOOSE_SPACING = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,64}"}

_OVER_A_LIMIT = re.compile(r"items; max is|too many|too (big|large|complex)|fuel|size limit", re.IGNORECASE)


class Grammar(NamedTuple):
    initial_matcher: "LLMatcher"  # Requests share it, so each must advance its own copy.
    mask_words: int  # 32-bit words in a token mask. A tokenizer may have more tokens than its model.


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
        _check_size(wanted.grammar)
        try:
            return lark_subgrammar(any_to_lark(wanted.grammar))
        except Exception as error:  # Its parser raises plain Exceptions.
            raise InvalidRequestError(
                f"The grammar has no Lark rule named start, and is not valid GBNF: {_one_line(str(error))}"
            ) from None
    _check_size(schema := wanted.json if isinstance(wanted.json, str) else '{"type": "object"}')
    return json_subgrammar(json.loads(schema), spacing)


class GrammarCompiler:
    """Any thread may use it. It loads nothing until the first constraint comes."""

    def __init__(self, tokenizer: "Tokenizer", vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._eos_token_ids = sorted(token for token in eos_token_ids if token < vocab_size)
        self._vocabulary_lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None
        self._compile_cached = functools.lru_cache(CACHED_GRAMMARS)(self._compile)

    def compile(self, start: Subgrammar, **others: Subgrammar) -> Grammar:
        """A Lark rule refers to one of `others` as @name."""
        text = json.dumps({"grammars": [start, *({"name": name, **each} for name, each in others.items())]})
        _check_size(text)
        return self._compile_cached(text)

    def advanced(self, grammar: Grammar, text: str) -> Grammar | None:
        """Return the grammar of what may follow `text`, or None if no match begins with `text`."""
        matcher = grammar.initial_matcher.deep_copy()
        fits = matcher.consume_tokens(self._load_vocabulary().tokenize_str(text))
        return grammar._replace(initial_matcher=matcher) if fits else None

    def _compile(self, text: str) -> Grammar:
        from llguidance import LLMatcher, LLParserLimits

        check_in_subprocess(text)
        vocabulary = self._load_vocabulary()
        # A schema's need for parser items is only estimated, so the real limit leaves room above the estimate's.
        limits = LLParserLimits(max_items_in_row=2 * MAX_PARSER_ITEMS, verbose_errors=False)
        matcher = LLMatcher(vocabulary, text, log_level=0, limits=limits)
        matcher.compute_bitmask()  # Some errors show only at the first mask.
        if matcher.is_error():
            raise InvalidRequestError(f"The schema or grammar cannot be enforced: {matcher_error(matcher)}")
        return Grammar(matcher, -(-vocabulary.vocab_size // 32))

    def _load_vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        if not self._eos_token_ids:
            raise InvalidRequestError("Constrained output ends with an EOS token, and this model names none.")
        with self._vocabulary_lock:
            if not self._vocabulary:
                backend = self._tokenizer.backend
                size = max(self._vocab_size, max(backend.get_vocab().values()) + 1)
                try:
                    self._vocabulary = LLTokenizer(backend.to_str(), size, self._eos_token_ids)
                except ValueError as error:
                    raise InvalidRequestError(f"Output cannot be constrained with this tokenizer: {error}") from None
            return self._vocabulary


def matcher_error(matcher: "LLMatcher") -> str:
    """Why the matcher has failed, in words for the caller."""
    error = matcher.get_error().replace("<non-verbose/>", "").partition("<backtrace>")[0]
    if error.startswith("NoExtension"):
        return "No token can continue the output."
    if _OVER_A_LIMIT.search(error.partition("\n")[0]):
        return "It is too large. Use fewer alternatives and optional properties, or smaller bounds on repetition."
    return _one_line(error)


def _one_line(message: str) -> str:
    return " ".join(message[:400].split())


def _check_size(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise InvalidRequestError(f"The schema or grammar has {len(text)} characters; the most is {MAX_CHARACTERS}.")
