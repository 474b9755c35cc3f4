"""Turns a trainer's pickled CUDA IPC handles into checked plain data, so that no worker unpickles anything."""

import math
from typing import Annotated, NamedTuple

from pydantic import Field, NonNegativeInt, TypeAdapter, ValidationError

from vattn.runtime.api.updates.pickles import read_base64, read_pickle
from vattn.runtime.api.updates.tensor_list import DTYPES
from vattn.runtime.errors import InvalidRequestError
from vattn.workers.spec.weights.transfer import IpcHandle

FIELD = "ipc_handles_pickled"
CLASSES = ("Tensor", "nn.parameter.Parameter", "storage.TypedStorage", "storage.UntypedStorage")
STAND_INS: dict[str, object] = {f"torch.{name}": name for name in (*CLASSES, *DTYPES)} | {"torch.Size": tuple}


class SharedTensor(NamedTuple):
    """The arguments of torch's `rebuild_cuda_tensor`, with a name in place of each class and type."""

    tensor_class: str
    shape: tuple[NonNegativeInt, ...]
    strides: tuple[int, ...]
    offset: NonNegativeInt
    storage_class: str
    dtype: str
    device: int
    storage_handle: bytes | None  # A tensor without elements has no handles.
    storage_size_bytes: NonNegativeInt
    storage_offset_bytes: NonNegativeInt
    requires_grad: bool
    ref_counter_handle: Annotated[bytes, Field(max_length=255)] | None
    ref_counter_offset: NonNegativeInt
    event_handle: bytes | None
    event_sync_required: bool


ByGpu = dict[str, SharedTensor]  # One tensor has a copy on each of the trainer's GPUs. The keys are their UUIDs.
HANDLES: TypeAdapter[list[ByGpu]] = TypeAdapter(list[ByGpu])


def read_handles(text: str, packed: bool) -> list[ByGpu]:
    """One item for each tensor, or if they are packed, one for the buffer."""
    value = read_pickle(FIELD, read_base64(FIELD, text), STAND_INS)
    try:
        return HANDLES.validate_python([value] if packed else value)
    except ValidationError:
        form = "a dict" if packed else "a list with a dict for each tensor"
        raise InvalidRequestError(
            f"With packed={packed}, {FIELD} must hold {form}, from a GPU's UUID to reduce_tensor's arguments."
        ) from None


def checked_handles(what: str, copies: ByGpu, dtype: str, shape: list[int] | None) -> dict[str, IpcHandle]:
    """Each copy must be contiguous and of this type, and of this shape if one is given."""
    if not copies:
        raise InvalidRequestError(f"{what} has no IPC handle.")
    for each in copies.values():
        if each.dtype != dtype or shape not in (None, list(each.shape)):
            raise InvalidRequestError(f"The IPC handle of {what} is for a tensor of another type or shape.")
    return {uuid: _handle(what, each) for uuid, each in copies.items()}


def _handle(what: str, tensor: SharedTensor) -> IpcHandle:
    shape, itemsize = tensor.shape, DTYPES[tensor.dtype].itemsize
    offset, size = tensor.offset * itemsize, math.prod(shape) * itemsize
    is_contiguous = len(shape) == len(tensor.strides) and all(
        shape[axis] == 1 or stride == math.prod(shape[axis + 1 :]) for axis, stride in enumerate(tensor.strides)
    )
    if not (is_contiguous and tensor.storage_handle and offset + size <= tensor.storage_size_bytes):
        raise InvalidRequestError(f"The IPC handle of {what} must be for a contiguous tensor within its storage.")
    if not (tensor.ref_counter_handle or b"").startswith(b"/torch_"):  # A worker writes to the file of this name.
        raise InvalidRequestError(f"The IPC handle of {what} has a reference counter that is not torch's.")
    return IpcHandle(
        offset=offset,
        size=size,
        storage_handle=tensor.storage_handle.hex(),
        storage_size_bytes=tensor.storage_size_bytes,
        storage_offset_bytes=tensor.storage_offset_bytes,
        ref_counter_handle=(tensor.ref_counter_handle or b"").hex(),
        ref_counter_offset=tensor.ref_counter_offset,
        event_handle=(tensor.event_handle or b"").hex(),
        event_sync_required=tensor.event_sync_required,
    )
