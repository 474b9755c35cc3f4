"""The API keys, which guard HTTP and gRPC alike."""

import base64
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


def bearer_for_basic(header: str) -> str | None:
    """The header that has, as its token, the password of one for HTTP's basic authentication."""
    scheme, _, token = header.partition(" ")
    try:
        return f"Bearer {base64.b64decode(token).decode().partition(':')[2]}" if scheme.lower() == "basic" else None
    except ValueError:
        return None
