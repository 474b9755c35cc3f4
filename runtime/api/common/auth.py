"""The API keys, which guard HTTP and gRPC alike."""

import hmac

ApiKeys = tuple[str, ...]  # A call needs one of them. A server with none authorizes every call.


def authorized(header: str | None, api_keys: ApiKeys) -> bool:
    """Whether an Authorization header carries one of the keys."""
    if not api_keys:
        return True
    scheme, _, token = (header or "").partition(" ")
    given = token.strip(" ").encode(errors="surrogatepass")
    matches = [hmac.compare_digest(given, key.encode()) for key in api_keys]
    return any(matches) and scheme.lower() == "bearer"
