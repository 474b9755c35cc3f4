"""The forms in which callers give prompts and conversations, and their conversion to `Prompt`."""

import numbers
import re
import secrets
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.lora_request import LoRARequest
from vattn.runtime.sampling_params import SamplingParams, brief, checked_text
from vattn.runtime.tool_choice import ToolConfig, read_tool_config

if TYPE_CHECKING:
    from PIL.Image import Image

ROLE_PATTERN = r"[\w .-]{1,128}"  # Some templates put a role inside a special token's spelling, as in <|user|>.
# In a checked message's content, this and a number of nine digits stand for an image. No client can guess it.
IMAGE_MARK = f"{secrets.randbelow(10**20):020}"
IMAGE_PARTS = ("image_url", "image_pil", "image")  # Each is a part's type, and the name of its field.
NO_IMAGES = (
    "The prompt has an image, but this engine takes only text. Images need a model whose vision tower vattn runs, with "
    "its preprocessor_config.json, and no --language-model-only or --limit-mm-per-prompt of 0."
)

T = TypeVar("T")
ImageSource: TypeAlias = "str | bytes | Image"  # a URL, the bytes of a file, or Pillow's image
Message = Mapping[str, Any]
Adapters = LoRARequest | Sequence[LoRARequest | None] | None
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

    def checked_messages(self, images: list[ImageSource] | None = None) -> list[dict[str, Any]]:
        """Return checked copies of the messages, each with its content as one string.

        Images are added to `images`. In the content each leaves a mark with its index, which `content_parts` reads.
        """
        if not isinstance(self.messages, list | tuple) or not self.messages:
            raise InvalidRequestError("messages must be a list of at least one message.")
        images = [] if images is None else images
        return [_checked_message(f"messages[{index}]", each, images) for index, each in enumerate(self.messages)]


@dataclass(frozen=True)
class ImagePrompt:
    """A prompt with vLLM's multi_modal_data. Its text or its ids have the model's image token once for each image."""

    prompt: str | Sequence[int]
    images: Sequence[ImageSource]


Prompt = str | Sequence[int] | Chat | ImagePrompt


def content_parts(content: str) -> list[str | int]:
    """A checked message's texts and the indices of its images, in their order."""
    first, *rest = content.split(IMAGE_MARK)
    parts: list[str | int] = [first]
    for each in rest:
        parts += int(each[:9]), each[9:]
    return [part for part in parts if part != ""]


def may_have_images(prompt: Prompt) -> bool:
    """A quick look at a prompt that is not checked yet."""
    if not (isinstance(prompt, Chat) and isinstance(prompt.messages, list | tuple)):
        return isinstance(prompt, ImagePrompt)
    contents = (message.get("content") for message in prompt.messages if isinstance(message, dict))
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return any(isinstance(part, dict) and part.get("type") in IMAGE_PARTS for part in parts)


def _checked_image(where: str, given: Any) -> ImageSource:
    pillow = sys.modules.get("PIL.Image")  # Whoever has one of its images has imported it.
    if isinstance(given, bytes) or (pillow and isinstance(given, pillow.Image)):
        return given
    if not isinstance(given, str):
        raise InvalidRequestError(f"{where} must be a URL, or in Python a Pillow image or bytes, not {brief(given)}.")
    return checked_text(where, given)


def _joined_parts(where: str, parts: Sequence[Any], images: list[ImageSource]) -> str:
    pieces, follows_text = [], False
    for part in parts:
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        if kind == "text":
            pieces.append("\n" * follows_text + checked_text(f"A text part of {where}", part.get("text")))
        elif kind in IMAGE_PARTS:
            given = part.get(kind, part.get("url"))
            pieces.append(f"{IMAGE_MARK}{len(images):09}")
            images.append(
                _checked_image(f"An image of {where}", given.get("url") if isinstance(given, Mapping) else given)
            )
        else:
            raise InvalidRequestError(
                f"{where}.content has a part of type {brief(kind)}; only text and image_url are supported."
            )
        follows_text = kind == "text"
    return "".join(pieces)


def _checked_message(where: str, message: Any, images: list[ImageSource]) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not message.get("role"):
        raise InvalidRequestError(f"{where} must be an object with a role and content.")
    role, content = checked_text(f"{where}.role", message["role"]), message.get("content")
    if not re.fullmatch(ROLE_PATTERN, role):
        raise InvalidRequestError(f"{where}.role must be a plain name, such as user or assistant, not {brief(role)}.")
    if isinstance(content, list | tuple):
        content = _joined_parts(where, content, images)
    elif content is None and role == "assistant":
        content = ""
    return {**message, "content": checked_text(f"{where}.content", content)}


def as_list(value: Any) -> Any:
    """Turn an array, a tensor or a generator into a list, and return any other value unchanged."""
    if type(value) is list:  # The commonest case needs none of the slow checks below.
        return value.copy()
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping) else value


def as_prompt_list(given: Any) -> list[Any]:
    """One prompt or several, as a list of prompts. A list of numbers is one prompt's token ids."""
    given = as_list(given)
    return [given] if not isinstance(given, list) or (given and isinstance(given[0], numbers.Number)) else given


def normalize_prompt(prompt: Any, params: SamplingParams | None) -> tuple[Prompt, SamplingParams]:
    """Accept text, token ids, messages, or vLLM's {"prompt": ...} and {"prompt_token_ids": ...}."""
    params = SamplingParams() if params is None else params
    if not isinstance(params, SamplingParams):
        raise InvalidRequestError(f"The sampling parameters must be a SamplingParams, not {brief(params)}.")
    images = []
    if isinstance(prompt, Mapping):
        keys, images = prompt.keys() - {"cache_salt", "multi_modal_data"}, _images_in(prompt.get("multi_modal_data"))
        if not keys or not keys <= {"prompt", "prompt_token_ids"}:
            raise InvalidRequestError(f"A prompt's dict takes prompt or prompt_token_ids, not {brief(list(prompt))}.")
        params = replace(params, cache_salt=prompt.get("cache_salt", params.cache_salt))
        prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
    prompt = as_list(prompt)
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], Mapping):
        prompt = Chat(prompt)
    if not isinstance(prompt, str | list if images else str | list | Chat | ImagePrompt):
        raise InvalidRequestError(f"A prompt must be text or a list of token ids, not {brief(prompt)}.")
    return ImagePrompt(prompt, images) if images else prompt, params


def _images_in(multi_modal_data: Any) -> list[ImageSource]:
    if not isinstance(data := multi_modal_data or {}, Mapping) or data.keys() - {"image"}:
        given = brief(list(data) if isinstance(data, Mapping) else data)
        raise InvalidRequestError(f"multi_modal_data must be a dict with only the key image, not {given}.")
    images = data.get("image", [])
    return [_checked_image("An image", each) for each in (images if isinstance(images, list | tuple) else [images])]


def normalize_prompts(prompts: Any, params: Params) -> list[tuple[Prompt, SamplingParams]]:
    """Accept one prompt or several, with one SamplingParams for all or one for each."""
    prompts, each = as_prompt_list(prompts), as_list(params)
    each = each if isinstance(each, list) else [each] * len(prompts)
    if len(each) != len(prompts):
        raise InvalidRequestError(f"There are {len(prompts)} prompts but {len(each)} SamplingParams or LoRARequests.")
    return for_each_prompt(normalize_prompt, list(zip(prompts, each, strict=True)))


def with_adapters(params: Params, lora_request: Any) -> Any:
    """vLLM's `lora_request` is one adapter for all prompts, or one for each. Here it travels in their parameters."""
    if lora_request is None:
        return params

    def with_adapter(one: Any, adapter: Any) -> Any:
        one = SamplingParams() if one is None else one
        return replace(one, lora_request=adapter) if isinstance(one, SamplingParams) else one

    each, adapters = as_list(params), as_list(lora_request)
    if not isinstance(each, list) and not isinstance(adapters, list):
        return with_adapter(each, adapters)
    each = each if isinstance(each, list) else [each] * len(adapters)
    adapters = adapters if isinstance(adapters, list) else [adapters] * len(each)
    if len(each) != len(adapters):
        raise InvalidRequestError(f"There are {len(each)} SamplingParams but {len(adapters)} LoRARequests.")
    return [*map(with_adapter, each, adapters)]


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
