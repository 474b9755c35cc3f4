"""The JSON in `WeightUpdate.transfer`. The driver has read and checked the trainer's formats, so a rank knows none."""

from typing import Literal, NotRequired, TypedDict


class Weight(TypedDict):
    name: str
    shape: list[int]
    offset: int  # in elements, within the tensor that is sent


class SentTensor(TypedDict):
    dtype: str
    size: int  # in bytes
    weights: list[Weight]  # usually one; several for stacked experts, and none for a tensor that is dropped


class Piece(TypedDict):
    """Bytes `start` to `end` of a tensor, which lie at `offset` in their chunk."""

    tensor: SentTensor
    start: int
    end: int
    offset: int


class IpcHandle(TypedDict):
    """A range of the trainer's device memory, in the terms of torch's `rebuild_cuda_tensor`. Bytes are in hex."""

    offset: int  # in bytes, within the storage
    size: int
    storage_handle: str
    storage_size_bytes: int
    storage_offset_bytes: int
    ref_counter_handle: str
    ref_counter_offset: int
    event_handle: str
    event_sync_required: bool


class Chunk(TypedDict):
    """What one broadcast brings, or what the trainer's shared buffer holds."""

    dtype: str
    size: int  # in bytes
    pieces: list[Piece]
    handles: NotRequired[dict[str, IpcHandle]]  # by the GPU's UUID; without them, the last buffer has been refilled


class Join(TypedDict):
    action: Literal["join"]
    unique_id: str  # in hex
    first_rank: int  # of this replica's rank 0, in the trainer's group
    world_size: int
    timeout: float  # for each NCCL call, in seconds


class Receive(TypedDict):
    action: Literal["receive"]
    source: int
    chunks: list[Chunk]


class ReadShared(TypedDict):
    action: Literal["read_shared"]
    chunks: list[Chunk]
    last: bool


class Disconnect(TypedDict):
    action: Literal["disconnect"]


Transfer = Join | Receive | ReadShared | Disconnect
