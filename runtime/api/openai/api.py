"""OpenAI's API with no transport: JSON in, JSON out. The HTTP server and the batch job share it."""

from collections.abc import Callable, Sequence
from typing import Any

from vattn.runtime.api.openai.body import Body
from vattn.runtime.api.openai.call import Call
from vattn.runtime.api.openai.chat import ChatCall, read_chat
from vattn.runtime.api.openai.completions import CompletionCall
from vattn.runtime.api.openai.errors import Json
from vattn.runtime.api.openai.shapes import TEXT, TOKEN_IDS, either
from vattn.runtime.config import ServerLimits
from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.frontend.processor import Frontend
from vattn.runtime.prompts import Chat
from vattn.runtime.sampling_params import brief, checked_text

CALLS: dict[str, type[Call]] = {"/v1/completions": CompletionCall, "/v1/chat/completions": ChatCall}


def _opened(value: Any, model_names: Sequence[str]) -> Body:
    body = Body(value)
    body.check_model(model_names)
    return body


def prepare_call(
    frontend: Frontend,
    url: str,
    body: Any,
    model_names: Sequence[str],
    request_id: str | None = None,
    limits: ServerLimits | None = None,
) -> Call:
    """Check and tokenize a request, or raise InvalidRequestError. Replies name the first of `model_names`."""
    if not isinstance(url, str) or url not in CALLS:
        raise InvalidRequestError(f"The url must be {' or '.join(CALLS)}, not {brief(url)}.")
    call = CALLS[url](frontend.tokenizer, _opened(body, model_names), model_names[0], request_id, limits)
    return call.prepare(frontend)


def tokenize(frontend: Frontend, value: Any, model_names: Sequence[str]) -> Json:
    prompt, special, spelled = _read_text(_opened(value, model_names), value.get("messages") is not None)
    _, tokens = frontend.tokenize(prompt, special)
    spellings = [*map(frontend.need_tokenizer("Text").backend.id_to_token, tokens)] if spelled else None
    limit = frontend.engine.max_model_len
    return {"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": spellings}


def _read_text(body: Body, chat: bool) -> tuple[str | Chat, bool, bool]:
    prompt = read_chat(body) if chat else checked_text("prompt", body.need("prompt", TEXT))
    options = not chat and body.switch("add_special_tokens", True), body.switch("return_token_strs")
    body.refuse_the_rest()
    return prompt, *options


def detokenize(frontend: Frontend, value: Any, model_names: Sequence[str]) -> Json:
    return {"prompt": frontend.detokenize(_read_tokens(_opened(value, model_names)))}


def _read_tokens(body: Body) -> list[int]:
    if not isinstance(tokens := body.need("tokens", TOKEN_IDS), list):
        raise InvalidRequestError(f"tokens must be a list of token ids, not {brief(tokens)}.")
    body.refuse_the_rest()
    return tokens


def request_schemas() -> dict[str, Json]:
    """By route. Each is what its reader asks of an example, so no field can be read without being described."""

    def asked(example: Json, read: Callable[..., object], *more: Any) -> Json:
        read(body := _opened(example, ()), *more)
        return body.schema() | {"examples": [example]}

    def call(body: Body, kind: type[Call]) -> Call:
        return kind(None, body, "", None, None)

    texts = [{"prompt": "Hello"}, {"messages": ChatCall.example["messages"]}]
    return {url: asked(kind.example, call, kind) for url, kind in CALLS.items()} | {
        "/tokenize": either(*(asked(text, _read_text, "messages" in text) for text in texts)),
        "/detokenize": asked({"tokens": [1, 2]}, _read_tokens),
    }


def model_list(frontend: Frontend, model_names: Sequence[str], created: int) -> Json:
    card = {"object": "model", "created": created, "owned_by": "vattn", "root": frontend.config.model}
    limit = frontend.engine.max_model_len
    return {"object": "list", "data": [{"id": name, **card, "max_model_len": limit} for name in model_names]}
