"""Carries the residual stream from each rank of a stage to the same rank of the next stage.

A link is a process group of two ranks, which torch's registry does not know. So the default group remains the stage's
tensor-parallel ranks, and every collective in the layers is the same as without stages.
"""

import datetime
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.distributed_c10d import GroupName

SENDER, RECEIVER = 0, 1  # the ranks of a link
TAG = 0


@dataclass(frozen=True)
class Links:
    """On a GPU, a transfer returns once it is queued, and the current stream waits for it.

    So a GPU never runs the kernels of two NCCL communicators at once, which could deadlock, and the next step may
    overwrite what was sent. Transfers are never captured in a CUDA graph.
    """

    previous: Any = None  # a ProcessGroupNCCL or ProcessGroupGloo; None on the first stage
    following: Any = None  # None on the last stage

    def receive(self, out: Tensor) -> None:
        if self.previous is not None:
            self.previous.recv([out], SENDER, TAG).wait()

    def send(self, residual: Tensor) -> None:
        if self.following is not None:
            self.following.send([residual], RECEIVER, TAG).wait()


def open_links(
    store: Store, stage: int, stages: int, rank: int, device: torch.device, timeout: datetime.timedelta
) -> Links:
    """Every rank of every stage calls this. `rank` counts within the stage."""

    def link(sending_stage: int, role: int) -> Any:
        own_store = PrefixStore(name := f"link-{sending_stage}-{rank}", store)
        if device.type == "cpu":
            return dist.ProcessGroupGloo(own_store, role, 2, timeout)
        options = dist.ProcessGroupNCCL.Options()
        options._timeout, options.global_ranks_in_group = timeout, [SENDER, RECEIVER]
        options.group_name = GroupName(name)
        return dist.ProcessGroupNCCL(own_store, role, 2, options)

    links = Links(link(stage - 1, RECEIVER) if stage else None, link(stage, SENDER) if stage < stages - 1 else None)
    # NCCL connects and takes its buffers at the first transfer, which should not be that of a request.
    links.receive(probe := torch.zeros(1, device=device))
    links.send(probe)
    probe.item()
    return links
