"""/v1/messages/count_tokens."""

from collections.abc import Sequence
from typing import ClassVar

from vattn.runtime.api.anthropic.errors import ERROR_FORMAT
from vattn.runtime.api.anthropic.fields import IGNORED, PromptFields
from vattn.runtime.api.anthropic.messages import MessagesBody
from vattn.runtime.api.anthropic.response_schemas import CountTokensResponse
from vattn.runtime.api.calls.adapter import QueryBody, Route
from vattn.runtime.api.calls.json_parts import Json
from vattn.runtime.frontend.processor import Frontend


class CountTokensBody(QueryBody, PromptFields):
    examples: ClassVar[Sequence[Json]] = [{"messages": [{"role": "user", "content": "Hello"}]}]
    ignored: ClassVar[frozenset[str]] = IGNORED | frozenset(MessagesBody.model_fields)

    def answer(self, frontend: Frontend) -> Json:
        return {"input_tokens": len(frontend.tokenize(self.chat(takes_images=bool(frontend.images)))[1])}


ROUTE = Route(CountTokensBody, CountTokensResponse, ERROR_FORMAT)
