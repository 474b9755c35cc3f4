"""Sets up a server's ports, API key and TLS. A mistake in them is found before the model's slow load."""

import logging
import os
import socket
import ssl
from collections.abc import Sequence
from pathlib import Path

from vattn.runtime.api.common.auth import ApiKeys
from vattn.runtime.errors import ConfigError

log = logging.getLogger(__name__)

DEFAULT_GRPC_PORT = 50051
KEY_VARIABLES = ("VATTN_API_KEY", "VLLM_API_KEY")  # A server that had a key under vLLM must not start without one.


def find_api_key(given: str | None) -> str | None:
    """Check and return the key that was given, or else the one in the environment."""
    name = next((name for name in KEY_VARIABLES if name in os.environ), None)
    if given is None and name:
        check_api_key(os.environ[name], f"The API key in ${name}")
        return os.environ[name]
    check_api_key(given)
    return given


def find_api_keys(given: Sequence[str] | None) -> ApiKeys:
    """Check and return a server's keys: those that were given, or else the one in the environment, if any."""
    for key in given or ():
        check_api_key(key)
    return tuple(given) if given else (found,) if (found := find_api_key(None)) else ()


def check_api_key(api_key: str | None, what: str = "The API key") -> None:
    """An empty key is most likely a shell variable that was not set, and must not leave the server open."""
    if api_key is not None and not (api_key and all("!" <= character <= "~" for character in api_key)):
        raise ConfigError(f"{what} must be printable ASCII with no spaces, and not empty.")


def read_tls(keyfile: Path | None, certfile: Path | None) -> tuple[bytes, bytes] | None:
    """Return the private key and the certificate chain, or None if TLS is off."""
    if keyfile is None and certfile is None:
        return None
    if keyfile is None or certfile is None:
        raise ConfigError("TLS needs both --ssl-keyfile and --ssl-certfile.")
    try:
        pair = keyfile.read_bytes(), certfile.read_bytes()
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certfile, keyfile, password=b"")
    except ssl.SSLError as error:
        raise ConfigError(
            f"{keyfile} and {certfile} must be a key with no password and its certificate, both PEM. {error}"
        ) from None
    except OSError as error:
        raise ConfigError(f"{error.filename} cannot be read: {error.strerror}.") from None
    return pair


def hold_port(host: str, port: int, flag: str) -> socket.socket:
    """Bind the port and listen at once, because two servers can both bind a port on which neither listens yet."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = (error.strerror or "").partition(" (while")[0]
        raise ConfigError(f"Cannot listen on port {port} of {host}: {cause}. See --host and {flag}.") from None


def hold_grpc_port(host: str, port: int | None) -> socket.socket:
    """With no port, take the default one, or a free one. So a second server needs only another --port."""
    if port is not None:
        return hold_port(host, port, "--grpc-port")
    try:
        return hold_port(host, DEFAULT_GRPC_PORT, "--grpc-port")
    except ConfigError:
        listener = hold_port(host, 0, "--grpc-port")
    log.warning("Port %d is taken, so gRPC uses %d. See --grpc-port.", DEFAULT_GRPC_PORT, listener.getsockname()[1])
    return listener


def drop_stalled_readers(listener: socket.socket, seconds: float) -> None:
    """Make the kernel close a connection whose client reads nothing for `seconds`, even after the response's end."""
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, max(round(seconds * 1000), 1))
