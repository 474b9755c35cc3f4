"""Renders a chat with the model's template, and tells what may follow the rendered prompt."""

import functools
import inspect
import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from vattn.runtime.errors import ConfigError, InvalidRequestError
from vattn.runtime.prompts import NO_IMAGES, Chat, ImageSource, content_parts
from vattn.runtime.text.chat.dropped_messages import MessageKeeper
from vattn.runtime.text.chat.harmony import with_harmony_effort, with_renderable_tools, with_thinking
from vattn.runtime.text.chat.probe import JsonObjects, ToolSupport, probe_reasoning_spacing, probe_tool_support
from vattn.runtime.text.chat.reasoning import MISTRAL_THINK, REASONING_FORMATS, ReasoningFormat
from vattn.runtime.text.chat.reply_spec import ReplySpec
from vattn.runtime.text.chat.tool_messages import adapt_to_template, with_checked_tool_calls
from vattn.runtime.text.special_tokens import SpecialTokenEscaper
from vattn.runtime.text.tool_formats.registry import TOOL_FORMATS

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

MAX_ERROR_CHARACTERS = 500


@dataclass(frozen=True)
class ChatSettings:
    """The engine settings of the same names."""

    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    default_chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for flag, name, known in [
            ("--tool-call-parser", self.tool_call_parser, TOOL_FORMATS.keys()),
            ("--reasoning-parser", self.reasoning_parser, REASONING_FORMATS.keys()),
        ]:
            if name is not None and name not in known:
                raise ConfigError(
                    f"{flag} {name} is not supported. Use one of {', '.join(sorted(known))}, or leave the flag out to "
                    "have the format detected from the chat template."
                )


class ChatTemplate:
    """Any thread may use it."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        escaper: SpecialTokenEscaper,
        added_tokens: Collection[str],
        settings: ChatSettings,
    ) -> None:
        self._apply, self._escaper, self._added_tokens = tokenizer.apply_chat_template, escaper, added_tokens
        self._source, self._settings = str(tokenizer.chat_template or ""), settings
        self._reserved_variables = {*inspect.signature(self._apply).parameters, "self", "messages", "conversations"}
        self._knows_developer_role = bool(re.search(r"""["']developer\\?["']""", self._source))
        self._name, self._keeper = tokenizer.name_or_path, MessageKeeper()
        self._has_warned_of_fallback = False
        if reserved := sorted(self._reserved_variables.intersection(settings.default_chat_template_kwargs)):
            raise ConfigError(f"--default-chat-template-kwargs cannot set {', '.join(reserved)}.")

    def describe(self) -> dict[str, str]:
        """The formats in use, in words for people."""
        if not self._source:
            return {"chat template": "none"}
        support, reasoning = self._tool_support, self._reasoning
        tool_calls = support.format.name if support.format else "an unknown format, so tools are refused"
        return {
            "tool calls": tool_calls + (" (the template has no format of its own)" if support.is_fallback else ""),
            "reasoning": f"{reasoning.start}...{reasoning.end}" if reasoning else "none",
        }

    def render(self, chat: Chat, images: list[ImageSource] | None = None) -> str:
        """Return the prompt, in which the special tokens that the request's own text spells are escaped.

        The chat's images are added to `images`, in the prompt's order. Without that list, an image is refused.
        """
        if not self._source:
            raise InvalidRequestError("The model has no chat template. Send a prompt, or start with --chat-template.")
        variables = chat.template_variables()
        if reserved := sorted(self._reserved_variables.intersection(variables)):
            raise InvalidRequestError(f"chat_template_kwargs cannot set {', '.join(reserved)}.")
        found: list[ImageSource] = []
        try:
            messages, tools = self._template_inputs(chat, found)
            variables = {**self._settings.default_chat_template_kwargs, **self._escaper.escape(variables)}
        except RecursionError:
            raise InvalidRequestError("The conversation is nested too deeply.") from None
        if self._is_harmony:
            variables = with_harmony_effort(variables)

        continued = chat.continue_final_message
        add_prompt = not continued if chat.add_generation_prompt is None else chat.add_generation_prompt
        # Templates close, respace or drop a last message's reasoning. It is then appended to the generation prompt.
        parts = self._continued_reasoning(chat) if len(messages) > 1 and not add_prompt else []
        if len(parts) == 2 and self._try_render(messages, tools, continue_final_message=True, **variables):
            parts = []  # The reasoning is closed, and this template keeps it as it is.
        if parts:
            messages, continued, add_prompt = messages[:-1], False, True
        variables["add_generation_prompt"] = add_prompt
        messages = self._keeper.arrange(messages, lambda each: self._try_render(each, tools and tools[:1], **variables))
        if found:
            if images is None:
                raise InvalidRequestError(NO_IMAGES)
            messages = [_with_image_parts(message, found, images) for message in messages]
        try:
            text = str(self._apply(messages, tools, tokenize=False, continue_final_message=continued, **variables))
        except Exception as error:  # A template may raise anything about messages that it does not accept.
            cause = self._escaper.unescape(str(error))[:MAX_ERROR_CHARACTERS]
            raise InvalidRequestError(f"The chat template refused the messages: {cause}") from None
        return self._with_reasoning(text, parts) if parts else text

    def reply_spec(self, chat: Chat, prompt: str) -> ReplySpec | None:
        """What the reply may hold after `prompt`, which is the chat's unescaped rendering. None for plain text only."""
        tools, reasoning, stripped = chat.tool_config(), self._reasoning, prompt.rstrip()
        trailing_space = prompt[len(stripped) :]
        parts = self._continued_reasoning(chat)
        prefilled_reasoning, prefilled_answer = parts[0] if len(parts) == 1 else None, ""
        if prefilled_reasoning is None and reasoning and stripped.endswith(reasoning.start):
            prefilled_reasoning = ""
        if prefilled_reasoning is None and chat.continue_final_message:
            content = chat.checked_messages()[-1]["content"]
            answer = content.rpartition(reasoning.end)[2] if reasoning else content
            # A template may have trimmed the message, and the model continues what is in the prompt.
            prefilled_answer = answer.strip() + trailing_space if answer.strip() else ""
            reasoning = None
        if reasoning and prefilled_reasoning is None and stripped.endswith(reasoning.end) and not self._is_harmony:
            reasoning = None
        if reasoning:
            reasoning = reasoning._replace(space_before=_still_missing(reasoning.space_before, trailing_space))
        if not tools.tools:
            spec = ReplySpec(tools, None, None, "", reasoning, prefilled_reasoning, prefilled_answer)
            return spec if reasoning or prefilled_answer else None
        support = self._tool_support
        space = "" if reasoning or prefilled_answer else _still_missing(support.space_before_calls, trailing_space)
        return ReplySpec(tools, support.format, support.layout, space, reasoning, prefilled_reasoning, prefilled_answer)

    def _template_inputs(self, chat: Chat, images: list[ImageSource]) -> tuple[JsonObjects, JsonObjects | None]:
        """The messages and the tools, checked, escaped and in the template's terms."""
        messages = chat.checked_messages(images)
        messages = [with_checked_tool_calls(f"messages[{index}]", each) for index, each in enumerate(messages)]
        for message in messages:
            if message.get("reasoning"):
                message.setdefault("reasoning_content", message["reasoning"])
            if message["role"] == "developer" and not self._knows_developer_role:
                message["role"] = "system"
        messages, tools = self._escaper.escape(messages), self._escaper.escape(chat.tool_config().tools)
        if self._is_harmony:
            messages, tools = with_thinking(messages), with_renderable_tools(tools)
        if not tools and not any("tool_calls" in message for message in messages):
            return messages, None
        support = self._tool_support
        if tools and not support.format:
            raise InvalidRequestError(
                "The chat template writes tool calls in an unknown format. If the model uses one of "
                f"{', '.join(sorted(TOOL_FORMATS))}, name it with --tool-call-parser."
            )
        if support.is_fallback and not self._has_warned_of_fallback:
            self._has_warned_of_fallback = True
            logger.warning(
                "The chat template of %s has no format for tool calls, so the prompt asks for the hermes format. A "
                "model that was not trained on it may use tools poorly. See --tool-call-parser.",
                self._name,
            )
        return adapt_to_template(messages, tools, support), tools if tools and support.lists_tools else None

    def _continued_reasoning(self, chat: Chat) -> list[str]:
        """If the chat continues a message that begins with reasoning: that, and the answer if the reasoning ends."""
        if not (chat.continue_final_message and (format := self._reasoning)):
            return []
        last = chat.checked_messages()[-1]
        content: str = last["content"].lstrip()
        has_reasoning = last["role"] == "assistant" and content.startswith(format.start)
        if format.is_harmony and format.end in content:  # What follows is a message of its own, and not an answer.
            return []
        return content.removeprefix(format.start).split(format.end, 1) if has_reasoning else []

    def _with_reasoning(self, prompt: str, parts: list[str]) -> str:
        """Append `_continued_reasoning` to a generation prompt, whatever that has written of the markers."""
        format = self._reasoning
        assert format
        text = format.end.join(self._escaper.escape(parts))
        prompt = prompt.rstrip().removesuffix(format.end) if prompt.rstrip().endswith(format.end) else prompt
        if (stripped := prompt.rstrip()).endswith(format.start):
            return stripped + text
        return prompt + _still_missing(format.space_before, prompt[len(stripped) :]) + format.start + text

    def _try_render(self, messages: JsonObjects, tools: JsonObjects | None, **variables: Any) -> str:
        try:
            return str(self._apply(messages, tools, tokenize=False, **variables))
        except Exception:  # A template may raise anything about messages that it does not accept.
            return ""

    @property
    def _is_harmony(self) -> bool:
        return bool(self._reasoning and self._reasoning.is_harmony)

    @functools.cached_property
    def _tool_support(self) -> ToolSupport:
        return probe_tool_support(self._try_render, self._source, self._settings.tool_call_parser, self._added_tokens)

    @functools.cached_property
    def _reasoning(self) -> ReasoningFormat | None:
        if name := self._settings.reasoning_parser:
            format: ReasoningFormat | None = REASONING_FORMATS[name]
        else:
            # Mistral's reasoning is asked for in the system message, so its template may never mention the markers.
            by_token = MISTRAL_THINK if MISTRAL_THINK.end in self._added_tokens else None
            format = next((each for each in REASONING_FORMATS.values() if each.is_in(self._source)), by_token)
        return format and probe_reasoning_spacing(self._try_render, format)


def _with_image_parts(message: dict[str, Any], found: list[ImageSource], in_order: list[ImageSource]) -> dict[str, Any]:
    """A template takes a message that has images as a list of parts. Those images are added to `in_order`."""
    parts = content_parts(message["content"])
    if not (indices := [part for part in parts if isinstance(part, int)]):
        return message
    in_order += (found[index] for index in indices)
    content = [{"type": "image"} if isinstance(part, int) else {"type": "text", "text": part} for part in parts]
    return message | {"content": content}


def _still_missing(space: str, written: str) -> str:
    """The rest of some white space of the template's, of which the prompt ends with `written`."""
    return space.removeprefix(written) if space.startswith(written) else ""
