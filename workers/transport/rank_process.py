"""A process that is one rank of a group. Ray runs it as an actor, and `main` as a plain subprocess."""

import datetime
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
from torch._C._distributed_c10d import TCPStore

from vattn.kvmem.serial import SerialThread
from vattn.workers.execution.worker import Worker, open_device
from vattn.workers.shard import Shard
from vattn.workers.spec.errors import ConfigError
from vattn.workers.spec.worker_config import WorkerConfig, WorkerInfo
from vattn.workers.transport.service import StepServer

LOOPBACK = "127.0.0.1"
# The driver decides when a rank has been silent for too long, and another rank may take long to download.
COLLECTIVE_TIMEOUT = datetime.timedelta(hours=6)


@dataclass(frozen=True)
class Seat:
    """Where a rank runs."""

    host: str  # the address that it listens on
    gpus: tuple[str, ...] = ()  # its group's on its node, if they must be made visible: NCCL links only those
    gpu: int | None = None  # its own, as an index
    ranks_on_device: int = 1
    # On a CPU. Made on the driver, so that it follows the user's OMP_NUM_THREADS and not the one that Ray sets.
    threads: int = field(
        default_factory=lambda: int(n) if (n := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() else 0
    )


class WorkerHost:
    def __init__(self) -> None:
        os.dup2(2, 1)  # what libraries print must not land among the driver's results

    def open_rendezvous(self, host: str) -> tuple[str, int]:
        """On rank 0: where the ranks find each other. Left to itself, torch would listen on every interface."""
        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = listener.getsockname()[1]
        self._store = _open_store(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return host, port

    def start(
        self, config: WorkerConfig, rank: int, seats: list[Seat], rendezvous: tuple[str, int], secret: str
    ) -> tuple[WorkerInfo, str]:
        """Load the model. Returns what the worker can hold, and the address of its step stream."""
        seat = seats[rank]
        if seat.gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(seat.gpus)
        if seat.gpu is not None:
            config = replace(config, device=f"cuda:{seat.gpu}")
        shard, thread = Shard(rank, len(seats), seat.ranks_on_device), SerialThread("vattn-worker")

        def load() -> Worker:
            device = open_device(config.device)
            if device.type == "cpu":
                torch.set_num_threads(seat.threads or max(_cores() // seat.ranks_on_device, 1))
            if shard.size > 1:
                _join_group(shard, seat, device, rendezvous)
            return Worker(config, shard)

        worker = thread.submit(load).result()
        self._server = StepServer(worker.launch, thread, seat.host, secret)
        return worker.info, self._server.address


def _cores() -> int:
    return min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)


def _open_store(host: str, port: int, **options: Any) -> TCPStore:
    """Torch warns, from C++, of each address that has no name. Whatever else it writes is passed on."""
    with tempfile.TemporaryFile() as written, open(os.dup(2), "wb") as stderr:
        os.dup2(written.fileno(), 2)
        try:
            return TCPStore(host, port, **options)
        finally:
            os.dup2(stderr.fileno(), 2)
            written.seek(0)
            stderr.writelines(line for line in written if b"hostname of the client socket" not in line)


def _join_group(shard: Shard, seat: Seat, device: torch.device, rendezvous: tuple[str, int]) -> None:
    interfaces = [name for name, all in psutil.net_if_addrs().items() if any(a.address == seat.host for a in all)]
    if interfaces:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interfaces[0])
    if seat.host == LOOPBACK:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if device.type == "cuda" and shard.ranks_on_device > 1:
        # NCCL refuses two ranks on one GPU of one host, so each passes for a host of its own.
        os.environ.update(NCCL_HOSTID=f"vattn-rank-{shard.rank}", NCCL_IB_DISABLE="1")
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        store=_open_store(*rendezvous),
        rank=shard.rank,
        world_size=shard.size,
        timeout=COLLECTIVE_TIMEOUT,
    )


def portable(error: BaseException) -> Exception:
    """What the driver shows of a rank's error."""
    return error if isinstance(error, ConfigError) else RuntimeError(f"{type(error).__name__}: {error}")


def _obey(driver: Connection) -> None:
    """Answer the driver's calls, and end the moment that it is gone, even in the middle of one."""
    host = WorkerHost()

    def answer(method: str, arguments: tuple[object, ...]) -> None:
        try:
            driver.send(getattr(host, method)(*arguments))
        except Exception as error:
            shown = portable(error)
            shown.add_note(traceback.format_exc())
            driver.send(shown)

    try:
        while True:
            threading.Thread(target=answer, args=driver.recv(), daemon=True).start()
    except (EOFError, OSError):
        os._exit(0)


def main() -> None:
    _obey(Connection(int(sys.argv[1])))
