"""Holds one call against the server's limits. docs/limits.md describes each."""

import json
from typing import Any

from vattn.runtime.config import ServerLimits
from vattn.runtime.errors import InvalidRequestError, TooLargeError
from vattn.runtime.prompts import Chat
from vattn.runtime.sampling_params import SamplingParams

NESTING = frozenset({dict, list})


def check_size(limits: ServerLimits, size: int) -> None:
    if size > int(limits.max_body_size):
        raise TooLargeError(f"The request has over {limits.max_body_size} bytes. See --max-body-size.")


def check_nesting(limits: ServerLimits, what: str, value: Any) -> None:
    level: list[Any] = [[value]]
    for _ in range(limits.max_json_depth + 1):
        insides = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [each for inside in insides for each in inside if type(each) in NESTING]):
            return
    raise InvalidRequestError(
        f"{what} is nested too deeply; the most is {limits.max_json_depth} levels. See --max-json-depth."
    )


def check_chat(limits: ServerLimits, chat: Chat) -> None:
    """For a conversation whose JSON came in parts."""
    for name in ("messages", "chat_template_kwargs", "tools", "tool_choice"):
        check_nesting(limits, name, getattr(chat, name))


def check_prompt_count(limits: ServerLimits, count: int) -> None:
    _check("The number of prompts", count, limits.max_prompts, "--max-prompts")


def check_params(limits: ServerLimits, params: SamplingParams) -> None:
    stops = params.stop or ()
    _check("n", params.n, limits.max_n, "--max-n")
    _check("The number of stop strings", len(stops), limits.max_stop_strings, "--max-stop-strings")
    _check("A stop string's length", max(map(len, stops), default=0), limits.max_stop_length, "--max-stop-length")
    if params.structured_outputs and isinstance(schema := params.structured_outputs.json, str):
        check_nesting(limits, "The JSON schema", json.loads(schema))


def check_choices(limits: ServerLimits, count: int) -> None:
    _check("n over all prompts", count, limits.max_choices, "--max-choices")


def _check(what: str, value: int, most: int, flag: str) -> None:
    if value > most:
        raise InvalidRequestError(f"{what} is {value}; the most is {most}. See {flag}.")
