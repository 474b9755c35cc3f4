"""The device's tensors that outlive a phase. CUDA graphs hold their addresses, so none is ever replaced."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from vattn.workers.spec.worker_config import WorkerConfig


class Outcomes(NamedTuple):
    """The columns of `Buffers.outcomes`."""

    num_new_tokens: Tensor  # the request's accepted drafts and one more, or 0 if it does not sample
    is_finite: Tensor  # 1 if the logits of all those tokens were
    new_tokens: Tensor  # [requests, 1 + max_drafts]: those tokens, and then zeros

    @classmethod
    def of(cls, table: Tensor) -> Self:
        return cls(table[:, 0], table[:, 1], table[:, 2:])


class Buffers:
    def __init__(self, config: WorkerConfig, slots: int, rows: int, embedding: Tensor) -> None:
        """A step has at most `rows` tokens, padding included. `embedding` is the target's."""
        assert config.speculative_config
        # Some models, such as OPT-350m, have an embedding and a last hidden state narrower than their hidden_size.
        dtype, width, device = getattr(torch, config.dtype), embedding.shape[1], embedding.device
        self.max_drafts = config.speculative_config.max_drafts
        tapped_layers = len(config.speculative_config.tapped_layers)

        # By reqId, from step to step. Padding has the reqId -1, which indexes a spare last row.
        self.num_computed_tokens = torch.zeros(slots + 1, dtype=torch.int32, device=device)
        # The request's last token, and then its drafts.
        self.proposals = torch.zeros(slots + 1, 1 + self.max_drafts, dtype=torch.int64, device=device)

        # For each token of the current step.
        self.token_ids = torch.zeros(rows, dtype=torch.int64, device=device)
        self.positions = torch.zeros(rows, dtype=torch.int32, device=device)
        self.hidden = torch.zeros(rows, width, dtype=dtype, device=device)  # the target's last hidden state
        self.residuals = torch.zeros(rows, tapped_layers, width, dtype=dtype, device=device)  # see `Verified`
        self.sampled = torch.zeros(rows, dtype=torch.int64, device=device)
        self.max_logits = torch.zeros(rows, dtype=torch.float32, device=device)

        # For each request of the current step. It is one table, so that it reaches the host in one copy.
        self.outcomes = torch.zeros(rows, 3 + self.max_drafts, dtype=torch.int32, device=device)  # see `Outcomes`
