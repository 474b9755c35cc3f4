"""Takes the sampler's place for a pooling model: it makes one vector of each prompt's hidden states."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from vattn.protos.worker_pb2 import Step
from vattn.workers.batch import Batch, RunningRequests
from vattn.workers.sampling.output import PooledRows, SamplerOutput
from vattn.workers.spec.model_config import ModelConfig
from vattn.workers.transfer import download, upload


class Pooler:
    """Cutting a vector to a request's dimensions, and its activation, are left to the front end."""

    def __init__(
        self, model: ModelConfig, slots: int, device: torch.device, head: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        """`head` turns a cross-encoder's vectors into its logits."""
        assert model.pooling
        self._type, self._device, self._head = model.pooling.pooling_type, device, head
        self.needs_every_token = self._type != "LAST"
        # By reqId: the sum of a prompt's hidden states so far, since a decoder computes a long one in chunks.
        self._sums = torch.zeros(slots if self._type == "MEAN" else 0, model.hidden_size, device=device)

    def update(self, step: Step) -> None:
        """Requests have no settings that a worker applies."""

    def sample(self, hidden: Tensor, batch: Batch, requests: RunningRequests, out: SamplerOutput) -> None:
        """`hidden` has the state of each row's last token, or of every token if `needs_every_token`."""
        rows = np.flatnonzero(batch.lengths == requests.admitted_lengths[batch.req_ids])
        if self._type == "MEAN":
            self._add_to_sums(hidden, batch)
        if not len(rows):
            return
        if self._type == "MEAN":
            req_ids, lengths = upload(self._device, batch.req_ids[rows], batch.lengths[rows])
            vectors = self._sums.index_select(0, req_ids) / lengths[:, None]
        else:
            (index,) = upload(self._device, batch.first_tokens[rows] if self._type == "CLS" else rows)
            vectors = hidden.index_select(0, index)
        out.pooled = PooledRows(rows, download((self._head(vectors) if self._head else vectors).float()))

    def _add_to_sums(self, hidden: Tensor, batch: Batch) -> None:
        req_ids = batch.req_ids
        beginning, of_tokens = upload(self._device, req_ids[batch.starts == 0], np.repeat(req_ids, batch.counts))
        self._sums.index_fill_(0, beginning.long(), 0)
        self._sums.index_add_(0, of_tokens, hidden[: len(of_tokens)].float())
