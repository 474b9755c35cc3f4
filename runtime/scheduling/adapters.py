"""Which LoRA adapters are on the device. Each takes its own size from the cache's pool.

One that no running request uses is idle. It stays for the next request, until its memory or its slot is wanted.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

from vattn.kvmem.ledger import Ledger
from vattn.kvmem.side import SideSlots
from vattn.protos.worker_pb2 import Step


@dataclass(frozen=True, eq=False)
class Adapter:
    digest: bytes  # of `tensors`, so adapters are told apart by their content
    tensors: bytes = field(repr=False)  # see AdapterLoad in worker.proto
    size: int  # in bytes, on the rank that has the most of it


@dataclass
class _Resident:
    slot: int
    loaded_in: int  # the step
    users: int = 0


class ResidentAdapters:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self.memory = ledger, SideSlots(ledger)
        self._residents: OrderedDict[bytes, _Resident] = OrderedDict()  # the least recently used first

    def __len__(self) -> int:
        return len(self._residents)

    def bytes_to_load(self, adapter: Adapter | None) -> int:
        return adapter.size if adapter and adapter.digest not in self._residents else 0

    def load(self, adapter: Adapter, step: Step) -> bool:
        """Have the adapter on the device for the coming step. False if it must wait. A step loads at most one."""
        if adapter.digest in self._residents:
            return True
        if step.HasField("adapter_load") or (self.memory.is_full and not self.evict_one()):
            return False
        if (slot := self.memory.take(adapter.size)) is None:
            return False
        step.adapter_load.slot, step.adapter_load.tensors = slot, adapter.tensors
        self._residents[adapter.digest] = _Resident(slot, self._ledger.table.plan.step)
        return True

    def use(self, adapter: Adapter) -> int:
        """A request with this adapter starts to run. Returns the adapter's slot."""
        resident = self._residents[adapter.digest]
        resident.users += 1
        return resident.slot

    def release(self, adapter: Adapter) -> None:
        self._residents[adapter.digest].users -= 1
        self._residents.move_to_end(adapter.digest)

    def evict_one(self, but: Adapter | None = None) -> bool:
        """Free the memory of an idle adapter. False if there is none."""
        for digest, resident in self._residents.items():
            is_new = resident.loaded_in == self._ledger.table.plan.step  # the coming step writes it
            if not (resident.users or is_new or (but and but.digest == digest)):
                self.memory.free(self._residents.pop(digest).slot)
                return True
        return False
