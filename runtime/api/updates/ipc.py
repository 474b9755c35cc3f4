"""The driver's part of a transfer by CUDA IPC, in which each worker reads the trainer's memory on its own GPU."""

from typing import Annotated

from vattn.runtime.api.calls.json_parts import Json
from vattn.runtime.api.calls.validation import RequestModel, Switch, Text, validate, within
from vattn.runtime.api.updates.ipc_handles import ByGpu, checked_handles, read_handles
from vattn.runtime.api.updates.packing import ALIGNMENT, PackedLayout, own_chunk
from vattn.runtime.api.updates.tensor_list import TensorList
from vattn.runtime.api.updates.transport import Transport
from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.frontend.processor import Frontend
from vattn.runtime.sampling_params import Bounds, brief
from vattn.workers.spec.weights.transfer import Chunk, Disconnect, ReadShared


class InitInfo(RequestModel):
    packed: Switch = False


class UpdateInfo(TensorList):
    """If packed, it is about one chunk, and lists the tensors that begin there."""

    ipc_handles_pickled: Text
    chunk_capacity: Annotated[int, within(Bounds(int, ALIGNMENT, 2**40))] | None = None
    last: Switch = False


class IpcTransport(Transport):
    def __init__(self, frontend: Frontend, init_info: Json, timeout: float) -> None:
        super().__init__(frontend)
        self._packed = validate(InitInfo, init_info).packed
        self._layout: PackedLayout | None = None  # From a packed transfer's first chunk to its last.

    @property
    def expects_more(self) -> bool:
        return self._layout is not None

    def abandon(self) -> None:
        if self._layout:  # The workers still map the trainer's buffer, which keeps it from being freed.
            self._layout = None
            self._send(Disconnect(action="disconnect"))

    def receive(self, update_info: Json) -> None:
        given = validate(UpdateInfo, update_info)
        handles = read_handles(given.ipc_handles_pickled, self._packed)
        chunks = self._packed_chunk(given, handles[0]) if self._packed else self._own_chunks(given, handles)
        last = given.last or not self._packed
        self._send(ReadShared(action="read_shared", chunks=chunks, last=last), chunks)
        if last:
            self._layout = None

    def _own_chunks(self, given: UpdateInfo, handles: list[ByGpu]) -> list[Chunk]:
        if len(handles) != len(given.names):
            raise InvalidRequestError(f"There are {len(given.names)} names but {len(handles)} IPC handles.")
        each = zip(given.checked(self._updates), given.names, given.shapes, handles, strict=True)
        return [
            own_chunk(tensor) | {"handles": checked_handles(brief(name), copies, tensor["dtype"], shape)}
            for tensor, name, shape, copies in each
            if tensor["size"]
        ]

    def _packed_chunk(self, given: UpdateInfo, buffer: ByGpu) -> list[Chunk]:
        is_first = self._layout is None
        if self._layout is None:
            if not given.chunk_capacity:
                raise InvalidRequestError("The first chunk of a packed transfer needs chunk_capacity.")
            self._layout = PackedLayout(given.chunk_capacity)
        self._layout.add(given.checked(self._updates))
        chunk = self._layout.next_chunk()
        if given.last and not self._layout.is_at_end:
            raise InvalidRequestError("This chunk is marked as the last, but its tensors do not end in it.")
        if not given.last and not self._layout.is_full(chunk):
            raise InvalidRequestError("This chunk is not the last, but its tensors do not fill chunk_capacity.")
        if is_first and chunk["size"]:
            chunk["handles"] = checked_handles("The packed buffer", buffer, "uint8", None)
        return [chunk] if chunk["size"] else []
