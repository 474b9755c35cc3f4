"""Holds one call against the server's limits. docs/limits.md describes each."""

import json
from collections.abc import Callable, Sized
from typing import Any

from vattn.runtime.config import ServerLimits
from vattn.runtime.errors import InvalidRequestError, TooLargeError
from vattn.runtime.prompts import Chat
from vattn.runtime.sampling_params import SamplingParams

NESTING = frozenset({dict, list})
LABEL_CHARACTERS = 1024  # a request_id is repeated in each event, and a cache_salt is hashed for each choice
LISTS = {"stop": "max_stop_strings", "stop_token_ids": "max_stop_token_ids", "logit_bias": "max_logit_bias"}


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


def check_label(name: str, label: str | None) -> None:
    if label and len(label) > LABEL_CHARACTERS:
        raise InvalidRequestError(f"{name} has {len(label)} characters; the most is {LABEL_CHARACTERS}.")


def check_lists(limits: ServerLimits, field: Callable[[str], Any]) -> None:
    """For sampling fields as they were sent, before any entry is looked at."""
    for name, limit in LISTS.items():
        if isinstance(value := field(name), Sized):
            count, flag = 1 if isinstance(value, str) else len(value), "--" + limit.replace("_", "-")
            _check(f"The number of entries in {name}", count, getattr(limits, limit), flag)


def check_params(limits: ServerLimits, params: SamplingParams) -> None:
    check_label("cache_salt", params.cache_salt)
    stops = params.stop or ()
    _check("n", params.n, limits.max_n, "--max-n")
    _check("A stop string's length", max(map(len, stops), default=0), limits.max_stop_length, "--max-stop-length")
    if params.structured_outputs and isinstance(schema := params.structured_outputs.json, str):
        check_nesting(limits, "The JSON schema", json.loads(schema))


def check_choices(limits: ServerLimits, count: int) -> None:
    _check("n over all prompts", count, limits.max_choices, "--max-choices")


def token_budget(limits: ServerLimits) -> Callable[[int], None]:
    """For one call. Each choice holds a copy of its prompt, so a small body can ask for much memory."""
    spent = 0

    def spend(tokens: int) -> None:
        nonlocal spent
        spent += tokens
        _check("The number of prompt tokens times n, so far,", spent, limits.max_call_tokens, "--max-call-tokens")

    return spend


def _check(what: str, value: int, most: int, flag: str) -> None:
    if value > most:
        raise InvalidRequestError(f"{what} is {value}; the most is {most}. See {flag}.")
