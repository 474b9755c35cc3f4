"""The routes that take a JSON body. A new protocol is a folder beside `openai`, and a line here for each route."""

from vattn.runtime.api.anthropic import count_tokens, messages
from vattn.runtime.api.calls.adapter import CallBody, ErrorFormat, QueryBody, Route
from vattn.runtime.api.openai import chat, completions, errors, tokenize
from vattn.runtime.api.pooling import embeddings, scores
from vattn.runtime.api.responses import body as responses

# These run the model. Each body becomes a call to the engine, and takes a place in the server's queue.
CALL_ROUTES: dict[str, Route[CallBody]] = {
    "/v1/completions": completions.ROUTE,
    "/v1/chat/completions": chat.ROUTE,
    responses.PATH: responses.ROUTE,
    "/v1/messages": messages.ROUTE,
    "/v1/embeddings": embeddings.ROUTE,
    **dict.fromkeys(["/v1/score", "/score"], scores.SCORE_ROUTE),
    **dict.fromkeys(["/v1/rerank", "/rerank", "/v2/rerank"], scores.RERANK_ROUTE),  # Jina's and Cohere's paths.
}
# These are answered without the engine.
QUERY_ROUTES: dict[str, Route[QueryBody]] = {
    "/tokenize": tokenize.TOKENIZE_ROUTE,
    "/detokenize": tokenize.DETOKENIZE_ROUTE,
    "/v1/messages/count_tokens": count_tokens.ROUTE,
}
ROUTES: dict[str, Route[CallBody | QueryBody]] = {**CALL_ROUTES, **QUERY_ROUTES}


def error_format(path: str) -> ErrorFormat:
    """How a route reports errors, also for the paths under it. All other paths do so as OpenAI's routes."""
    formats = (route.errors for known, route in ROUTES.items() if f"{path}/".startswith(f"{known}/"))
    return next(formats, errors.ERROR_FORMAT)
