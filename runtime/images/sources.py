"""Gets an image file's bytes from a URL. By default only a data: URL is read, which is part of the request itself."""

import base64
import http.client
import os
import string
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from vattn.kvmem.sizes import format_size
from vattn.runtime.errors import ConfigError, InvalidRequestError
from vattn.runtime.sampling_params import brief
from vattn.runtime.version import __version__

DOWNLOAD_SECONDS = 10


@dataclass(frozen=True)
class ImageFiles:
    """It reads only what these settings allow."""

    domains: frozenset[str]  # in lower case
    folder: Path | None  # with no symbolic links in it
    max_bytes: int

    def __post_init__(self) -> None:
        for domain in self.domains:
            if "/" in domain or "*" in domain or domain.count(":") == 1:  # An IPv6 address has more colons.
                raise ConfigError(
                    "--allowed-media-domains takes hosts, such as upload.wikimedia.org, with no scheme, port or "
                    f"wildcard, not {domain!r}."
                )

    def read(self, url: str) -> bytes:
        match url[:8].lower().partition(":")[0]:
            case "data":
                return self.checked(_decode_data_url(url))
            case "http" | "https":
                return self.checked(self._download(url))
            case "file":
                return self.checked(self._read_file(url))
        raise InvalidRequestError(f"Its URL must begin with data:, https:, http: or file:, and it is {brief(url)}.")

    def checked(self, data: bytes) -> bytes:
        if len(data) > self.max_bytes:
            raise InvalidRequestError(f"Its file is larger than {format_size(self.max_bytes)}. See --max-image-size.")
        return data

    def check_url(self, url: str) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or "@" in parts.netloc or parts.hostname not in self.domains:
            raise InvalidRequestError(
                f"This server may not download {brief(url)}. Send the image in a data: URL, or start the server with "
                "its host in --allowed-media-domains."
            )
        # This raises unless the port is a number. http.client would take all up to a second colon for the host.
        _ = parts.port

    def _download(self, url: str) -> bytes:
        deadline, data = time.monotonic() + DOWNLOAD_SECONDS, bytearray()
        try:
            self.check_url(url)
            escaped = quote(url, string.punctuation)  # spaces and letters outside ASCII, as a browser does
            request = urllib.request.Request(escaped, headers={"User-Agent": f"vattn/{__version__}"})
            opener = urllib.request.build_opener(_CheckedRedirects(self, deadline))
            with opener.open(request, timeout=DOWNLOAD_SECONDS) as response:
                while len(data) <= self.max_bytes and (chunk := response.read1(2**20)):
                    data += chunk
                    _seconds_until(deadline)
        except InvalidRequestError:
            raise
        except (OSError, ValueError, http.client.HTTPException) as error:
            if isinstance(error, urllib.error.HTTPError):
                error.close()
            raise InvalidRequestError(f"Downloading {brief(url)} failed: {error}.") from None
        return bytes(data)

    def _read_file(self, url: str) -> bytes:
        if self.folder is None:
            raise InvalidRequestError("This server may read no files. See --allowed-local-media-path.")
        try:
            parts = urlsplit(url)
            path = Path(os.path.realpath(unquote(parts.path)))
            if parts.netloc in ("", "localhost") and path.is_relative_to(self.folder) and path.is_file():
                with path.open("rb") as file:
                    return file.read(self.max_bytes + 1)
        except (OSError, ValueError):
            pass
        # One message serves for every cause, so that it tells nothing of the files outside the folder.
        raise InvalidRequestError(f"{brief(url)} is not a readable file inside --allowed-local-media-path.")


class _CheckedRedirects(urllib.request.HTTPRedirectHandler):
    def __init__(self, files: ImageFiles, deadline: float) -> None:
        self._files, self._deadline = files, deadline

    def redirect_request(self, req: Any, fp: Any, code: int, msg: str, headers: Any, newurl: str) -> Any:
        fp.close()  # urllib would read the redirect's own body, however long it is.
        self._files.check_url(newurl)
        req.timeout = _seconds_until(self._deadline)  # urllib passes it on to the next request.
        return super().redirect_request(req, fp, code, msg, headers, newurl)


def _seconds_until(deadline: float) -> float:
    """It raises once the deadline has passed."""
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError(f"it took more than {DOWNLOAD_SECONDS} s")
    return seconds


def _decode_data_url(url: str) -> bytes:
    """The media type is not read, since clients often send the wrong one. The file itself says what it is."""
    header, comma, data = url.partition(",")
    if not (comma and header.lower().endswith(";base64")):
        raise InvalidRequestError("A data: URL must have the form data:image/png;base64,...")
    try:
        return base64.b64decode(unquote(data) + "==", altchars="-_")
    except ValueError as error:
        raise InvalidRequestError(f"Its data: URL is not valid base64: {error}.") from None
