import socket
import threading
from types import SimpleNamespace

from vattn.workers.execution import kv_streams
from vattn.workers.spec.worker_config import KV_STREAM_KEY_BYTES


def test_only_a_few_connections_may_wait_to_show_a_key(monkeypatch):
    monkeypatch.setattr(kv_streams, "MAX_WITHOUT_KEY", 2)
    monkeypatch.setattr(kv_streams, "KEY_SECONDS", 600)
    listener, key, received = kv_streams.Listener("127.0.0.1"), b"k" * KV_STREAM_KEY_BYTES, threading.Event()
    listener.expected[key] = SimpleNamespace(receive_all=lambda _: received.set())

    def connect():
        return socket.create_connection(("127.0.0.1", int(listener.address.rpartition(":")[2])), timeout=60)

    with connect(), connect() as second:
        with connect() as one_too_many:
            assert one_too_many.recv(1) == b""
        second.sendall(bytes(KV_STREAM_KEY_BYTES))  # a wrong key, which makes room
        assert second.recv(1) == b""
        with connect() as sender:
            sender.sendall(key)
            assert received.wait(60)
    listener.close()
