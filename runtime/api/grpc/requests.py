"""Converts prompts and sampling parameters to messages and back. The client imports this, so it must not load torch."""

import contextlib
import io
import json
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from google.protobuf.message import Message

from vattn.protos.v1 import inference_pb2 as pb
from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.json_text import read_json_text
from vattn.runtime.lora.names import adapter_name
from vattn.runtime.prompts import Chat, ImagePrompt, ImageSource, Prompt, content_parts
from vattn.runtime.sampling_params import DEFAULTABLE_FIELDS, SamplingParams, brief, checked_text

UNSET = SamplingParams(max_tokens=None)  # What a message with no fields means.


def write_prompt(prompt: Prompt, params: SamplingParams) -> pb.Prompt:
    if isinstance(prompt, ImagePrompt):
        message = write_prompt(prompt.prompt, params)
        message.images.extend(map(_write_image, prompt.images))
        return message
    if isinstance(prompt, str):
        return pb.Prompt(text=checked_text("The prompt", prompt), sampling_params=_write_params(params))
    if isinstance(prompt, Chat):
        return pb.Prompt(chat=write_chat(prompt), sampling_params=_write_params(params))
    return pb.Prompt(token_ids=write_ids("The prompt", prompt), sampling_params=_write_params(params))


def read_prompt(message: pb.Prompt) -> Prompt:
    images = [_read_image(each) for each in message.images]
    match message.WhichOneof("input"):
        case "text":
            return ImagePrompt(message.text, images) if images else message.text
        case "token_ids":
            return ImagePrompt(message.token_ids.ids[:], images) if images else message.token_ids.ids[:]
        case "chat" if images:
            raise InvalidRequestError("A chat's images belong in the parts of its messages.")
        case "chat":
            return read_chat(message.chat)
    raise InvalidRequestError("A prompt needs text, token_ids or chat.")


def write_ids(what: str, token_ids: Sequence[int]) -> pb.TokenIds:
    """Checks only that the ids fit in a message. The server checks them against its vocabulary."""
    with contextlib.suppress(TypeError, OverflowError):
        if bool not in set(map(type, token_ids)):
            return pb.TokenIds(ids=array("i", token_ids).tolist())
    each: Any = token_ids if isinstance(token_ids, Iterable) else ()
    bad = next((t for t in each if isinstance(t, bool) or not isinstance(t, Integral) or t >> 31), token_ids)
    raise InvalidRequestError(f"{what} has {brief(bad)}, which is not a token id.")


def write_chat(chat: Chat) -> pb.Chat:
    chat.tool_config()  # checks the tools
    message = pb.Chat(
        add_generation_prompt=None if chat.add_generation_prompt is None else bool(chat.add_generation_prompt),
        continue_final_message=bool(chat.continue_final_message),
        chat_template_kwargs_json=_write_object("chat_template_kwargs", chat.template_variables()),
        tools_json="" if chat.tools is None else _write_json("tools", chat.tools),
        tool_choice_json="" if chat.tool_choice is None else _write_json("tool_choice", chat.tool_choice),
        parallel_tool_calls=None if chat.parallel_tool_calls else False,
    )
    images: list[ImageSource] = []
    for index, rest in enumerate(chat.checked_messages(images)):
        role, content = rest.pop("role"), rest.pop("content")
        written = message.messages.add(role=role, extra_json=_write_object(f"messages[{index}]", rest))
        if all(isinstance(part, str) for part in content_parts(content)):
            written.content = content
            continue
        for part in content_parts(content):
            if isinstance(part, str):
                written.parts.add(text=part)
            else:
                written.parts.add(image=_write_image(images[part]))
    return message


def read_chat(message: pb.Chat) -> Chat:
    messages = []
    for index, each in enumerate(message.messages):
        extra = _read_object(f"messages[{index}].extra_json", each.extra_json)
        if extra.keys() & {"role", "content"}:
            raise InvalidRequestError(f"messages[{index}].extra_json cannot set role or content.")
        if each.content and each.parts:
            raise InvalidRequestError(f"messages[{index}] has both content and parts.")
        messages.append({"role": each.role, "content": [*map(_read_part, each.parts)] or each.content, **extra})
    return Chat(
        messages,
        message.add_generation_prompt if message.HasField("add_generation_prompt") else None,
        message.continue_final_message,
        _read_object("chat_template_kwargs_json", message.chat_template_kwargs_json),
        _read_json("tools_json", message.tools_json or "null"),
        _read_json("tool_choice_json", message.tool_choice_json or "null"),
        message.parallel_tool_calls or not message.HasField("parallel_tool_calls"),
    )


def _write_image(image: ImageSource) -> pb.Image:
    if isinstance(image, str):
        return pb.Image(url=image)
    if isinstance(image, bytes):
        return pb.Image(data=image)
    from vattn.runtime.images.decoding import decode  # late, since it loads Pillow

    decode(image, image.width * image.height).save(file := io.BytesIO(), "PNG", compress_level=1)
    return pb.Image(data=file.getvalue())


def _read_image(message: pb.Image) -> ImageSource:
    return message.url if message.HasField("url") else message.data


def _read_part(part: pb.ContentPart) -> dict[str, Any]:
    if part.HasField("image"):
        return {"type": "image", "image": _read_image(part.image)}
    return {"type": "text", "text": part.text}


def _write_params(params: SamplingParams) -> pb.SamplingParams:
    """Leaves out newer fields that are as in UNSET, so that an older server accepts a request that uses none."""
    checked = replace(params)  # This checks it again: the caller may have changed it since it was made.
    values = {name: value for name, unset in vars(UNSET).items() if (value := getattr(checked, name)) != unset}
    values |= {name: getattr(checked, name) for name in DEFAULTABLE_FIELDS}  # The server may have other defaults.
    if checked.seed is not None:
        values["seed"] = checked.seed % 2**64  # The engine does the same with a negative seed.
    if checked.structured_outputs:
        values["structured_outputs"] = vars(checked.structured_outputs)
    values.pop("lora_request", None)
    return pb.SamplingParams(**values, lora_name=adapter_name(checked))


def read_params(message: pb.SamplingParams, defaults: Mapping[str, Any]) -> SamplingParams:
    """The caller looks up the message's `lora_name`, and gives that adapter in `defaults`."""
    values: dict[str, Any] = {"max_tokens": UNSET.max_tokens, **defaults, **_set_fields(message)}
    values.pop("lora_name", None)
    return SamplingParams(**values)


def _set_fields(message: Message) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for field, value in message.ListFields():
        if isinstance(value, Message):
            value = _set_fields(value)
        elif not isinstance(value, str | int | float):
            value = dict(value) if field.message_type else value[:]
        values[field.name] = value
    return values


def _write_object(what: str, value: Mapping[str, Any]) -> str:
    return _write_json(what, value) if value else ""


def _write_json(what: str, value: Any) -> str:
    try:
        return json.dumps(dict(value) if isinstance(value, Mapping) else value)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{what} cannot be sent as JSON: {error}.") from None


def _read_json(what: str, text: str) -> Any:
    try:
        return read_json_text(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{what} is not valid JSON: {error}.") from None


def _read_object(what: str, text: str) -> dict[str, Any]:
    if not isinstance(value := _read_json(what, text or "{}"), dict):
        raise InvalidRequestError(f"{what} must be a JSON object, not {brief(value)}.")
    return value
