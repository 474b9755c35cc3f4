"""What the schedulers of both roles have in common: they keep track of their ranks' streams."""

import time
from dataclasses import dataclass, field
from typing import Any, Self

from vattn.kvmem.ledger import Ledger
from vattn.protos.worker_pb2 import KvTransfers, StepResult
from vattn.runtime.scheduling.pipeline_drafts import scheduler_for
from vattn.runtime.scheduling.request import Request
from vattn.runtime.scheduling.scheduler import ScheduledStep, Scheduler, SchedulerLimits

POLL_SECONDS = 0.005  # The ranks report only with a step's result, so an idle engine sends empty steps this often.


@dataclass(eq=False)
class Transfer:
    """One request's streams, of which each rank has one. `KvTransfers` in worker.proto explains the positions."""

    request: Request
    key: bytes
    start: int
    num_tokens: int
    end: int  # one more than `num_tokens` if the model has a recurrent state
    copied: int  # the slot's copies up to here have been scheduled
    positions: list[int]  # by rank: how far it has sent, or received
    addresses: dict[int, str] = field(default_factory=dict)  # by rank, if they receive
    error: str = ""
    opened_at: float = field(default_factory=time.monotonic)
    progress_at: float = field(default_factory=time.monotonic)

    @property
    def position(self) -> int:
        """How far all ranks have got."""
        return min(self.positions)


class TransferScheduler(Scheduler):
    role: str

    def __init__(self, *args: Any, num_ranks: int) -> None:
        self._num_ranks = num_ranks
        self._transfers: dict[Request, Transfer] = {}  # the oldest first
        super().__init__(*args)
        self.stats.role = self.role

    @classmethod
    def for_limits(cls, limits: SchedulerLimits) -> type[Self]:
        """This role, on top of the scheduler that an engine with these stages and drafts has without one."""
        return type(cls.__name__, (cls, scheduler_for(limits)), {})

    def start_over(self, ledger: Ledger) -> None:
        self._transfers.clear()  # The streams have gone with the workers.
        self.poll_seconds = None
        super().start_over(ledger)

    def record(self, scheduled: ScheduledStep, result: StepResult) -> None:
        by_key = {each.key: each for each in self._transfers.values()} if result.kv_progress else {}
        for progress in result.kv_progress:
            if not (transfer := by_key.get(progress.key)):
                continue
            if progress.error:
                transfer.error = transfer.error or f"Rank {progress.rank}: {progress.error}"
            elif progress.address:
                transfer.addresses[progress.rank] = progress.address
            else:
                transfer.positions[progress.rank], transfer.progress_at = progress.position, time.monotonic()
        super().record(scheduled, result)

    def _open(self, request: Request, stream: KvTransfers.Stream) -> None:
        start, end = stream.start, stream.num_tokens + self.ledger.table.has_states
        positions = [start] * self._num_ranks
        self._transfers[request] = Transfer(request, stream.key, start, stream.num_tokens, end, start, positions)
        self._step.kv_transfers.opened.append(stream)
        self.poll_seconds = POLL_SECONDS

    def _copy(self, transfer: Transfer, end: int) -> None:
        """Have the coming step copy the slot up to this position. Its pages must be mapped."""
        req_id, start, transfer.copied = transfer.request.req_id, transfer.copied, end
        self._step.kv_transfers.copies.add(key=transfer.key, req_id=req_id, start=start, end=end)
        self.ledger.grow(req_id, 0)  # so that the slot's pages are not unmapped before this step has ended
        self.stats.transferred_tokens += min(end, transfer.num_tokens) - start

    def _complete(self, transfer: Transfer) -> None:
        self.stats.transfers += 1
        self.stats.transfer_seconds += time.monotonic() - transfer.opened_at
        self._close(transfer.request)

    def _close(self, request: Request) -> None:
        """End the request's streams, if it has any."""
        if transfer := self._transfers.pop(request, None):
            self._step.kv_transfers.closed.append(transfer.key)
            self.poll_seconds = POLL_SECONDS if self._transfers else None
