"""The forms in which callers give prompts and conversations, and their conversion to `Prompt`."""

import numbers
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.sampling_params import SamplingParams, brief, checked_text
from vattn.runtime.tool_choice import ToolConfig, read_tool_config

ROLE_PATTERN = r"[\w .-]{1,128}"  # Some templates put a role inside a special token's spelling, as in <|user|>.

T = TypeVar("T")
Message = Mapping[str, Any]
Tools = Sequence[Mapping[str, Any]] | None
ToolChoice = str | Mapping[str, Any] | None
Params = SamplingParams | Sequence[SamplingParams] | None


@dataclass(frozen=True)
class Chat:
    """A conversation, and how its template is applied."""

    messages: Sequence[Message]
    add_generation_prompt: bool | None = None  # None means true, unless the last message is continued
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    tools: Tools = None  # This field and the following ones mean what they do in OpenAI's API.
    tool_choice: ToolChoice = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None

    def tool_config(self) -> ToolConfig:
        return read_tool_config(self.tools, self.tool_choice, self.parallel_tool_calls)

    def template_variables(self) -> dict[str, Any]:
        """Return `chat_template_kwargs`, with the variables that `reasoning_effort` stands for."""
        if not isinstance(self.chat_template_kwargs, Mapping):
            raise InvalidRequestError(f"chat_template_kwargs must be a dict, not {brief(self.chat_template_kwargs)}.")
        if self.reasoning_effort is None:
            return dict(self.chat_template_kwargs)
        effort = checked_text("reasoning_effort", self.reasoning_effort)
        # Most templates have no levels of effort, only this switch.
        return {"reasoning_effort": effort, "enable_thinking": effort != "none", **self.chat_template_kwargs}

    def checked_messages(self) -> list[dict[str, Any]]:
        """Return checked copies of the messages, each with its content as one string."""
        if not isinstance(self.messages, list | tuple) or not self.messages:
            raise InvalidRequestError("messages must be a list of at least one message.")
        return [_checked_message(f"messages[{index}]", message) for index, message in enumerate(self.messages)]


Prompt = str | Sequence[int] | Chat


def _checked_message(where: str, message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not message.get("role"):
        raise InvalidRequestError(f"{where} must be an object with a role and content.")
    role, content = checked_text(f"{where}.role", message["role"]), message.get("content")
    if not re.fullmatch(ROLE_PATTERN, role):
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


def as_list(value: Any) -> Any:
    """Turn an array, a tensor or a generator into a list, and return any other value unchanged."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping) else value


def normalize_prompt(prompt: Any, params: SamplingParams | None) -> tuple[Prompt, SamplingParams]:
    """Accept text, token ids, messages, or vLLM's {"prompt": ...} and {"prompt_token_ids": ...}."""
    params = SamplingParams() if params is None else params
    if not isinstance(params, SamplingParams):
        raise InvalidRequestError(f"The sampling parameters must be a SamplingParams, not {brief(params)}.")
    if isinstance(prompt, Mapping):
        keys = prompt.keys() - {"cache_salt"}
        if not keys or not keys <= {"prompt", "prompt_token_ids"}:
            raise InvalidRequestError(f"A prompt's dict takes prompt or prompt_token_ids, not {brief(list(prompt))}.")
        params = replace(params, cache_salt=prompt.get("cache_salt", params.cache_salt))
        prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
    prompt = as_list(prompt)
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], Mapping):
        prompt = Chat(prompt)
    if not isinstance(prompt, str | list | Chat):
        raise InvalidRequestError(f"A prompt must be text or a list of token ids, not {brief(prompt)}.")
    return prompt, params


def normalize_prompts(prompts: Any, params: Params) -> list[tuple[Prompt, SamplingParams]]:
    """Accept one prompt or several, with one SamplingParams for all or one for each."""
    prompts = as_list(prompts)
    if not isinstance(prompts, list) or (prompts and isinstance(prompts[0], numbers.Number)):
        prompts = [prompts]
    each = as_list(params)
    each = each if isinstance(each, list) else [each] * len(prompts)
    if len(each) != len(prompts):
        raise InvalidRequestError(f"There are {len(prompts)} prompts but {len(each)} SamplingParams.")
    return for_each_prompt(normalize_prompt, list(zip(prompts, each, strict=True)))


def for_each_prompt(function: Callable[[Any, Any], T], pairs: Sequence[tuple[Any, Any]]) -> list[T]:
    """Apply `function` to each prompt and its parameters. With several prompts, an error says which one failed."""
    results = []
    for index, pair in enumerate(pairs):
        try:
            results.append(function(*pair))
        except InvalidRequestError as error:
            raise type(error)(f"Prompt {index}: {error}" if len(pairs) > 1 else str(error)) from None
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
    """Accept one conversation or several."""
    several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
    options = (add_generation_prompt, continue_final_message, chat_template_kwargs or {})
    tool_options = (tools, tool_choice, parallel_tool_calls)
    return [Chat(conversation, *options, *tool_options) for conversation in (messages if several else [messages])]
