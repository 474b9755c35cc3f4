"""The Ray actor. Ray places it and ends it; the steps do not go through Ray."""

import os

import ray

from vattn.workers.transport.rank_process import RankProcess


class WorkerActor(RankProcess):
    def location(self) -> tuple[str, str, list[str], int]:
        """Its node's id and address, its GPU, and its process's id."""
        context = ray.get_runtime_context()
        gpus = context.get_accelerator_ids().get("GPU", [])
        return context.get_node_id(), ray.util.get_node_ip_address(), gpus, os.getpid()
