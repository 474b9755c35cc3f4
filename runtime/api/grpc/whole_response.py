"""Builds the one message that `Generate` returns. It can have hundreds of megabytes."""

from collections.abc import Sequence
from dataclasses import dataclass

from vattn.protos.v1 import inference_pb2 as pb
from vattn.runtime.api.grpc.results import write_piece, write_prompt_fields
from vattn.runtime.frontend.generation import Generation
from vattn.runtime.outputs import RequestOutput


@dataclass
class SerializedMessage:
    """Stands in for a message when it is sent, so that the event loop has nothing to serialize."""

    data: bytes

    def SerializeToString(self) -> bytes:
        return self.data


class WholeResponse:
    """Serializes each prompt's result as soon as it is complete, because serializing holds the GIL.

    Serialized messages that are joined read as one message with all of their `results`.
    """

    def __init__(self, generations: Sequence[Generation]) -> None:
        self._generations = generations
        self._unfinished: dict[int, pb.GenerateResponse] = {}  # By the prompt's index. Each has one result.
        self._serialized = [b""] * len(generations)

    def add(self, index: int, piece: RequestOutput) -> None:
        """The piece's choices must be whole."""
        if index not in self._unfinished:
            self._unfinished[index] = pb.GenerateResponse()
            write_prompt_fields(self._unfinished[index].results.add(), index, self._generations[index].empty_output())
        result = self._unfinished[index].results[0]
        write_piece(result, index, piece)
        if piece.finished:
            result.outputs.sort(key=lambda output: output.index)
            self._serialized[index] = self._unfinished.pop(index).SerializeToString()

    @property
    def num_bytes(self) -> int:
        return sum(map(len, self._serialized))

    def finish(self) -> SerializedMessage:
        return SerializedMessage(b"".join(self._serialized))
