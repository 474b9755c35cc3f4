"""What the driver does for any transport. It checks and plans, and the bytes go from the trainer to the workers."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence

from vattn.protos.worker_pb2 import WeightUpdate
from vattn.runtime.api.calls.json_parts import Json
from vattn.runtime.frontend.processor import Frontend
from vattn.workers.spec.weights.transfer import Chunk, Transfer


class Transport(ABC):
    """A subclass's constructor checks the trainer's `init_info`, and changes nothing."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend, self._updates = frontend, frontend.weight_updates

    @abstractmethod
    def receive(self, update_info: Json) -> None:
        """Have the workers write the tensors of one call of /update_weights."""

    @property
    def expects_more(self) -> bool:
        """Whether a transfer that takes several calls has begun and not ended."""
        return False

    def connect(self) -> None:
        self._updates.check_possible()

    def check_connected(self) -> None:  # noqa: B027 (it is optional, as are the next two)
        """Raise if the trainer must connect again."""

    def abandon(self) -> None:  # noqa: B027
        """The update in progress will not finish."""

    def disconnect(self) -> None:  # noqa: B027
        """No update is in progress."""

    def _send(self, transfer: Transfer, chunks: Sequence[Chunk] = ()) -> None:
        """`chunks` are those that the workers will write."""
        names = {each["name"] for chunk in chunks for piece in chunk["pieces"] for each in piece["tensor"]["weights"]}
        message = message_of(transfer)
        self._updates.write(names, lambda _: message)


def message_of(transfer: Transfer) -> WeightUpdate:
    return WeightUpdate(transfer=json.dumps(transfer))
