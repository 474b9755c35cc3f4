"""A process that is one rank of an engine. Ray runs it as an actor, and `main` as a plain subprocess."""

import datetime
import gc
import os
import socket
import sys
import tempfile
import threading
import traceback
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from vattn.kvmem.kept.keeper import KeeperAddress
from vattn.kvmem.serial import SerialThread
from vattn.workers.execution.worker import Worker, open_device
from vattn.workers.pipeline.links import open_links
from vattn.workers.pipeline.speculative_worker import open_stage
from vattn.workers.shard import Shard
from vattn.workers.spec.errors import ConfigError
from vattn.workers.spec.worker_config import WorkerConfig, WorkerInfo
from vattn.workers.speculation.worker import open_worker
from vattn.workers.transport.service import StepServer
from vattn.workers.transport.symmetric_memory import open_symmetric_all_reduce

LOOPBACK = "127.0.0.1"
# The driver decides when a rank has been silent for too long, and another rank may take long to download.
COLLECTIVE_TIMEOUT = datetime.timedelta(hours=6)


@dataclass(frozen=True)
class Placement:
    """Where a rank runs."""

    host: str  # the address that it listens on
    gpus: tuple[str, ...] = ()  # the GPUs of all ranks on its node; NCCL connects only those that are visible
    gpu: int | None = None  # its own GPU, as an index into the visible ones
    ranks_on_device: int = 1
    # For a rank on a CPU. The driver reads it, so it is the user's OMP_NUM_THREADS and not the one that Ray sets.
    threads: int = field(
        default_factory=lambda: int(n) if (n := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() else 0
    )
    keeper: KeeperAddress | None = None  # what holds its pages for its successor


class RankProcess:
    def __init__(self) -> None:
        os.dup2(2, 1)  # what libraries print must not land among the driver's results

    def open_rendezvous(self, host: str) -> tuple[str, int]:
        """On rank 0, open the store where the ranks meet. Left to itself, torch would listen on every interface."""
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        self._store = _open_store(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return host, port

    def start(
        self, config: WorkerConfig, rank: int, placements: list[Placement], rendezvous: tuple[str, int], secret: str
    ) -> tuple[WorkerInfo, str]:
        """Load the model. Returns what the worker can hold, and the address of its step stream."""
        placement = placements[rank]
        if placement.gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(placement.gpus)
        if placement.gpu is not None:
            config = replace(config, device=f"cuda:{placement.gpu}")
        stages = config.pipeline_parallel_size
        size = len(placements) // stages  # A stage's ranks are consecutive.
        stage, thread = rank // size, SerialThread("vattn-worker")

        def load() -> Worker:
            device = open_device(config.device)
            if device.type == "cpu":
                torch.set_num_threads(placement.threads or max(_cores() // placement.ranks_on_device, 1))
            shard = Shard(rank % size, size, placement.ranks_on_device, stage=stage)
            if len(placements) > 1:
                _choose_network(rank, placement, device)
                store = _open_store(*rendezvous)
            if size > 1:
                _join_group(shard, device, PrefixStore(f"stage-{stage}", store) if stages > 1 else store)
            if not config.disable_custom_all_reduce:
                gpus = [(each.host, each.gpu) for each in placements[stage * size :][:size]]
                small_all_reduce = open_symmetric_all_reduce(gpus, getattr(torch, config.dtype), device)
                shard = replace(shard, small_all_reduce=small_all_reduce)
            if stages == 1:
                return open_worker(config, shard, placement.keeper)
            links = open_links(store, stage, stages, shard.rank, device, COLLECTIVE_TIMEOUT)
            return open_stage(config, shard, links)

        worker = thread.submit(load).result()
        worker.kv_transfers.host = None if placement.host == LOOPBACK else placement.host
        self._server = StepServer(worker.launch, thread, placement.host, secret)
        return worker.info, self._server.address


def _cores() -> int:
    return min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)


def _open_store(host: str, port: int, **options: Any) -> TCPStore:
    """Open the store without the warning that torch's C++ code prints for each address that has no host name."""
    with tempfile.TemporaryFile() as written, open(os.dup(2), "wb") as stderr:
        os.dup2(written.fileno(), 2)
        try:
            return TCPStore(host, port, **options)
        finally:
            os.dup2(stderr.fileno(), 2)
            written.seek(0)
            stderr.writelines(line for line in written if b"hostname of the client socket" not in line)


def _choose_network(rank: int, placement: Placement, device: torch.device) -> None:
    interfaces = [name for name, all in psutil.net_if_addrs().items() if any(a.address == placement.host for a in all)]
    if interfaces:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interfaces[0])
    if placement.host == LOOPBACK:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if device.type == "cuda" and placement.ranks_on_device > 1:
        # NCCL refuses two ranks on one GPU of one host, so each claims to be on a host of its own.
        os.environ.update(NCCL_HOSTID=f"vattn-rank-{rank}", NCCL_IB_DISABLE="1")


def _join_group(shard: Shard, device: torch.device, store: Store) -> None:
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=store,
        rank=shard.rank,
        world_size=shard.size,
        timeout=COLLECTIVE_TIMEOUT,
    )


def picklable_error(error: BaseException) -> Exception:
    """A rank's error in a form that the driver can unpickle and show."""
    return error if isinstance(error, ConfigError) else RuntimeError(f"{type(error).__name__}: {error}")


def _serve_driver(driver: Connection) -> None:
    """Answer the driver's calls, and end the moment that it is gone, even in the middle of one."""
    rank = RankProcess()

    def answer(method: str, arguments: tuple[object, ...]) -> None:
        try:
            driver.send(getattr(rank, method)(*arguments))
        except Exception as error:
            shown = picklable_error(error)
            shown.add_note(traceback.format_exc())
            driver.send(shown)

    try:
        while True:
            threading.Thread(target=answer, args=driver.recv(), daemon=True).start()
    except (EOFError, OSError):
        os._exit(0)


def main() -> None:
    """The process has imported with the garbage collector off, which is quicker. No later collection walks that."""
    gc.freeze()
    gc.enable()
    _serve_driver(Connection(int(sys.argv[1])))
