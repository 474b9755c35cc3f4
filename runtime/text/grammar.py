"""Compiles constraints into llguidance's matchers. This runs on the caller's thread, so the engine never waits."""

import functools
import json
import random
import re
import threading
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.sampling_params import brief
from vattn.runtime.text.grammar_subprocess import check_in_subprocess
from vattn.runtime.text.json_schema import Schema, map_schemas, too_large
from vattn.runtime.text.schema_rewrite import MAX_PARSER_ITEMS
from vattn.runtime.text.subgrammars import Subgrammar, check_size, one_line
from vattn.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

CACHED_GRAMMARS = 64
LARGE_ENUM = 1000
MAX_TRIED_VALUES = 32
TRIED_TOKENS = 24
_OVER_A_LIMIT = re.compile(r".*(items; max is|too many|too (big|large|complex)|fuel|size limit)", re.IGNORECASE)


class Grammar(NamedTuple):
    initial_matcher: "LLMatcher"  # Requests share it, so each must advance its own copy.
    mask_words: int  # 32-bit words in a token mask. A tokenizer may have more tokens than its model.


class GrammarCompiler:
    """Any thread may use it. It loads nothing until the first constraint comes."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._eos_token_ids = sorted(token for token in eos_token_ids if token < vocab_size)
        self._vocabulary_lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None
        self._compile_cached = functools.lru_cache(CACHED_GRAMMARS)(self._compile)
        self._is_over_a_limit_cached = functools.lru_cache(4 * CACHED_GRAMMARS)(self._is_over_a_limit)

    def compile(self, start: Subgrammar, **others: Subgrammar) -> Grammar:
        """A Lark rule refers to one of `others` as @name."""
        text = json.dumps({"grammars": [start, *({"name": name, **each} for name, each in others.items())]})
        check_size(len(text))
        return self._compile_cached(text)

    def advanced(self, grammar: Grammar, text: str) -> Grammar | None:
        """Return the grammar of what may follow `text`, or None if no match begins with `text`."""
        matcher = grammar.initial_matcher.deep_copy()
        fits = matcher.consume_tokens(self._load_vocabulary().tokenize_str(text))
        return grammar._replace(initial_matcher=matcher) if fits else None

    def check_costly_values(self, schema: Schema) -> None:
        """Refuse a schema with a large enum or a pattern for which llguidance cannot compute masks.

        Its limit on the work for one mask would otherwise be hit only when the output reaches that value.
        """
        costly: dict[str, str] = {}

        def collect(part: Schema) -> Schema:
            if isinstance(values := part.get("enum"), list) and len(values) > LARGE_ENUM:
                costly[json.dumps({"enum": values})] = f"An enum has {len(values)} values; use fewer."
            if isinstance(pattern := part.get("pattern"), str) and "{" in pattern:
                advice = f"The pattern {brief(pattern)} is too complex; use smaller bounds on repetition."
                costly[json.dumps({"type": "string", "pattern": pattern})] = advice
            return part

        map_schemas(schema, collect)
        for value_schema in sorted(costly, key=len, reverse=True)[:MAX_TRIED_VALUES]:
            if self._is_over_a_limit_cached(value_schema):
                raise too_large(costly[value_schema])

    def _is_over_a_limit(self, schema: str) -> bool:
        """Generate the first few tokens of a value at random."""
        matcher, rng = self._new_matcher(f'{{"grammars": [{{"json_schema": {schema}}}]}}'), random.Random(0)
        for _ in range(TRIED_TOKENS):
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            if matcher.is_stopped():
                break
            matcher.consume_token(int(rng.choice(np.flatnonzero(mask).tolist())))
        return bool(_OVER_A_LIMIT.match(matcher.get_error()))

    def _compile(self, text: str) -> Grammar:
        check_in_subprocess(text)
        matcher = self._new_matcher(text)
        matcher.compute_bitmask()  # Some errors show only at the first mask.
        if matcher.is_error():
            raise InvalidRequestError(f"The schema or grammar cannot be enforced: {matcher_error(matcher)}")
        return Grammar(matcher, -(-self._load_vocabulary().vocab_size // 32))

    def _new_matcher(self, text: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        # A schema's need for parser items is only estimated, so the real limit leaves room above the estimate's.
        limits = LLParserLimits(max_items_in_row=2 * MAX_PARSER_ITEMS, verbose_errors=False)
        return LLMatcher(self._load_vocabulary(), text, log_level=0, limits=limits)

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
    if _OVER_A_LIMIT.match(error):
        return "It is too large. Use fewer alternatives and optional properties, or smaller bounds on repetition."
    return one_line(error)
