"""The grammar of a whole reply: perhaps a thought, then calls or an answer."""

import re
from collections.abc import Mapping

from vattn.runtime.text.grammar import Part, lark_part, literal, schema_part
from vattn.runtime.text.tools.formats import Format
from vattn.runtime.text.tools.reply import END_THINK, THINK, Reply

ANYTHING = "/(?s:.*)/"


def reply_parts(reply: Reply, answer: Part | None, added_tokens: Mapping[str, int]) -> dict[str, Part]:
    """For `Grammars.compile`. `answer` is what a reply without calls must match."""
    rules, parts, bodies = _Rules(added_tokens), {}, []
    if reply.format:
        for nth, schema in enumerate(reply.offer.schemas.values()):
            parts[f"arguments_{nth}"] = schema_part(schema)  # a part of its own, so that its $refs resolve
        rules.add_calls(reply.format, list(reply.offer.schemas), reply.offer.parallel)
        bodies.append("calls")
    if not reply.offer.required:
        if answer:
            parts["answer"] = answer
            bodies.append("@answer")
        elif reply.format:
            bodies.append(rules.free_text(reply.format))
    thought = rules.thought(reply.is_thinking) if reply.may_think else ""
    return {"start": lark_part(f"start: {thought} ({' | '.join(bodies)})", *rules.lines), **parts}


class _Rules:
    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._added_tokens = added_tokens
        self.lines: list[str] = []

    def add_calls(self, format: Format, names: list[str], parallel: bool) -> None:
        calls = []
        for nth, name in enumerate(names):
            head = f'{{"name": "{name}", "{format.arguments_key}": ' if format.arguments_key else f"{name}[ARGS]"
            calls.append(f"{self._spell(head)} @arguments_{nth} {self._spell('}' if format.arguments_key else '')}")
        self.lines.append("call: " + " | ".join(calls))
        opening, closer = self._spell("" if format.bare else format.opener + format.before), self._spell(format.closer)
        if not parallel or format.bare:  # Llama's templates take one call a turn
            self.lines.append(f"calls: {opening} call {closer}")
        elif format.separator:
            self.lines.append(f"calls: {opening} call ({self._spell(format.separator)} call)* {closer}")
        else:
            self.lines.append(f"block: {opening} call {closer}")
            self.lines.append(f"calls: block ({self._spell(format.between_blocks)} block)*")

    def free_text(self, format: Format) -> str:
        """Text that the parser will not take for a call. Calls can follow it only if a token sets them off."""
        call = r"\s*\{" if format.bare else "(?s:.*)" + format.opener.replace("[", r"\[").replace("]", r"\]")
        self.lines.append(f"TEXT: /(?s:.+)/ & ~/{call}(?s:.*)/")
        return "TEXT calls?" if format.opener in self._added_tokens and not format.bare else "TEXT"

    def thought(self, opened: bool) -> str:
        if END_THINK in self._added_tokens:
            self.lines.append(f"THOUGHT: {ANYTHING} & ~({ANYTHING} {literal(END_THINK)} {ANYTHING})")
            self.lines.append(f"thought: THOUGHT {self._spell(END_THINK)}")
        else:
            self.lines.append(f"thought[lazy]: {ANYTHING} {literal(END_THINK)}")
        return r'thought "\n\n"' if opened else rf'({self._spell(THINK)} thought "\n\n")?'

    def _spell(self, text: str) -> str:
        """Text in a grammar never matches a special token, so markers that are tokens go by their ids.

        JSON is cut as a schema's lexer cuts it. A longer piece would shut out an answer that begins as a call does.
        """
        pieces = filter(None, re.split(r'(</?\w+>|\[[A-Z_]+\]|"[^"]*")', text))
        return " ".join(
            f"<[{self._added_tokens[each]}]>" if each in self._added_tokens else literal(each) for each in pieces
        )
