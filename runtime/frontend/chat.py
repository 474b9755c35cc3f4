"""Mixins that build `chat` on a class's `generate`. The gRPC client uses them too, so they must not import torch."""

from collections.abc import Mapping
from typing import Any

from vattn.runtime.outputs import RequestOutput
from vattn.runtime.prompts import Adapters, Params, ToolChoice, Tools, normalize_chats


class ChatMixin:
    def generate(
        self, prompts: Any, sampling_params: Params = None, *, use_tqdm: bool = True, lora_request: Adapters = None
    ) -> list[RequestOutput]:
        raise NotImplementedError

    def chat(
        self,
        messages: Any,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Tools = None,
        tool_choice: ToolChoice = None,
        parallel_tool_calls: bool = True,
    ) -> list[RequestOutput]:
        """Like `generate`, for one conversation or a list of them."""
        options = add_generation_prompt, continue_final_message, chat_template_kwargs
        chats = normalize_chats(messages, *options, tools, tool_choice, parallel_tool_calls)
        return self.generate(chats, sampling_params, use_tqdm=use_tqdm, lora_request=lora_request)


class AsyncChatMixin:
    async def generate(
        self, prompts: Any, sampling_params: Params = None, *, lora_request: Adapters = None
    ) -> list[RequestOutput]:
        raise NotImplementedError

    async def chat(
        self,
        messages: Any,
        sampling_params: Params = None,
        *,
        lora_request: Adapters = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Tools = None,
        tool_choice: ToolChoice = None,
        parallel_tool_calls: bool = True,
    ) -> list[RequestOutput]:
        options = add_generation_prompt, continue_final_message, chat_template_kwargs
        chats = normalize_chats(messages, *options, tools, tool_choice, parallel_tool_calls)
        return await self.generate(chats, sampling_params, lora_request=lora_request)
