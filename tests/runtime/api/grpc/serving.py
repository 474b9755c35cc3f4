"""A real gRPC server on a thread of the test's own process, so that a test can look at its engine."""

import asyncio
import contextlib
import datetime
import ipaddress
import socket
import threading

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.runtime.api.http.serving import gate_for
from tests.support import greedy, spare_port, wait_until
from vattn.runtime.api.grpc.server import start_grpc

ENDLESS = greedy(30_000)  # far longer than any test


class Served:
    def __init__(self, llm, loop, server, gate):
        self.llm, self.port, self.address = llm, server.port, f"127.0.0.1:{server.port}"
        self.gate, self._loop, self._server = gate, loop, server

    def stop(self, grace=None):
        return asyncio.run_coroutine_threadsafe(self._server.stop(grace), self._loop)


@contextlib.contextmanager
def serve(llm, limits=None, **changes):
    options = {"host": "127.0.0.1", "port": 0, "model_names": ["first", "second"], "api_keys": (), "tls": None}
    gate = gate_for(llm, **limits or {})
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        starting = asyncio.run_coroutine_threadsafe(start_grpc(gate, **options | changes), loop)
        served = Served(llm, loop, starting.result(), gate)
        try:
            yield served
        finally:
            served.stop().result()
            wait_until(lambda: not asyncio.all_tasks(loop))
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextlib.contextmanager
def aborts(llm, count=1):
    """The block must leave that many more requests aborted, and none running."""
    before = llm.stats().finished["abort"]
    yield
    wait_until(lambda: llm.stats().finished["abort"] == before + count and not llm.stats().running)


@contextlib.contextmanager
def refusing_port():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # so that a server can have it next
        held.bind(("127.0.0.1", spare_port()))
        yield held


def self_signed():
    """A key and a certificate for 127.0.0.1, as PEM."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=vattn test"), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), now - day, now + day)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = builder.add_extension(names, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    plain = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return plain, certificate.public_bytes(pem)
