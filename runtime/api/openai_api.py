"""OpenAI's API with no transport: JSON in, JSON out. The HTTP server and the batch job share it."""

from collections.abc import Sequence
from typing import Any

from vattn.runtime.api.openai_body import Body
from vattn.runtime.api.openai_call import Call
from vattn.runtime.api.openai_chat import ChatCall, read_chat
from vattn.runtime.api.openai_completions import CompletionCall
from vattn.runtime.api.openai_errors import Json
from vattn.runtime.config import ServerLimits
from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.frontend import Frontend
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
    return CALLS[url](frontend, _opened(body, model_names), model_names[0], request_id, limits)


def tokenize(frontend: Frontend, value: Any, model_names: Sequence[str]) -> Json:
    body = _opened(value, model_names)
    if value.get("messages") is not None:
        _, tokens = frontend.tokenize(read_chat(body))
    else:
        text = checked_text("prompt", body.need("prompt"))
        _, tokens = frontend.tokenize(text, body.switch("add_special_tokens", True))
    spell = frontend.need_tokenizer("Text").backend.id_to_token
    spellings = [*map(spell, tokens)] if body.switch("return_token_strs") else None
    body.refuse_the_rest()
    limit = frontend.engine.max_model_len
    return {"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": spellings}


def detokenize(frontend: Frontend, value: Any, model_names: Sequence[str]) -> Json:
    body = _opened(value, model_names)
    if not isinstance(tokens := body.need("tokens"), list):
        raise InvalidRequestError(f"tokens must be a list of token ids, not {brief(tokens)}.")
    body.refuse_the_rest()
    return {"prompt": frontend.detokenize(tokens)}


def model_list(frontend: Frontend, model_names: Sequence[str], created: int) -> Json:
    card = {"object": "model", "created": created, "owned_by": "vattn", "root": frontend.config.model}
    limit = frontend.engine.max_model_len
    return {"object": "list", "data": [{"id": name, **card, "max_model_len": limit} for name in model_names]}
