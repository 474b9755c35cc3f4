"""/openapi.json, from the routes that there are and the fields that their readers take."""

from collections.abc import Iterable

from fastapi.routing import APIRoute

from vattn.runtime.api.openai.api import CALLS, request_schemas
from vattn.runtime.api.openai.errors import Json
from vattn.runtime.api.openai.shapes import NULL, OBJECT, SWITCH, TEXT, TOKEN_IDS, either, listed, record
from vattn.runtime.version import __version__

JSON = "application/json"
_COUNT, _TEXT_OR_NULL = {"type": "integer", "minimum": 0}, either(TEXT, NULL)


def _completion(**content: Json) -> Json:
    choice = {"index": _COUNT, **content, "logprobs": either(OBJECT, NULL), "finish_reason": TEXT}
    usage = record(dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), _COUNT))
    choices = listed(record(choice, token_ids=TOKEN_IDS), 1)
    return record({"id": TEXT, "object": TEXT, "created": _COUNT, "model": TEXT, "choices": choices, "usage": usage})


ERROR = record({"error": record({"message": TEXT, "type": TEXT, "param": NULL, "code": _TEXT_OR_NULL})})
REPLIES = {
    "/v1/completions": _completion(text=TEXT),
    "/v1/chat/completions": _completion(message=record({"role": TEXT}, content=TEXT, tool_calls=listed(OBJECT))),
    "/v1/models": record({"data": listed(record({"id": TEXT, "max_model_len": _COUNT}))}),
    "/tokenize": record({"count": _COUNT, "max_model_len": _COUNT, "tokens": TOKEN_IDS}, token_strs=listed(TEXT)),
    "/detokenize": record({"prompt": TEXT}),
    "/version": record({"version": TEXT}),
    "/is_sleeping": record({"is_sleeping": SWITCH}),
}


def describe(routes: Iterable[object], has_key: bool, root: str) -> Json:
    requests, paths = request_schemas(), dict[str, Json]()
    for route in (route for route in routes if isinstance(route, APIRoute)):
        content = {JSON: {"schema": REPLIES[route.path]}} if route.path in REPLIES else {}
        if route.path in CALLS:
            content["text/event-stream"] = {}
        operation: Json = {
            "responses": {
                "200": {"description": "Done."} | ({"content": content} if content else {}),
                "default": {"description": "Refused, or failed.", "content": {JSON: {"schema": ERROR}}},
            }
        }
        if route.path in requests:
            operation["requestBody"] = {"required": True, "content": {JSON: {"schema": requests[route.path]}}}
        if has_key and route.dependencies:
            operation["security"] = [{"key": []}]
        paths.setdefault(route.path, {}).update({method.lower(): operation for method in sorted(route.methods or ())})
    return {
        "openapi": "3.1.0",
        "info": {"title": "vattn", "version": __version__},
        "servers": [{"url": root or "/"}],
        "paths": paths,
        "components": {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }
