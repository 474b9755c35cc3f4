"""The driver's part of a transfer by NCCL: the rendezvous, and the list of broadcasts that the workers take part in."""

import contextlib
import logging
from collections.abc import Callable
from datetime import timedelta
from typing import Annotated, ClassVar, Self

from pydantic import model_validator
from torch._C._distributed_c10d import TCPStore

from vattn.runtime.api.calls.json_parts import Json
from vattn.runtime.api.calls.validation import RequestModel, Switch, Text, validate, within
from vattn.runtime.api.updates.packing import ALIGNMENT, PackedLayout, own_chunk
from vattn.runtime.api.updates.pickles import read_base64, read_pickle
from vattn.runtime.api.updates.tensor_list import TensorList
from vattn.runtime.api.updates.transport import Transport, message_of
from vattn.runtime.engine.factory import replicas_of
from vattn.runtime.errors import EngineError, InvalidRequestError
from vattn.runtime.frontend.processor import Frontend
from vattn.runtime.sampling_params import Bounds
from vattn.workers.spec.weights.transfer import Disconnect, Join, Receive, SentTensor, Transfer

log = logging.getLogger(__name__)

UNIQUE_ID_BYTES = 128
UNIQUE_ID_KEY = "broadcast_from/0/0"  # Where vLLM's StatelessProcessGroup stores rank 0's first object.
UNIQUE_ID_STAND_INS = {  # The id is a pickled ctypes structure, whose state is its attributes and its bytes.
    "_ctypes._unpickle": lambda kind, state: state[1],
    "vllm.distributed.device_communicators.pynccl_wrapper.ncclUniqueId": None,
}


class InitInfo(RequestModel):
    ignored: ClassVar[frozenset[str]] = frozenset({"packed_num_buffers", "use_load_plan", "metadata"})

    master_address: Text | None = None
    master_port: Annotated[int, within(Bounds(int, 1, 65535))] | None = None
    nccl_unique_id_b64: Text | None = None
    rank_offset: Annotated[int, within(Bounds(int, 1))]
    world_size: Annotated[int, within(Bounds(int, 2))]
    packed: Switch = False
    packed_buffer_size_bytes: Annotated[int, within(Bounds(int, ALIGNMENT, 2**40))] = 2**30

    @model_validator(mode="after")
    def _has_one_rendezvous(self) -> Self:
        store = self.master_address, self.master_port
        if any(store) if self.nccl_unique_id_b64 else not all(store):
            raise InvalidRequestError("Give either master_address and master_port, or nccl_unique_id_b64.")
        return self


class UpdateInfo(TensorList):
    src: Annotated[int, within(Bounds(int, 0))] = 0


class NcclTransport(Transport):
    """The workers take the ranks from `rank_offset` on, replica by replica."""

    def __init__(self, frontend: Frontend, init_info: Json, timeout: float) -> None:
        super().__init__(frontend)
        self._info, self._timeout = validate(InitInfo, init_info), timeout
        self._last_lists: dict[int, UpdateInfo] = {}  # By the sender's rank. A trainer leaves out an unchanged list.
        self._restarts: int | None = None  # The workers' restarts when they joined, or None if they have left.
        if (needed := self._info.rank_offset + frontend.config.num_workers) > self._info.world_size:
            raise InvalidRequestError(
                f"world_size is {self._info.world_size}, but rank_offset and this server's "
                f"{frontend.config.num_workers} workers need {needed}. See /get_world_size."
            )
        given = self._info.nccl_unique_id_b64
        self._given_id = _checked_id(read_base64("nccl_unique_id_b64", given)) if given else None

    @property
    def _is_awake(self) -> bool:
        return all(each.has_weights for each in replicas_of(self._frontend.engine))

    def connect(self) -> None:
        super().connect()
        if any(each.error for each in replicas_of(self._frontend.engine)):
            raise EngineError("A replica has stopped for good, so the NCCL group cannot form. Restart the server.")
        if not self._is_awake:  # Once the trainer has the id, it would wait for the workers for ever.
            raise EngineError("The engine is asleep; wake it up first, if only with the tag weights.")
        info, ranks = self._info, self._frontend.config.workers_per_engine
        unique_id = (self._given_id or self._fetch_unique_id()).hex()
        join = Join(action="join", unique_id=unique_id, first_rank=0, world_size=info.world_size, timeout=self._timeout)
        self._between_steps(lambda replica: join | {"first_rank": info.rank_offset + replica * ranks})
        self._restarts = self._frontend.engine.stats().restarts

    def check_connected(self) -> None:
        """A trainer that is not stopped at the update's start would hang in its first broadcast."""
        engine = self._frontend.engine
        is_down = any(each.error or each.recovering for each in replicas_of(engine))
        if is_down or self._restarts != engine.stats().restarts:
            raise EngineError("The workers have left the NCCL group. Call /init_weight_transfer_engine again.")

    def disconnect(self) -> None:
        """A sleeping engine's workers run no command. They leave the group when they join the next."""
        if self._is_awake:
            self._between_steps(lambda _: Disconnect(action="disconnect"))

    def receive(self, update_info: Json) -> None:
        given = validate(UpdateInfo, update_info)
        if given.src >= self._info.rank_offset:
            raise InvalidRequestError(
                f"src is {given.src}, but the trainer's ranks are below {self._info.rank_offset}."
            )
        if given.names:
            self._last_lists[given.src] = given
        elif given.src not in self._last_lists:
            raise InvalidRequestError(f"names is empty, and rank {given.src} has sent no earlier list to use again.")
        given = self._last_lists[given.src]
        try:
            tensors = given.checked(self._updates)
        except InvalidRequestError as error:
            # The trainer broadcasts without waiting for our answer, and reads it only once its broadcasts have ended.
            log.error("The trainer's tensors will be received and dropped. %s", error)
            with contextlib.suppress(EngineError):
                self._receive(given.unchecked(), given.src)
            raise
        self._receive(tensors, given.src)

    def _receive(self, tensors: list[SentTensor], source: int) -> None:
        if self._info.packed:
            layout = PackedLayout(self._info.packed_buffer_size_bytes)
            layout.add(tensors)
            chunks = layout.remaining_chunks()
        else:
            chunks = [own_chunk(each) for each in tensors if each["size"]]
        try:
            self._send(Receive(action="receive", source=source, chunks=chunks), chunks)
        except EngineError:
            self._restarts = None
            raise

    def _between_steps(self, transfer_for: Callable[[int], Transfer]) -> None:
        """Workers run a command only when they are idle, so this holds requests as an update does."""
        self._updates.start()
        try:
            self._updates.write((), lambda replica: message_of(transfer_for(replica)))
        finally:
            self._updates.abandon()

    def _fetch_unique_id(self) -> bytes:
        """The trainer's store opens only once every rank has connected, so the driver connects for each worker."""
        info, timeout = self._info, timedelta(seconds=self._timeout)
        assert info.master_address
        assert info.master_port
        try:
            stores = [
                TCPStore(info.master_address, info.master_port, info.world_size, False, timeout, use_libuv=False)
                for _ in range(self._frontend.config.num_workers)
            ]
            data = stores[0].get(UNIQUE_ID_KEY)
        except RuntimeError as error:
            raise EngineError(
                f"The trainer at {info.master_address[:200]}:{info.master_port} gave no NCCL id. Check the address, "
                f"world_size and --weight-transfer-timeout. {str(error).splitlines()[0]}"
            ) from error
        return _checked_id(read_pickle("The NCCL id in the trainer's store", data, UNIQUE_ID_STAND_INS))


def _checked_id(unique_id: object) -> bytes:
    if not isinstance(unique_id, bytes) or len(unique_id) != UNIQUE_ID_BYTES:
        raise InvalidRequestError(f"NCCL's unique id must have {UNIQUE_ID_BYTES} bytes.")
    return unique_id
