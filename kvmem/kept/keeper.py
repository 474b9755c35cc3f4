"""Holds the file descriptors of one process's pages, and hands them to that process's successor."""

import contextlib
import hmac
import os
import resource
import secrets
import socket
import struct
import threading
from array import array
from collections.abc import Iterator
from typing import NamedTuple

KEY = struct.Struct("q")  # A message is one key. With a descriptor it adds that, and without one it removes it.
SYNC = -1  # the key of a message that is only answered; it also ends the descriptors that a successor gets


class KeeperAddress(NamedTuple):
    name: str  # of an abstract Unix socket, so it is reachable only on this machine
    secret: bytes


class Keeper:
    """It serves one process at a time, on a thread of its own. It never maps a page, and needs no CUDA context."""

    def __init__(self) -> None:
        _allow_many_files()
        self.address = KeeperAddress(f"\0vattn-keeper-{secrets.token_hex(8)}", secrets.token_bytes(32))
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(self.address.name)
        self._listener.listen()
        self._files: dict[int, int] = {}
        self._client: socket.socket | None = None
        self._serving = threading.Lock()
        self._thread = threading.Thread(target=self._main, name="vattn-keeper", daemon=True)
        self._thread.start()

    def _clear(self) -> None:
        """Free all pages that no process maps. A process that it still serves is cut off."""
        if client := self._client:
            with contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)
        with self._serving:
            while self._files:
                os.close(self._files.popitem()[1])

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._clear()
        self._thread.join()
        self._listener.close()
        self._clear()

    def _main(self) -> None:
        with contextlib.suppress(OSError):  # which `close` causes
            while True:
                client, _ = self._listener.accept()
                with self._serving, client, contextlib.suppress(OSError):
                    self._client = client
                    if hmac.compare_digest(client.recv(len(self.address.secret)), self.address.secret):
                        self._serve(client)

    def _serve(self, client: socket.socket) -> None:
        """The successor gets the descriptors for good. It sends back those of the pages that it takes over."""
        for key in list(self._files):
            socket.send_fds(client, [KEY.pack(key)], [self._files[key]])
            os.close(self._files.pop(key))
        client.send(KEY.pack(SYNC))
        for key, file in _messages(client):
            if key == SYNC:
                client.send(KEY.pack(SYNC))
            elif file is not None:
                self._files[key] = file
            elif key in self._files:
                os.close(self._files.pop(key))


class KeeperClient:
    """If the keeper goes away, the pages are simply not kept."""

    def __init__(self, address: KeeperAddress) -> None:
        _allow_many_files()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.inherited: dict[int, int] = {}  # The predecessor's descriptors, by key. The caller must close them.
        with contextlib.suppress(OSError):
            self._socket.connect(address.name)
            self._socket.send(address.secret)
            for key, file in _messages(self._socket):
                if key == SYNC:
                    break
                if file is not None:
                    self.inherited[key] = file

    def add(self, key: int, file: int) -> None:
        with contextlib.suppress(OSError):
            socket.send_fds(self._socket, [KEY.pack(key)], [file])

    def remove(self, key: int) -> None:
        with contextlib.suppress(OSError):
            self._socket.send(KEY.pack(key))

    def sync(self) -> None:
        """Wait until the keeper has closed what was removed, since only then is that memory free."""
        with contextlib.suppress(OSError):
            self._socket.send(KEY.pack(SYNC))
            self._socket.recv(KEY.size)

    def close(self) -> None:
        self._socket.close()


def _messages(peer: socket.socket) -> Iterator[tuple[int, int | None]]:
    """Until the peer is gone. A descriptor is missing if this process may open no more."""
    while True:
        data, extra, _, _ = peer.recvmsg(KEY.size, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC)
        if not data:
            return
        files = array("i", b"".join(each for _, _, each in extra))
        yield KEY.unpack(data)[0], files[0] if files else None


def _allow_many_files() -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
