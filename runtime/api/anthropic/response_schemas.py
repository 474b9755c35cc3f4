"""The shapes of the responses, for /openapi.json. The writer builds plain dicts, which is several times faster."""

from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt


class MessagesErrorDetails(BaseModel):
    type: str
    message: str


class MessagesErrorResponse(BaseModel):
    type: Literal["error"]
    error: MessagesErrorDetails


class CountTokensResponse(BaseModel):
    input_tokens: NonNegativeInt


class MessageUsage(BaseModel):
    input_tokens: NonNegativeInt
    cache_read_input_tokens: NonNegativeInt
    cache_creation_input_tokens: Literal[0]
    output_tokens: NonNegativeInt


class MessageResponse(BaseModel):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[dict[str, Any]]
    stop_reason: Literal["end_turn", "stop_sequence", "tool_use", "max_tokens", "model_context_window_exceeded"]
    stop_sequence: str | None
    usage: MessageUsage
