"""The stored responses. They are kept as text, so their size is known and the garbage collector skips them."""

from collections import OrderedDict
from typing import NamedTuple

from vattn.runtime.config import ServerLimits
from vattn.runtime.sampling_params import brief


class StoredResponse(NamedTuple):
    """Both fields are JSON in ASCII, so a character takes a byte."""

    response: str
    items: str  # The whole conversation up to the end of the response, so that it outlives the earlier responses.

    @property
    def size(self) -> int:
        return len(self.response) + len(self.items)


class ResponseStore:
    """Evicts the least recently used responses. Only the event loop may use it."""

    def __init__(self, limits: ServerLimits) -> None:
        self._max_entries, self._max_size = limits.max_stored_responses, int(limits.max_stored_size)
        self._entries: OrderedDict[str, StoredResponse] = OrderedDict()
        self._size = 0

    def get(self, response_id: str) -> StoredResponse | None:
        if entry := self._entries.get(response_id):
            self._entries.move_to_end(response_id)
        return entry

    def add(self, response_id: str, entry: StoredResponse) -> None:
        if entry.size > self._max_size:  # It would evict all the others, and still not fit.
            return
        self._entries[response_id] = entry
        self._size += entry.size
        while len(self._entries) > self._max_entries or self._size > self._max_size:
            self.delete(next(iter(self._entries)))

    def delete(self, response_id: str) -> bool:
        """Return whether the response was there."""
        if entry := self._entries.pop(response_id, None):
            self._size -= entry.size
        return entry is not None

    def why_missing(self, response_id: str) -> str:
        return (
            f"The response {brief(response_id)} is not stored. It was made with store false or before the server "
            f"started, or it has been deleted or evicted. The server keeps up to {self._max_entries} responses in "
            f"{self._max_size} bytes. See --max-stored-responses and --max-stored-size."
        )
