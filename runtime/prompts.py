"""The forms that prompts and conversations come in."""

import numbers
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.sampling_params import SamplingParams, brief, checked_text
from vattn.runtime.tool_choice import Offer, read_offer

ROLE = r"[\w .-]{1,128}"  # some templates put a role inside a special token's spelling, as in <|user|>

T = TypeVar("T")
Message = Mapping[str, Any]
Tools = Sequence[Mapping[str, Any]] | None
ToolChoice = str | Mapping[str, Any] | None
Params = SamplingParams | Sequence[SamplingParams] | None


@dataclass(frozen=True)
class Chat:
    """A conversation, and how its template is applied."""

    messages: Sequence[Message]
    add_generation_prompt: bool | None = None  # by default, unless the last message is continued
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    tools: Tools = None  # these three as in OpenAI's API
    tool_choice: ToolChoice = None
    parallel_tool_calls: bool = True

    def tool_config(self) -> Offer:
        return read_offer(self.tools, self.tool_choice, self.parallel_tool_calls)

    def checked_messages(self) -> list[dict[str, Any]]:
        """The messages, checked, each with its content as one string."""
        if not isinstance(self.messages, list | tuple) or not self.messages:
            raise InvalidRequestError("messages must be a list of at least one message.")
        return [_plain(f"messages[{index}]", message) for index, message in enumerate(self.messages)]


Prompt = str | Sequence[int] | Chat


def _plain(where: str, message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not message.get("role"):
        raise InvalidRequestError(f"{where} must be an object with a role and content.")
    role, content = checked_text(f"{where}.role", message["role"]), message.get("content")
    if not re.fullmatch(ROLE, role):
        raise InvalidRequestError(f"{where}.role must be a plain name, such as user or assistant, not {brief(role)}.")
    if isinstance(content, list | tuple):
        for part in content:
            if not isinstance(part, Mapping) or part.get("type") != "text":
                kind = brief(part.get("type") if isinstance(part, Mapping) else type(part).__name__)
                raise InvalidRequestError(f"{where}.content has a part of type {kind}; only text is supported.")
        content = "\n".join(checked_text(f"A text part of {where}", part.get("text")) for part in content)
    elif content is None and role == "assistant":
        content = ""
    return {**message, "content": checked_text(f"{where}.content", content)}


def _listed(value: Any) -> Any:
    """Arrays, tensors and generators as lists."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping) else value


def normalize_prompt(prompt: Any, params: SamplingParams | None) -> tuple[Prompt, SamplingParams]:
    """From text, token ids, messages, or vLLM's {"prompt": ...} and {"prompt_token_ids": ...}."""
    params = SamplingParams() if params is None else params
    if not isinstance(params, SamplingParams):
        raise InvalidRequestError(f"The sampling parameters must be a SamplingParams, not {brief(params)}.")
    if isinstance(prompt, Mapping):
        keys = prompt.keys() - {"cache_salt"}
        if not keys or not keys <= {"prompt", "prompt_token_ids"}:
            raise InvalidRequestError(f"A prompt's dict takes prompt or prompt_token_ids, not {brief(list(prompt))}.")
        params = replace(params, cache_salt=prompt.get("cache_salt", params.cache_salt))
        prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
    prompt = _listed(prompt)
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], Mapping):
        prompt = Chat(prompt)
    if not isinstance(prompt, str | list | Chat):
        raise InvalidRequestError(f"A prompt must be text or a list of token ids, not {brief(prompt)}.")
    return prompt, params


def normalize_prompts(prompts: Any, params: Params) -> list[tuple[Prompt, SamplingParams]]:
    """From one prompt or several, with one SamplingParams for all or one for each."""
    prompts = _listed(prompts)
    if not isinstance(prompts, list) or (prompts and isinstance(prompts[0], numbers.Number)):
        prompts = [prompts]
    each = _listed(params)
    each = each if isinstance(each, list) else [each] * len(prompts)
    if len(each) != len(prompts):
        raise InvalidRequestError(f"There are {len(prompts)} prompts but {len(each)} SamplingParams.")
    return for_each_prompt(normalize_prompt, list(zip(prompts, each, strict=True)))


def for_each_prompt(call: Callable[[Any, Any], T], pairs: Sequence[tuple[Any, Any]]) -> list[T]:
    """`call` for each prompt and its parameters. If there are several, a refusal says which it was."""
    results = []
    for index, pair in enumerate(pairs):
        try:
            results.append(call(*pair))
        except InvalidRequestError as error:
            raise InvalidRequestError(f"Prompt {index}: {error}" if len(pairs) > 1 else str(error)) from None
    return results


def normalize_chats(
    messages: Any,
    add_generation_prompt: bool | None,
    continue_final_message: bool,
    chat_template_kwargs: Mapping[str, Any] | None,
    tools: Tools = None,
    tool_choice: ToolChoice = None,
    parallel_tool_calls: bool = True,
) -> list[Chat]:
    """From one conversation or several."""
    several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
    options = (add_generation_prompt, continue_final_message, chat_template_kwargs or {})
    offer = (tools, tool_choice, parallel_tool_calls)
    return [Chat(conversation, *options, *offer) for conversation in (messages if several else [messages])]
