"""Chooses the grammar for a request, from its constraint, its tools and any answer that its prompt has begun."""

import re
from collections.abc import Mapping
from dataclasses import replace

from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.json_text import read_json_text
from vattn.runtime.sampling_params import StructuredOutputsParams, brief
from vattn.runtime.text.chat.reply_grammar import reply_subgrammars
from vattn.runtime.text.chat.reply_spec import ReplySpec
from vattn.runtime.text.grammar import Grammar, GrammarCompiler
from vattn.runtime.text.subgrammars import FIXED_SPACING, LOOSE_SPACING, constraint_subgrammar


def compile_request_grammar(
    compiler: GrammarCompiler,
    constraint: StructuredOutputsParams | None,
    reply: ReplySpec | None,
    added_tokens: Mapping[str, int],
) -> Grammar:
    """Either there is a constraint, or the reply's tool calls must match their schemas.

    Agents offer strict tools beside those of MCP servers, whose schemas may have any keyword. If those cannot be
    enforced and no tool call is forced, the tools that are not strict may have any arguments, as in OpenAI's API.
    """
    try:
        return _compile(compiler, constraint, reply, added_tokens)
    except InvalidRequestError:
        if not reply or reply.tools.required:
            raise
        strict = {tool["function"]["name"] for tool in reply.tools.tools if tool["function"].get("strict")}
        if not (free := {name: {"type": "object"} for name in reply.tools.schemas if name not in strict}):
            raise
    tools = replace(reply.tools, schemas=reply.tools.schemas | free)
    return _compile(compiler, constraint, replace(reply, tools=tools), added_tokens)


def _compile(
    compiler: GrammarCompiler,
    constraint: StructuredOutputsParams | None,
    reply: ReplySpec | None,
    added_tokens: Mapping[str, int],
) -> Grammar:
    def compile_with(spacing: Mapping[str, object]) -> Grammar:
        answer = constraint_subgrammar(constraint, spacing) if constraint else None
        if reply and (reply.reasoning or reply.tool_format):
            return compiler.compile(**reply_subgrammars(reply, answer, added_tokens))
        assert answer
        return compiler.compile(answer)

    grammar = compile_with(FIXED_SPACING)
    answer_schemas = [read_json_text(constraint.json)] if constraint and isinstance(constraint.json, str) else []
    compiler.check_costly_values({"anyOf": [*answer_schemas, *(reply.tools.schemas.values() if reply else ())]})
    if not (reply and (prefilled := reply.prefilled_answer)):
        return grammar
    if continued := compiler.advanced(grammar, prefilled):
        return continued
    if constraint and (constraint.json or constraint.json_object) and (start := re.search(r"[{\[]", prefilled)):
        begun = prefilled[start.start() :]
        if continued := compiler.advanced(grammar, begun) or compiler.advanced(compile_with(LOOSE_SPACING), begun):
            return continued
        if begun == prefilled:
            raise InvalidRequestError(
                f"The last message, {brief(prefilled)}, cannot be continued into JSON that fits the schema. "
                "Properties must come in the schema's order."
            )
    return grammar  # The prefilled text only introduces the answer, as in "Here is the JSON:".
