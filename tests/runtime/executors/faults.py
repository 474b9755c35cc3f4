"""Attention back ends, as a way into a rank's process. Rank 1 is the odd one."""

import os
import signal
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

from vattn.kvmem.backends.host import HostBackend
from vattn.kvmem.pool import MARGIN
from vattn.workers.attention.sdpa import TorchSdpa
from vattn.workers.execution import worker
from vattn.workers.execution.kv_cache import CPU_SHARE
from vattn.workers.kernels.capabilities import HOPPER_KERNELS
from vattn.workers.spec.errors import KernelBuildError

# Prompt lengths at which `Faulty` misbehaves.
RAISES, HANGS = 101, 102
POOR_CEILING, POOR_FREE = 1 << 30, 64 << 10


class Faulty(TorchSdpa):
    def attend(self, q, keys, values, spans):
        if dist.get_rank() == 1 and spans.max_queries == RAISES:
            raise ArithmeticError("a bad kernel")
        if dist.get_rank() == 1 and spans.max_queries == HANGS:
            threading.Event().wait()
        return super().attend(q, keys, values, spans)


class DoesNotBuild(TorchSdpa):
    """Like the real back ends, it has another tile with Hopper's kernels than without."""

    @property
    def tile(self):
        if not HOPPER_KERNELS.get():
            return 8
        if dist.get_rank() == 1:
            raise KernelBuildError("prefill.cu did not compile")
        dist.barrier()  # rank 1 never comes
        return 32


class Scripted(TorchSdpa):
    """Each new worker takes the next word from a file, and misbehaves so: as it loads, or at a prompt of RAISES."""

    def __init__(self):
        script = Path(os.environ["VATTN_TEST_SCRIPT"])
        self._fault, _, rest = script.read_text().partition(" ")
        script.write_text(rest)
        if self._fault == "freeze":
            os.kill(os.getpid(), signal.SIGSTOP)

    def attend(self, q, keys, values, spans):
        if spans.max_queries == RAISES and self._fault == "hang":
            threading.Event().wait()
        if spans.max_queries == RAISES and self._fault == "error":  # on a GPU it comes later, and ruins the context
            q[torch.tensor([1 << 30], device=q.device)]
        return super().attend(q, keys, values, spans)


class SlowOnDemand(TorchSdpa):
    """Each layer takes a while for as long as a file exists."""

    def attend(self, q, keys, values, spans):
        if os.path.exists(os.environ["VATTN_TEST_SLOW"]):
            time.sleep(0.025)
        return super().attend(q, keys, values, spans)


class StopsInLongPrompts(TorchSdpa):
    """On a node that has the variable, and once its file exists, it never ends a chunk past a prompt's 96th token."""

    def attend(self, q, keys, values, spans):
        if os.path.exists(os.environ.get("VATTN_TEST_STOP", "")) and spans.max_length > 96:
            threading.Event().wait()
        return super().attend(q, keys, values, spans)


class FailsToLoad(TorchSdpa):
    def __init__(self):
        if dist.get_rank() == 1:
            raise OSError("a bad disk")
        threading.Event().wait()


class DiesLoading(TorchSdpa):
    def __init__(self):
        if dist.get_rank() == 1:
            os._exit(1)
        threading.Event().wait()


class NeverLoads(TorchSdpa):
    def __init__(self):
        print("loading", flush=True)
        threading.Event().wait()


class SlowToWake(Faulty):
    def __init__(self):
        load, loads = worker.load_model, []

        def slowly(*arguments):
            time.sleep(6 * len(loads))
            loads.append(None)
            return load(*arguments)

        worker.load_model = slowly


class Poor(TorchSdpa):
    """Its device is smaller, and a neighbour holds nearly all of it."""

    def __init__(self):
        def memory(backend):
            return MARGIN + POOR_FREE - os.fstat(backend.fd).st_blocks * 512, int(POOR_CEILING / CPU_SHARE)

        HostBackend.memory = memory if dist.get_rank() == 1 else lambda _: (1 << 40, 1 << 40)
