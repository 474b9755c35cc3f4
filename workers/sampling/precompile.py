"""Compiles the sampler's kernels while the model loads and runs its first steps. That is seconds of a first start."""

import contextlib
from collections.abc import Iterator

import torch

from vattn.kvmem.geometry import round_up
from vattn.kvmem.serial import SerialThread
from vattn.workers.kernels.dispatch import kernels_for
from vattn.workers.shard import Shard
from vattn.workers.spec.worker_config import WorkerConfig


@contextlib.contextmanager
def compiling_sampler(config: WorkerConfig, shard: Shard, device: torch.device) -> Iterator[None]:
    """Launches them on other threads during the block. An error is left for the warm-up to meet again."""

    def launch(is_random: bool) -> None:
        torch.cuda.set_device(device)
        kernels, size, ones = kernels_for(device), config.model.vocab_size, torch.ones(1, device=device)
        logits = ones.new_zeros(1, round_up(size, shard.size), dtype=getattr(torch, config.dtype))[:, :size]
        if is_random:
            kernels.sample(logits, -ones, ones, ones, ones.new_zeros(1, 2, dtype=torch.int32))
        else:
            kernels.max_logit(logits)

    with contextlib.ExitStack() as stack:
        for is_random in (True, False) if device.type == "cuda" else ():
            stack.callback((thread := SerialThread("vattn-triton")).stop)
            thread.submit(launch, is_random)
        yield
