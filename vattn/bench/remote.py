"""An HTTP client that reaches only the server that the user named: it follows no redirect and uses no proxy."""

import json
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp

from vattn.runtime.errors import AuthenticationError, ConfigError, InvalidRequestError, UnavailableError, VattnError

# This is shorter than servers keep an idle connection, so that none is reused just as the server closes it.
KEEP_ALIVE_SECONDS = 2


def printable(text: object) -> str:
    """Shorten a server's text, and blank out the control characters in it, which a terminal would obey."""
    return "".join(character if character.isprintable() else " " for character in str(text)[:400])


def root_of(url: str) -> str:
    """The server's URL, checked, and without the /v1 that OpenAI's clients have at its end."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and (parts.hostname or "").encode("idna") and parts.port != 0
    except ValueError:
        valid = False
    if not valid or parts.query or parts.fragment or "@" in parts.netloc:
        raise ConfigError("The URL must have the form http://HOST:PORT or https://HOST/PATH. A key goes in --api-key.")
    return url.rstrip("/").removesuffix("/v1")


class Remote:
    """Create it on the event loop that will use it. `timeout` is the longest wait for the server's next byte."""

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        self.root, self._timeout = root_of(url), timeout
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS),
            headers={"Content-Type": "application/json"} | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
            timeout=aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def open(self, path: str, body: bytes | None = None) -> aiohttp.ClientResponse:
        """Send a GET, or a POST if there is a body. Any status but 200 raises an error."""
        try:
            response = await self._session.request(
                "POST" if body else "GET", self.root + path, data=body, allow_redirects=False
            )
            if response.status == 200:
                return response
            async with response:
                detail = printable((await response.content.read(400)).decode(errors="replace"))
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self.connection_error(error) from None
        if response.status in (401, 403):
            raise AuthenticationError(f"{self.root} wants an API key, or another one. See --api-key.")
        kind = InvalidRequestError if response.status < 500 and response.status != 429 else UnavailableError
        raise kind(f"{self.root}{path} answered {response.status}: {detail}")

    async def get(self, path: str) -> Any:
        try:
            async with await self.open(path) as response:
                return json.loads(await response.read())
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self.connection_error(error) from None
        except (json.JSONDecodeError, UnicodeDecodeError):
            raise ConfigError(f"{self.root}{path} did not answer with JSON.") from None

    def connection_error(self, error: Exception) -> VattnError:
        cause = f"nothing came for {self._timeout:g} s" if isinstance(error, TimeoutError) else printable(error)
        return UnavailableError(f"The connection to {self.root} failed: {cause}.")
