from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Command(_message.Message):
    __slots__ = ("step", "masks", "sleep", "wake_up", "update", "adopt_cache")
    STEP_FIELD_NUMBER: _ClassVar[int]
    MASKS_FIELD_NUMBER: _ClassVar[int]
    SLEEP_FIELD_NUMBER: _ClassVar[int]
    WAKE_UP_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    ADOPT_CACHE_FIELD_NUMBER: _ClassVar[int]
    step: Step
    masks: TokenMasks
    sleep: Sleep
    wake_up: WakeUp
    update: WeightUpdate
    adopt_cache: AdoptCache
    def __init__(self, step: _Optional[_Union[Step, _Mapping]] = ..., masks: _Optional[_Union[TokenMasks, _Mapping]] = ..., sleep: _Optional[_Union[Sleep, _Mapping]] = ..., wake_up: _Optional[_Union[WakeUp, _Mapping]] = ..., update: _Optional[_Union[WeightUpdate, _Mapping]] = ..., adopt_cache: _Optional[_Union[AdoptCache, _Mapping]] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("step", "control")
    STEP_FIELD_NUMBER: _ClassVar[int]
    CONTROL_FIELD_NUMBER: _ClassVar[int]
    step: StepResult
    control: ControlResult
    def __init__(self, step: _Optional[_Union[StepResult, _Mapping]] = ..., control: _Optional[_Union[ControlResult, _Mapping]] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("released", "admitted", "req_ids", "counts", "memory", "shared_prefixes", "restores", "saves", "masked", "drafts", "min_starts", "adapter_load", "kv_transfers", "last_token_ids", "draft_token_ids", "next_drafts", "accepted", "catch_ups")
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    ADMITTED_FIELD_NUMBER: _ClassVar[int]
    REQ_IDS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    SHARED_PREFIXES_FIELD_NUMBER: _ClassVar[int]
    RESTORES_FIELD_NUMBER: _ClassVar[int]
    SAVES_FIELD_NUMBER: _ClassVar[int]
    MASKED_FIELD_NUMBER: _ClassVar[int]
    DRAFTS_FIELD_NUMBER: _ClassVar[int]
    MIN_STARTS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_LOAD_FIELD_NUMBER: _ClassVar[int]
    KV_TRANSFERS_FIELD_NUMBER: _ClassVar[int]
    LAST_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    NEXT_DRAFTS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    CATCH_UPS_FIELD_NUMBER: _ClassVar[int]
    released: _containers.RepeatedScalarFieldContainer[int]
    admitted: _containers.RepeatedCompositeFieldContainer[Admission]
    req_ids: _containers.RepeatedScalarFieldContainer[int]
    counts: _containers.RepeatedScalarFieldContainer[int]
    memory: MemoryPlan
    shared_prefixes: SharedPrefixes
    restores: _containers.RepeatedCompositeFieldContainer[Transfer]
    saves: _containers.RepeatedCompositeFieldContainer[Transfer]
    masked: _containers.RepeatedScalarFieldContainer[int]
    drafts: _containers.RepeatedScalarFieldContainer[int]
    min_starts: _containers.RepeatedScalarFieldContainer[int]
    adapter_load: AdapterLoad
    kv_transfers: KvTransfers
    last_token_ids: _containers.RepeatedScalarFieldContainer[int]
    draft_token_ids: _containers.RepeatedScalarFieldContainer[int]
    next_drafts: _containers.RepeatedScalarFieldContainer[int]
    accepted: _containers.RepeatedCompositeFieldContainer[Accepted]
    catch_ups: _containers.RepeatedCompositeFieldContainer[CatchUp]
    def __init__(self, released: _Optional[_Iterable[int]] = ..., admitted: _Optional[_Iterable[_Union[Admission, _Mapping]]] = ..., req_ids: _Optional[_Iterable[int]] = ..., counts: _Optional[_Iterable[int]] = ..., memory: _Optional[_Union[MemoryPlan, _Mapping]] = ..., shared_prefixes: _Optional[_Union[SharedPrefixes, _Mapping]] = ..., restores: _Optional[_Iterable[_Union[Transfer, _Mapping]]] = ..., saves: _Optional[_Iterable[_Union[Transfer, _Mapping]]] = ..., masked: _Optional[_Iterable[int]] = ..., drafts: _Optional[_Iterable[int]] = ..., min_starts: _Optional[_Iterable[int]] = ..., adapter_load: _Optional[_Union[AdapterLoad, _Mapping]] = ..., kv_transfers: _Optional[_Union[KvTransfers, _Mapping]] = ..., last_token_ids: _Optional[_Iterable[int]] = ..., draft_token_ids: _Optional[_Iterable[int]] = ..., next_drafts: _Optional[_Iterable[int]] = ..., accepted: _Optional[_Iterable[_Union[Accepted, _Mapping]]] = ..., catch_ups: _Optional[_Iterable[_Union[CatchUp, _Mapping]]] = ...) -> None: ...

class CatchUp(_message.Message):
    __slots__ = ("req_id", "start", "token_ids")
    REQ_ID_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    req_id: int
    start: int
    token_ids: bytes
    def __init__(self, req_id: _Optional[int] = ..., start: _Optional[int] = ..., token_ids: _Optional[bytes] = ...) -> None: ...

class Accepted(_message.Message):
    __slots__ = ("req_ids", "counts")
    REQ_IDS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    req_ids: _containers.RepeatedScalarFieldContainer[int]
    counts: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, req_ids: _Optional[_Iterable[int]] = ..., counts: _Optional[_Iterable[int]] = ...) -> None: ...

class AdapterLoad(_message.Message):
    __slots__ = ("slot", "tensors")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    slot: int
    tensors: bytes
    def __init__(self, slot: _Optional[int] = ..., tensors: _Optional[bytes] = ...) -> None: ...

class TokenMasks(_message.Message):
    __slots__ = ("bits",)
    BITS_FIELD_NUMBER: _ClassVar[int]
    bits: bytes
    def __init__(self, bits: _Optional[bytes] = ...) -> None: ...

class Sleep(_message.Message):
    __slots__ = ("keep_weights",)
    KEEP_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    keep_weights: bool
    def __init__(self, keep_weights: _Optional[bool] = ...) -> None: ...

class WakeUp(_message.Message):
    __slots__ = ("skipped",)
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    skipped: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, skipped: _Optional[_Iterable[str]] = ...) -> None: ...

class AdoptCache(_message.Message):
    __slots__ = ("pages",)
    PAGES_FIELD_NUMBER: _ClassVar[int]
    pages: _containers.RepeatedCompositeFieldContainer[MemoryPlan.Operation]
    def __init__(self, pages: _Optional[_Iterable[_Union[MemoryPlan.Operation, _Mapping]]] = ...) -> None: ...

class WeightUpdate(_message.Message):
    __slots__ = ("shared_id", "pieces", "transfer")
    class Pieces(_message.Message):
        __slots__ = ("items",)
        ITEMS_FIELD_NUMBER: _ClassVar[int]
        items: _containers.RepeatedCompositeFieldContainer[TensorPiece]
        def __init__(self, items: _Optional[_Iterable[_Union[TensorPiece, _Mapping]]] = ...) -> None: ...
    SHARED_ID_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_FIELD_NUMBER: _ClassVar[int]
    shared_id: int
    pieces: WeightUpdate.Pieces
    transfer: str
    def __init__(self, shared_id: _Optional[int] = ..., pieces: _Optional[_Union[WeightUpdate.Pieces, _Mapping]] = ..., transfer: _Optional[str] = ...) -> None: ...

class TensorPiece(_message.Message):
    __slots__ = ("name", "dtype", "shape", "start", "data")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    start: int
    data: bytes
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., start: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class Transfer(_message.Message):
    __slots__ = ("req_id", "start", "end", "block", "state_block")
    REQ_ID_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    STATE_BLOCK_FIELD_NUMBER: _ClassVar[int]
    req_id: int
    start: int
    end: int
    block: int
    state_block: int
    def __init__(self, req_id: _Optional[int] = ..., start: _Optional[int] = ..., end: _Optional[int] = ..., block: _Optional[int] = ..., state_block: _Optional[int] = ...) -> None: ...

class KvTransfers(_message.Message):
    __slots__ = ("opened", "copies", "closed")
    class Stream(_message.Message):
        __slots__ = ("key", "start", "num_tokens", "receivers", "timeout", "driver_host")
        KEY_FIELD_NUMBER: _ClassVar[int]
        START_FIELD_NUMBER: _ClassVar[int]
        NUM_TOKENS_FIELD_NUMBER: _ClassVar[int]
        RECEIVERS_FIELD_NUMBER: _ClassVar[int]
        TIMEOUT_FIELD_NUMBER: _ClassVar[int]
        DRIVER_HOST_FIELD_NUMBER: _ClassVar[int]
        key: bytes
        start: int
        num_tokens: int
        receivers: _containers.RepeatedScalarFieldContainer[str]
        timeout: float
        driver_host: str
        def __init__(self, key: _Optional[bytes] = ..., start: _Optional[int] = ..., num_tokens: _Optional[int] = ..., receivers: _Optional[_Iterable[str]] = ..., timeout: _Optional[float] = ..., driver_host: _Optional[str] = ...) -> None: ...
    class Copy(_message.Message):
        __slots__ = ("key", "req_id", "start", "end")
        KEY_FIELD_NUMBER: _ClassVar[int]
        REQ_ID_FIELD_NUMBER: _ClassVar[int]
        START_FIELD_NUMBER: _ClassVar[int]
        END_FIELD_NUMBER: _ClassVar[int]
        key: bytes
        req_id: int
        start: int
        end: int
        def __init__(self, key: _Optional[bytes] = ..., req_id: _Optional[int] = ..., start: _Optional[int] = ..., end: _Optional[int] = ...) -> None: ...
    OPENED_FIELD_NUMBER: _ClassVar[int]
    COPIES_FIELD_NUMBER: _ClassVar[int]
    CLOSED_FIELD_NUMBER: _ClassVar[int]
    opened: _containers.RepeatedCompositeFieldContainer[KvTransfers.Stream]
    copies: _containers.RepeatedCompositeFieldContainer[KvTransfers.Copy]
    closed: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, opened: _Optional[_Iterable[_Union[KvTransfers.Stream, _Mapping]]] = ..., copies: _Optional[_Iterable[_Union[KvTransfers.Copy, _Mapping]]] = ..., closed: _Optional[_Iterable[bytes]] = ...) -> None: ...

class KvProgress(_message.Message):
    __slots__ = ("key", "rank", "address", "position", "error")
    KEY_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    rank: int
    address: str
    position: int
    error: str
    def __init__(self, key: _Optional[bytes] = ..., rank: _Optional[int] = ..., address: _Optional[str] = ..., position: _Optional[int] = ..., error: _Optional[str] = ...) -> None: ...

class Admission(_message.Message):
    __slots__ = ("req_id", "token_ids", "prompt_length", "num_computed_tokens", "sampling", "adapter_slot", "images")
    REQ_ID_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    NUM_COMPUTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_SLOT_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    req_id: int
    token_ids: bytes
    prompt_length: int
    num_computed_tokens: int
    sampling: Sampling
    adapter_slot: int
    images: _containers.RepeatedCompositeFieldContainer[Image]
    def __init__(self, req_id: _Optional[int] = ..., token_ids: _Optional[bytes] = ..., prompt_length: _Optional[int] = ..., num_computed_tokens: _Optional[int] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., adapter_slot: _Optional[int] = ..., images: _Optional[_Iterable[_Union[Image, _Mapping]]] = ...) -> None: ...

class Image(_message.Message):
    __slots__ = ("positions", "pixels", "side", "rows", "columns")
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    PIXELS_FIELD_NUMBER: _ClassVar[int]
    SIDE_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    positions: bytes
    pixels: bytes
    side: int
    rows: int
    columns: int
    def __init__(self, positions: _Optional[bytes] = ..., pixels: _Optional[bytes] = ..., side: _Optional[int] = ..., rows: _Optional[int] = ..., columns: _Optional[int] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("temperature", "top_k", "top_p", "min_p", "seed", "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "min_tokens", "stop_token_ids", "logprobs", "prompt_logprobs", "prompt_logprobs_from")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FROM_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    min_tokens: int
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    logprobs: int
    prompt_logprobs: int
    prompt_logprobs_from: int
    def __init__(self, temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., seed: _Optional[int] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., min_tokens: _Optional[int] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., logprobs: _Optional[int] = ..., prompt_logprobs: _Optional[int] = ..., prompt_logprobs_from: _Optional[int] = ...) -> None: ...

class SharedPrefixes(_message.Message):
    __slots__ = ("groups",)
    class Group(_message.Message):
        __slots__ = ("length", "req_ids")
        LENGTH_FIELD_NUMBER: _ClassVar[int]
        REQ_IDS_FIELD_NUMBER: _ClassVar[int]
        length: int
        req_ids: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, length: _Optional[int] = ..., req_ids: _Optional[_Iterable[int]] = ...) -> None: ...
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    groups: _containers.RepeatedCompositeFieldContainer[SharedPrefixes.Group]
    def __init__(self, groups: _Optional[_Iterable[_Union[SharedPrefixes.Group, _Mapping]]] = ...) -> None: ...

class MemoryPlan(_message.Message):
    __slots__ = ("step", "now", "copies", "ahead", "pool_bytes")
    class Operation(_message.Message):
        __slots__ = ("group", "req_id", "start", "end", "source", "fence")
        GROUP_FIELD_NUMBER: _ClassVar[int]
        REQ_ID_FIELD_NUMBER: _ClassVar[int]
        START_FIELD_NUMBER: _ClassVar[int]
        END_FIELD_NUMBER: _ClassVar[int]
        SOURCE_FIELD_NUMBER: _ClassVar[int]
        FENCE_FIELD_NUMBER: _ClassVar[int]
        group: int
        req_id: int
        start: int
        end: int
        source: int
        fence: int
        def __init__(self, group: _Optional[int] = ..., req_id: _Optional[int] = ..., start: _Optional[int] = ..., end: _Optional[int] = ..., source: _Optional[int] = ..., fence: _Optional[int] = ...) -> None: ...
    STEP_FIELD_NUMBER: _ClassVar[int]
    NOW_FIELD_NUMBER: _ClassVar[int]
    COPIES_FIELD_NUMBER: _ClassVar[int]
    AHEAD_FIELD_NUMBER: _ClassVar[int]
    POOL_BYTES_FIELD_NUMBER: _ClassVar[int]
    step: int
    now: _containers.RepeatedCompositeFieldContainer[MemoryPlan.Operation]
    copies: _containers.RepeatedCompositeFieldContainer[MemoryPlan.Operation]
    ahead: _containers.RepeatedCompositeFieldContainer[MemoryPlan.Operation]
    pool_bytes: int
    def __init__(self, step: _Optional[int] = ..., now: _Optional[_Iterable[_Union[MemoryPlan.Operation, _Mapping]]] = ..., copies: _Optional[_Iterable[_Union[MemoryPlan.Operation, _Mapping]]] = ..., ahead: _Optional[_Iterable[_Union[MemoryPlan.Operation, _Mapping]]] = ..., pool_bytes: _Optional[int] = ...) -> None: ...

class StepResult(_message.Message):
    __slots__ = ("counts", "token_ids", "logprobs", "not_finite", "pool_bytes", "stalled_seconds", "memory_low", "seconds", "kv_progress", "pooled", "draft_token_ids", "draft_seconds", "catch_up_seconds")
    class PooledEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    NOT_FINITE_FIELD_NUMBER: _ClassVar[int]
    POOL_BYTES_FIELD_NUMBER: _ClassVar[int]
    STALLED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LOW_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    KV_PROGRESS_FIELD_NUMBER: _ClassVar[int]
    POOLED_FIELD_NUMBER: _ClassVar[int]
    DRAFT_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CATCH_UP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    counts: _containers.RepeatedScalarFieldContainer[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedCompositeFieldContainer[Logprobs]
    not_finite: _containers.RepeatedScalarFieldContainer[int]
    pool_bytes: int
    stalled_seconds: float
    memory_low: bool
    seconds: float
    kv_progress: _containers.RepeatedCompositeFieldContainer[KvProgress]
    pooled: _containers.ScalarMap[int, bytes]
    draft_token_ids: _containers.RepeatedScalarFieldContainer[int]
    draft_seconds: float
    catch_up_seconds: float
    def __init__(self, counts: _Optional[_Iterable[int]] = ..., token_ids: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[_Union[Logprobs, _Mapping]]] = ..., not_finite: _Optional[_Iterable[int]] = ..., pool_bytes: _Optional[int] = ..., stalled_seconds: _Optional[float] = ..., memory_low: _Optional[bool] = ..., seconds: _Optional[float] = ..., kv_progress: _Optional[_Iterable[_Union[KvProgress, _Mapping]]] = ..., pooled: _Optional[_Mapping[int, bytes]] = ..., draft_token_ids: _Optional[_Iterable[int]] = ..., draft_seconds: _Optional[float] = ..., catch_up_seconds: _Optional[float] = ...) -> None: ...

class ControlResult(_message.Message):
    __slots__ = ("error",)
    ERROR_FIELD_NUMBER: _ClassVar[int]
    error: str
    def __init__(self, error: _Optional[str] = ...) -> None: ...

class Logprobs(_message.Message):
    __slots__ = ("index", "position", "ranks", "token_ids", "values")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    index: int
    position: int
    ranks: _containers.RepeatedScalarFieldContainer[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, index: _Optional[int] = ..., position: _Optional[int] = ..., ranks: _Optional[_Iterable[int]] = ..., token_ids: _Optional[_Iterable[int]] = ..., values: _Optional[_Iterable[float]] = ...) -> None: ...
