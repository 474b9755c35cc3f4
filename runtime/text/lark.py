"""Helps to write a grammar in llguidance's dialect of Lark.

Its lexer takes the longest lexeme that it can and never backtracks. So fixed text is split into small lexemes, and
free text forms one lexeme together with the text that ends it.
"""

import json
import re
from collections.abc import Callable, Mapping

from vattn.runtime.text.subgrammars import Subgrammar, check_size, lark_subgrammar
from vattn.runtime.text.tool_formats.reader import MARKER, split_lexemes

ANY_TEXT = "/(?s:.*)/"
_REGEX_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)  # an escape, a character class or one character


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex(pattern: str) -> str:
    """A terminal for text in which `pattern` is found. As in a JSON schema, only ^ and $ anchor it."""
    from llguidance import regex_to_lark

    # A terminal always matches the whole text and cannot have anchors, so each top-level branch is rewritten.
    branches, depth = [list[str]()], 0
    for token in _REGEX_TOKEN.findall(pattern):
        depth += (token == "(") - (token == ")")
        if token == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(token)
    for tokens in branches:
        tokens[:] = tokens[1:] if tokens[:1] == ["^"] else ["(?s:.*)", *tokens]
        tokens[:] = tokens[:-1] if tokens[-1:] == ["$"] else [*tokens, "(?s:.*)"]
    whole = "|".join("".join(tokens) for tokens in branches)
    return f"/(?:{regex_to_lark(whole, 'dw')})/"


def text_without(marker: str) -> str:
    return f"{ANY_TEXT} & ~({ANY_TEXT} {literal(marker)} {ANY_TEXT})"


class LarkBuilder:
    """Collects rules, terminals and subgrammars. Each method returns an expression for use in further rules."""

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._added_tokens = added_tokens
        self._names: dict[tuple[str, str], str] = {}  # by kind and definition, so that nothing is defined twice
        self._recursive: dict[str, str] = {}  # the names of such rules, by their keys
        self._subgrammars: dict[str, Subgrammar] = {}
        self._characters = 0

    def build(self, start: str) -> dict[str, Subgrammar]:
        lines = [f"{name}: {definition}" for (_, definition), name in self._names.items()]
        return {"start": lark_subgrammar(f"start: {start}", *lines), **self._subgrammars}

    def rule(self, definition: str) -> str:
        return self._define("rule", definition)

    def recursive_rule(self, key: str, define: Callable[[], str]) -> str:
        """The one rule for `key`. `define` may ask for the same key, and then gets that rule."""
        if key not in self._recursive:
            name = self._recursive[key] = f"recursive_{len(self._recursive)}"
            self._grow(len(definition := define()))
            self._names[name, definition] = name
        return self._recursive[key]

    def terminal(self, definition: str) -> str:
        return self._define("TERMINAL", definition)

    def subgrammar(self, grammar: Subgrammar) -> str:
        """A JSON schema must be a grammar of its own, so that its $refs resolve."""
        self._grow(len(json.dumps(grammar)))
        self._subgrammars[name := f"part_{len(self._subgrammars)}"] = grammar
        return f"@{name}"

    def fixed(self, text: str) -> str:
        """Text in a grammar never matches a special token, so a marker that is a token is written as its id."""
        return " ".join(
            f"<[{self._added_tokens[lexeme]}]>" if self._is_token(lexeme) else literal(lexeme)
            for lexeme in split_lexemes(text)
        )

    def text_then(self, text: str, ending: str) -> str:
        """Text that matches the terminal expression `text`, and then `ending`, which has one marker."""
        before, marker, after = ending.partition(ending.strip())
        if self._is_token(marker):
            return f"{self.terminal(f'({text}) {literal(before)}')} {self.fixed(marker + after)}"
        return f"{self.terminal(f'({text}) {literal(before + marker)}')} {self.fixed(after)}"

    def _define(self, kind: str, definition: str) -> str:
        self._grow(len(definition))
        return self._names.setdefault((kind, definition), f"{kind}_{len(self._names)}")

    def _grow(self, characters: int) -> None:
        """Refuse an oversized grammar while it is being built. $refs can make it far larger than its schemas."""
        self._characters += characters
        check_size(self._characters)

    def _is_token(self, lexeme: str) -> bool:
        return lexeme in self._added_tokens and bool(MARKER.fullmatch(lexeme))
