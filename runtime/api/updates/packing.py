"""Where a trainer puts its tensors' bytes. Both sides derive that from the list of tensors, so it is never sent."""

from collections import deque
from collections.abc import Iterable

from vattn.runtime.errors import InvalidRequestError
from vattn.workers.spec.weights.transfer import Chunk, Piece, SentTensor

ALIGNMENT = 16
MAX_CHUNKS = 2**16


def own_chunk(tensor: SentTensor) -> Chunk:
    """Without packing, each tensor travels alone."""
    piece = Piece(tensor=tensor, start=0, end=tensor["size"], offset=0)
    return Chunk(dtype=tensor["dtype"], size=tensor["size"], pieces=[piece])


class PackedLayout:
    """vLLM's packing: the tensors form one stream, each at a multiple of 16 bytes, and it is cut into equal chunks.

    A tensor may cross any number of cuts. A chunk ends with its last tensor's last byte, and has no padding after that.
    """

    def __init__(self, buffer_size: int) -> None:
        self._capacity = buffer_size - buffer_size % ALIGNMENT
        self._waiting: deque[SentTensor] = deque()
        self._start = 0  # So many bytes of the first that waits are in earlier chunks.

    @property
    def is_at_end(self) -> bool:
        return not self._waiting

    def add(self, tensors: Iterable[SentTensor]) -> None:
        self._waiting.extend(each for each in tensors if each["size"])

    def is_full(self, chunk: Chunk) -> bool:
        return chunk["size"] > self._capacity - ALIGNMENT

    def next_chunk(self) -> Chunk:
        chunk = Chunk(dtype="uint8", size=0, pieces=[])
        while self._waiting and not self.is_full(chunk):
            tensor, offset = self._waiting[0], chunk["size"] + -chunk["size"] % ALIGNMENT
            end = min(tensor["size"], self._start + self._capacity - offset)
            chunk["pieces"].append(Piece(tensor=tensor, start=self._start, end=end, offset=offset))
            chunk["size"], self._start = offset + end - self._start, end
            if end == tensor["size"]:
                self._waiting.popleft()
                self._start = 0
        return chunk

    def remaining_chunks(self) -> list[Chunk]:
        if sum(each["size"] for each in self._waiting) > MAX_CHUNKS * self._capacity:
            raise InvalidRequestError(f"The tensors take over {MAX_CHUNKS} chunks. Raise packed_buffer_size_bytes.")
        chunks = []
        while self._waiting:
            chunks.append(self.next_chunk())
        return chunks
