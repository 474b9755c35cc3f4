"""The Ray actor. Ray places it and ends it; the steps do not go through Ray."""

import ray

from vattn.workers.host import WorkerHost


class WorkerActor(WorkerHost):
    def place(self) -> tuple[str, str, list[str]]:
        """Its node's id and address, and its GPU."""
        context = ray.get_runtime_context()
        return context.get_node_id(), ray.util.get_node_ip_address(), context.get_accelerator_ids().get("GPU", [])
