"""Gathers the items of one stream into Ray messages of a bounded size."""

import asyncio
import contextlib
from typing import Any

from google.protobuf.message import Message

# A large response is sent in messages of about this size, since Ray serialises a message on the event loop.
MAX_MESSAGE_BYTES = 2**20


class StreamBuffer:
    """For one task that puts items, and one that takes them."""

    def __init__(self) -> None:
        self._items: list[Any] = []
        self._num_bytes, self._closed = 0, False
        self._has_items_or_closed, self._full_or_closed, self._taken = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def put(self, item: Any) -> None:
        """Add the item. If that fills the buffer, wait until the items are taken."""
        self._items.append(item)
        self._num_bytes += _size(item)
        self._has_items_or_closed.set()
        if self._num_bytes >= MAX_MESSAGE_BYTES:
            self._full_or_closed.set()
            self._taken.clear()
            await self._taken.wait()

    def close(self) -> None:
        self._closed = True
        self._has_items_or_closed.set()
        self._full_or_closed.set()

    async def take(self) -> list[Any]:
        """Wait for items and return all of them. An empty list means that the stream has ended."""
        await self._has_items_or_closed.wait()
        items, self._items, self._num_bytes = self._items, [], 0
        self._taken.set()
        if not self._closed:
            self._has_items_or_closed.clear()
            self._full_or_closed.clear()
        return items

    async def wait_until_full(self, timeout: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._full_or_closed.wait()


def _size(item: Any) -> int:
    """The bytes of an HTTP or gRPC piece. Other items, the pieces of `stream`, hold only a few tokens."""
    if isinstance(item, Message):
        return item.ByteSize()
    return len(item) if isinstance(item, str | bytes) else 0
