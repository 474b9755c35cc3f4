"""The kernels' interface, and the choice of their implementation for a device. Only a GPU's loads Triton."""

import functools
from typing import Protocol

import torch
from torch import Tensor

from vattn.workers.layers.norm import Normed
from vattn.workers.speculation.buffers import Buffers
from vattn.workers.speculation.kernels import reference
from vattn.workers.speculation.kernels.operands import Accepted, AcceptInputs, DraftStarts


class SpeculationKernels(Protocol):
    """`reference` documents each function."""

    def resolve_tokens(
        self, buffers: Buffers, token_ids: Tensor, offsets: Tensor, req_ids: Tensor, positions: Tensor
    ) -> None: ...

    def start_drafts(self, buffers: Buffers, req_ids: Tensor, drafts: Tensor, lag: int, passes: int) -> DraftStarts: ...

    def lengthened(self, segments: Tensor, planned: Tensor, positions: Tensor, window: int | None) -> Tensor: ...

    def keys_at(self, keys: Tensor, least: Tensor, positions: Tensor, rows: Tensor | None, ahead: int) -> Tensor: ...

    def store_samples(self, buffers: Buffers, rows: Tensor, tokens: Tensor, max_logits: Tensor) -> None: ...

    def accept(self, buffers: Buffers, inputs: AcceptInputs[Tensor]) -> Accepted: ...

    def copy_rows(
        self, source: Tensor, target: Tensor, source_rows: Tensor | None = None, target_rows: Tensor | None = None
    ) -> Tensor: ...

    def join_norms(self, left: Normed, right: Normed) -> Tensor: ...


@functools.cache
def speculation_kernels_for(device: torch.device) -> SpeculationKernels:
    if device.type == "cuda":
        from vattn.workers.speculation.kernels import gpu

        return gpu
    return reference
