"""/tokenize and /detokenize, which are vLLM's additions to OpenAI's API."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from pydantic import SkipValidation

from vattn.runtime.api.calls.adapter import QueryBody, Route
from vattn.runtime.api.calls.json_parts import Json
from vattn.runtime.api.calls.validation import Switch, Text
from vattn.runtime.api.openai.conversation import ConversationFields, Messages
from vattn.runtime.api.openai.errors import ERROR_FORMAT
from vattn.runtime.api.openai.fields import IGNORED, UNSUPPORTED, Count
from vattn.runtime.api.openai.response_schemas import DetokenizeResponse, TokenizeResponse
from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.frontend.processor import Frontend
from vattn.runtime.prompts import Chat
from vattn.runtime.sampling_params import brief


class TokenizeBody(QueryBody, ConversationFields):
    """Give either prompt or messages."""

    examples: ClassVar[Sequence[Json]] = [{"prompt": "Hello"}, {"messages": [{"role": "user", "content": "Hello"}]}]
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = UNSUPPORTED
    ignored: ClassVar[frozenset[str]] = IGNORED

    prompt: Text | None = None
    messages: Messages | None = None
    add_special_tokens: Switch | None = None
    return_token_strs: Switch = False

    def answer(self, frontend: Frontend) -> Json:
        _, tokens = frontend.tokenize(self._input(), self.add_special_tokens is not False)
        spell = frontend.need_tokenizer("Text").backend.id_to_token
        return {
            "count": len(tokens),
            "max_model_len": frontend.engine.max_model_len,
            "tokens": tokens,
            "token_strs": [spell(token) for token in tokens] if self.return_token_strs else None,
        }

    def _input(self) -> str | Chat:
        if self.messages is None:
            if self.prompt is None:
                raise InvalidRequestError("prompt is required, or else messages.")
            if self.tools not in (None, []) or self.tool_choice not in (None, "auto", "none"):
                raise InvalidRequestError("tools and tool_choice need messages, in place of prompt.")
            return self.prompt
        if self.prompt is not None:
            raise InvalidRequestError("Give prompt or messages, not both.")
        if self.add_special_tokens:
            raise InvalidRequestError("add_special_tokens is not supported with messages. Leave it out or send false.")
        return self.chat(self.messages)


class DetokenizeBody(QueryBody):
    examples: ClassVar[Sequence[Json]] = [{"tokens": [1, 2]}]
    ignored: ClassVar[frozenset[str]] = IGNORED

    tokens: SkipValidation[list[Count]]  # The front end checks the ids.

    def answer(self, frontend: Frontend) -> Json:
        if not isinstance(self.tokens, list):
            raise InvalidRequestError(f"tokens must be a list of token ids, not {brief(self.tokens)}.")
        return {"prompt": frontend.detokenize(self.tokens)}


TOKENIZE_ROUTE = Route(TokenizeBody, TokenizeResponse, ERROR_FORMAT)
DETOKENIZE_ROUTE = Route(DetokenizeBody, DetokenizeResponse, ERROR_FORMAT)
