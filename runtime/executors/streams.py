"""The driver's end of the step streams. It calls one or two ranks itself, and leaves more for rank 0 to relay to."""

import contextlib
import queue
import time
from collections.abc import Sequence

from vattn.protos.worker_pb2 import Command, Result
from vattn.runtime.executors.base import WorkersDiedError, WorkersLostError
from vattn.runtime.executors.watch import RankWatch
from vattn.workers.transport.channels import Loss
from vattn.workers.transport.fanout import Fanout, Peer

MAX_DIRECT_RANKS = 2  # Relaying to a second rank would only move one stream's cost to rank 0, and add latency.
# A rank's death makes its peers fail too, and their errors may come first.
GATHER_FAILURES_SECONDS = 0.3
WAIT_SLICES = 20


class StepStreams:
    def __init__(self, addresses: Sequence[str], secret: str) -> None:
        peers = [Peer(rank, address) for rank, address in enumerate(addresses)]
        is_relayed = len(peers) > MAX_DIRECT_RANKS
        self._num_ranks, self._num_results = len(peers), 0
        self._fanout = Fanout([peers] if is_relayed else [[peer] for peer in peers], secret)
        self._watch = RankWatch(addresses, secret, self._fanout.add_loss) if is_relayed else None

    def send(self, command: Command) -> None:
        self._fanout.send(command)

    def receive(self, timeout: float, flag: str = "--step-timeout") -> Result:
        """Wait for every rank's oldest result, and merge them. `flag` is the setting that `timeout` comes from."""
        # Wait in slices, so that time which this process spends suspended does not count against the workers.
        for _ in range(WAIT_SLICES):
            with contextlib.suppress(queue.Empty):
                if isinstance(result := self._fanout.receive(timeout / WAIT_SLICES), Loss):
                    raise self._failure(result)
                self._num_results += 1
                return result
        behind = self._watch.ranks_without(self._num_results + 1) if self._watch else []
        silent = [str(rank) for rank in behind or self._fanout.awaited_ranks()]
        raise WorkersLostError(
            f"Rank{'s' * (len(silent) > 1)} {', '.join(silent)} did not finish a step in {timeout:g} s; see {flag}."
        )

    def close(self) -> None:
        self._fanout.close()
        if self._watch:
            self._watch.close()

    def _failure(self, first: Loss) -> WorkersLostError:
        time.sleep(GATHER_FAILURES_SECONDS if self._num_ranks > 1 else 0)
        for loss in [first, *self._fanout.take_losses()]:
            if not loss.raised:
                return WorkersDiedError(f"Rank {loss.rank} died or stopped answering ({loss.details}).")
        return WorkersLostError(f"Rank {first.rank} failed: {first.details}")
