"""Checks one call against the server's limits. docs/limits.md describes each."""

from collections.abc import Callable, Sized
from typing import Any

from vattn.runtime.config import ServerLimits
from vattn.runtime.errors import InvalidRequestError, TooLargeError
from vattn.runtime.json_text import read_json_text
from vattn.runtime.prompts import Chat
from vattn.runtime.sampling_params import SamplingParams

CONTAINER_TYPES = frozenset({dict, list})
MAX_LABEL_CHARACTERS = 1024  # A request_id is repeated in each event, and a cache_salt is hashed for each choice.
LIMIT_OF_LIST = {
    "stop": "max_stop_strings",
    "stop_token_ids": "max_stop_token_ids",
    "logit_bias": "max_logit_bias",
    "bad_words": "max_bad_words",
    "allowed_token_ids": "max_allowed_token_ids",
}


def check_body_size(limits: ServerLimits, size: int) -> None:
    if size > int(limits.max_body_size):
        raise TooLargeError(f"The request has over {limits.max_body_size} bytes. See --max-body-size.")


def check_nesting(limits: ServerLimits, what: str, value: Any) -> None:
    level: list[Any] = [[value]]
    for _ in range(limits.max_json_depth + 1):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [child for siblings in children for child in siblings if type(child) in CONTAINER_TYPES]):
            return
    raise InvalidRequestError(
        f"{what} is nested too deeply; the most is {limits.max_json_depth} levels. See --max-json-depth."
    )


def check_chat_nesting(limits: ServerLimits, chat: Chat) -> None:
    """For gRPC, where a conversation's JSON comes as text in several fields."""
    for name in ("messages", "chat_template_kwargs", "tools", "tool_choice"):
        check_nesting(limits, name, getattr(chat, name))


def check_prompt_count(limits: ServerLimits, count: int) -> None:
    _check("The number of prompts", count, limits.max_prompts, "--max-prompts")


def check_label(name: str, label: str | None) -> None:
    if label and len(label) > MAX_LABEL_CHARACTERS:
        raise InvalidRequestError(f"{name} has {len(label)} characters; the most is {MAX_LABEL_CHARACTERS}.")


def check_list_lengths(limits: ServerLimits, get_field: Callable[[str], Any]) -> None:
    """Check the sampling fields that are lists as they were sent, before any time is spent on their entries."""
    for name, limit in LIMIT_OF_LIST.items():
        if isinstance(value := get_field(name), Sized):
            count, flag = 1 if isinstance(value, str) else len(value), "--" + limit.replace("_", "-")
            _check(f"The number of entries in {name}", count, getattr(limits, limit), flag)


def check_params(limits: ServerLimits, params: SamplingParams) -> None:
    check_label("cache_salt", params.cache_salt)
    stops = params.stop or ()
    _check("n", params.n, limits.max_n, "--max-n")
    _check("A stop string's length", max(map(len, stops), default=0), limits.max_stop_length, "--max-stop-length")
    longest_word = max(map(len, params.bad_words or ()), default=0)
    _check("A bad word's length", longest_word, limits.max_bad_word_length, "--max-bad-word-length")
    if params.structured_outputs and isinstance(schema := params.structured_outputs.json, str):
        check_nesting(limits, "The JSON schema", read_json_text(schema))


def check_choices(limits: ServerLimits, count: int) -> None:
    _check("n over all prompts", count, limits.max_choices, "--max-choices")


def prompt_token_counter(limits: ServerLimits) -> Callable[[int], None]:
    """Adds up one call's prompt tokens. Each choice holds a copy of its prompt, so a small body can cost much."""
    total = 0

    def add(tokens: int) -> None:
        nonlocal total
        total += tokens
        _check("The number of prompt tokens times n, so far,", total, limits.max_call_tokens, "--max-call-tokens")

    return add


def _check(what: str, value: int, limit: int, flag: str) -> None:
    if value > limit:
        raise InvalidRequestError(f"{what} is {value}; the most is {limit}. See {flag}.")
