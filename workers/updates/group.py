"""A rank's membership of the trainer's NCCL group. NCCL waits for ever for a peer, so each call here has a deadline."""

import threading
from collections.abc import Callable
from concurrent.futures import wait

import torch
from torch import Tensor

from vattn.kvmem.serial import SerialThread
from vattn.workers.spec.weights.transfer import Join
from vattn.workers.updates import cuda

ABORT_SECONDS = 10


class TrainerGroup:
    """After an error it must be closed."""

    def __init__(self, device: torch.device, timeout: float) -> None:
        self._timeout = timeout
        self._communicator, self._thread = cuda.Communicator(device), SerialThread("vattn-nccl")

    def join(self, join: Join, rank: int) -> None:
        unique_id = bytes.fromhex(join["unique_id"])
        self._call(lambda: self._communicator.join(unique_id, join["first_rank"] + rank, join["world_size"]))

    def receive(self, tensor: Tensor, source: int) -> None:
        self._call(lambda: self._communicator.receive(tensor, source))

    def close(self) -> None:
        """Aborting ends a call that is waiting. The abort can block too, so it has a thread of its own."""
        aborting = threading.Thread(target=self._communicator.abort, name="vattn-nccl-abort", daemon=True)
        aborting.start()
        aborting.join(ABORT_SECONDS)
        self._thread.stop(wait=False)

    def _call(self, call: Callable[[], None]) -> None:
        if not wait([future := self._thread.submit(call)], self._timeout).done:
            raise RuntimeError(f"the trainer was silent for {self._timeout:g} s; see --weight-transfer-timeout.")
        if error := future.exception():  # The bindings' errors are of classes that the worker would not survive.
            raise RuntimeError(f"the NCCL group has failed: {error}.") from error
