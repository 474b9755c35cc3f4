"""The API key, which guards HTTP and gRPC alike."""

import hmac


def authorized(header: str | None, api_key: str | None) -> bool:
    """Whether an Authorization header carries the key. A server with no key authorizes every call."""
    if api_key is None:
        return True
    scheme, _, token = (header or "").partition(" ")
    given, wanted = (text.encode(errors="surrogatepass") for text in (token.strip(" "), api_key))
    return hmac.compare_digest(given, wanted) and scheme.lower() == "bearer"
