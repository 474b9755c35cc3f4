"""The shapes of the responses, for /openapi.json. The writers build plain dicts, which is several times faster."""

from typing import Any

from pydantic import BaseModel, NonNegativeInt


class ErrorDetails(BaseModel):
    message: str
    type: str
    param: None
    code: str | None


class ErrorResponse(BaseModel):
    error: ErrorDetails


class TokenCounts(BaseModel):
    prompt_tokens: NonNegativeInt
    completion_tokens: NonNegativeInt
    total_tokens: NonNegativeInt


class _Choice(BaseModel):
    index: NonNegativeInt
    logprobs: dict[str, Any] | None
    finish_reason: str
    stop_reason: str | int | None
    token_ids: list[NonNegativeInt] | None = None


class _Response(BaseModel):
    id: str
    object: str
    created: NonNegativeInt
    model: str
    usage: TokenCounts


class CompletionChoice(_Choice):
    text: str


class CompletionResponse(_Response):
    choices: list[CompletionChoice]


class AssistantMessage(BaseModel):
    role: str
    content: str | None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None


class ChatChoice(_Choice):
    message: AssistantMessage


class ChatResponse(_Response):
    choices: list[ChatChoice]


class TokenizeResponse(BaseModel):
    count: NonNegativeInt
    max_model_len: NonNegativeInt
    tokens: list[NonNegativeInt]
    token_strs: list[str] | None


class DetokenizeResponse(BaseModel):
    prompt: str


class ModelCard(BaseModel):
    id: str
    parent: str | None
    max_model_len: NonNegativeInt


class ModelList(BaseModel):
    data: list[ModelCard]
