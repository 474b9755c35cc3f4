"""The API key, which guards HTTP and gRPC alike."""

import hmac


def authorized(header: str | None, api_key: str | None) -> bool:
    """Whether an Authorization header bears the key. With no key, every call is."""
    if api_key is None:
        return True
    scheme, _, token = (header or "").partition(" ")
    given, wanted = (text.encode(errors="surrogatepass") for text in (token.strip(" "), api_key))
    return hmac.compare_digest(given, wanted) and scheme.lower() == "bearer"
