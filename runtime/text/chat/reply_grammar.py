"""Builds the grammar of a whole reply: reasoning if the model has any, and then tool calls or an answer."""

import json
import re
from collections.abc import Mapping

from vattn.runtime.text.chat.gemma_grammar import gemma_arguments_rule
from vattn.runtime.text.chat.probe import PROBE_ID
from vattn.runtime.text.chat.reply_spec import ReplySpec
from vattn.runtime.text.chat.tool_call_parser import ID_LENGTH
from vattn.runtime.text.chat.xml_grammar import xml_arguments_rule
from vattn.runtime.text.lark import ANY_TEXT, LarkBuilder, literal, text_without
from vattn.runtime.text.subgrammars import Subgrammar, check_size, json_subgrammar
from vattn.runtime.text.tool_formats.gemma import GemmaFormat


def reply_subgrammars(
    reply: ReplySpec, answer: Subgrammar | None, added_tokens: Mapping[str, int]
) -> dict[str, Subgrammar]:
    """Return the arguments for `GrammarCompiler.compile`. A reply without tool calls must match `answer`."""
    lark, bodies = LarkBuilder(added_tokens), []
    check_size(len(json.dumps(reply.tools.schemas)))
    if reply.reasoning and reply.reasoning.is_harmony:
        return lark.build(_harmony_messages(lark, reply, answer))
    if reply.tool_format:
        bodies.append(_tool_calls(lark, reply, after_text=not (reply.tools.required or answer)))
    if answer and not reply.tools.required:
        bodies.append(lark.subgrammar(answer))
    return lark.build(f"{_reasoning(lark, reply)} ({' | '.join(bodies)})")


def _harmony_messages(lark: LarkBuilder, reply: ReplySpec, answer: Subgrammar | None) -> str:
    """The headers are the model's usual ones. A tool call ends the reply, so there is at most one."""

    def header(text: str) -> str:
        return lark.fixed(f"<|channel|>{text}<|message|>")

    text = " & ".join(map(text_without, ("<|end|>", "<|start|>", "<|channel|>")))
    rest = f"{lark.text_then(text, '<|end|>')} {lark.fixed('<|start|>assistant')}"
    endings = [
        f"{header(f'commentary to=functions.{name} <|constrain|>json')} {lark.subgrammar(json_subgrammar(schema))}"
        for name, schema in reply.tools.schemas.items()
    ]
    if endings and not (reply.tools.required or answer):
        endings = [f"({header('commentary')} {rest})? ({' | '.join(endings)})"]
    if not reply.tools.required:
        endings.append(f"{header('final')} {lark.subgrammar(answer) if answer else lark.terminal(text)}")
    reasoning = rest if reply.prefilled_reasoning is not None else f"({header('analysis')} {rest})?"
    return f"{reasoning} ({' | '.join(endings)})"


def _reasoning(lark: LarkBuilder, reply: ReplySpec) -> str:
    if not (format := reply.reasoning):
        return ""
    rest = f"{lark.text_then(text_without(format.end), format.end)} {lark.fixed(format.space_after)}"
    is_open = reply.prefilled_reasoning is not None
    return rest if is_open else f"({lark.fixed(format.space_before + format.start)} {rest})?"


def _tool_calls(lark: LarkBuilder, reply: ReplySpec, after_text: bool) -> str:
    """With `after_text`, the model may also write any text that the parser will not take for a tool call."""
    format, layout = reply.tool_format, reply.call_layout
    assert format
    assert layout

    def fixed(text: str) -> str:
        # The id's quotes must be in the same lexeme as the id.
        parts = re.split(f'("?{PROBE_ID}"?)', text)
        any_id = f"[A-Za-z0-9]{{{ID_LENGTH}}}"
        return " ".join(
            f"/{each.replace(PROBE_ID, any_id)}/" if PROBE_ID in each else lark.fixed(each) for each in parts
        )

    # A quoted name is one lexeme, as in a JSON schema's grammar. Otherwise the lexer would have to choose between a
    # tool call and a JSON answer at the quote.
    quote = '"' if layout.before_first_name.endswith('"') else ""
    calls = []
    for name, schema in reply.tools.schemas.items():
        if format.xml_arguments:
            arguments = xml_arguments_rule(lark, format.xml_arguments, schema, layout.python_literals)
        elif isinstance(format, GemmaFormat):
            arguments = gemma_arguments_rule(lark, name, schema)
        else:
            arguments = lark.subgrammar(json_subgrammar(schema))
        calls.append(f"{fixed(quote + name + layout.after_name)} {arguments}")
    call = lark.rule(" | ".join(calls))

    is_whole_reply, marker = format.optional_prefix is not None, format.start_marker
    several = reply.tools.parallel and not is_whole_reply  # Llama's templates take one tool call in a message.
    more = f"({fixed(layout.between_calls.removesuffix(quote))} {call})*" if several else ""
    opening = layout.before_first_name.removesuffix(quote).removeprefix(marker)
    after_marker = lark.rule(f"{fixed(opening)} {call} {more} {fixed(layout.after_last_arguments)}")
    at_once = f"{fixed(reply.space_before_calls + marker)} {after_marker}"
    if not after_text:
        return at_once
    if is_whole_reply:
        return f"{at_once} | " + lark.terminal(rf"/(?s:.+)/ & ~(/\s*/ {literal(marker)} {ANY_TEXT})")
    text = lark.terminal(f"/(?s:.+)/ & {text_without(marker)}")
    return f"{text} | {lark.text_then(text_without(marker), marker)} {after_marker}"
