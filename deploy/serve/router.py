"""Sends calls whose prompts begin alike to the same replica, unless it is overloaded. This runs in the gateway."""

import asyncio
import math
from typing import Any

from ray.exceptions import ActorDiedError, RayError
from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from vattn.runtime.engine.routing import PrefixTable

# So many of a replica's max_ongoing_requests are left unused by the router. Broadcasts, such as metrics and aborts,
# then need not wait for a request to end.
RESERVED_CALLS = 4
PROBE_SECONDS = 0.4  # how long routing waits for a replica to report its load


class PrefixRouter(RequestRouter):
    """Reads three keywords of each call, which `ReplicaClient` sets: `prefix`, `full_replicas` and `max_num_seqs`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._table = PrefixTable[ReplicaID]()

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        self._table.keep_only([replica.replica_id for replica in replicas])

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Rank the replicas that can run the call now, or else those in which it can wait.

        Serve tries them in order, and asks again after a pause if none accepts.
        """
        hints = pending_request.kwargs if pending_request else {}
        prefix, full_replicas = hints.get("prefix", ()), hints.get("full_replicas", ())
        others = [each for each in candidate_replicas if each.replica_id.unique_id not in full_replicas]
        candidate_replicas = others or candidate_replicas
        if pending_request:
            pending_request.routing_context.should_backoff = True
        max_num_seqs = hints.get("max_num_seqs", math.inf)
        # A load that seems too high may be out of date, so those replicas are asked again too.
        can_run = self._loads(candidate_replicas, max_num_seqs)
        await asyncio.gather(*(self._probe_load(each) for each in candidate_replicas if each.replica_id not in can_run))
        loads = self._loads(candidate_replicas, max_num_seqs) or self._loads(candidate_replicas, math.inf)
        ranked = self._table.rank(prefix, loads)
        if ranked:  # recorded before the replica has answered, because the very next call may have the same prefix
            self._table.record(ranked[0], prefix)
        by_id = {each.replica_id: each for each in candidate_replicas}
        return [[by_id[replica_id]] for replica_id in ranked]

    def _loads(self, replicas: list[RunningReplica], limit: float) -> dict[ReplicaID, int]:
        """The number of calls of each replica that has lately reported fewer than `limit`, and may take another."""
        return {
            replica.replica_id: load
            for replica in replicas
            if (load := self.replica_queue_len_cache.get(replica.replica_id)) is not None
            and load < min(limit, max(replica.max_ongoing_requests - RESERVED_CALLS, 1))
        }

    async def _probe_load(self, replica: RunningReplica) -> None:
        """Ask the replica for its load, and put the answer in Serve's cache."""
        try:
            async with asyncio.timeout(PROBE_SECONDS):
                load = await replica.get_queue_len(deadline_s=PROBE_SECONDS)
        except ActorDiedError:
            self.on_replica_actor_died(replica.replica_id)
        except (TimeoutError, RayError):
            self.on_replica_actor_unavailable(replica.replica_id)
        else:
            self.on_new_queue_len_info(replica.replica_id, load)
