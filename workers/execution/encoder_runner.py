"""The model runner for an encoder. A step has whole prompts, end to end with no padding, and there is no KV cache."""

import numpy as np
import torch
from torch import Tensor

from vattn.kvmem.geometry import Geometry
from vattn.workers.attention.bidirectional import BidirectionalAttention
from vattn.workers.batch import Batch
from vattn.workers.models.bert import Bert
from vattn.workers.spec.pooling.encoders import TOKEN_TYPE_BIT
from vattn.workers.spec.worker_config import WorkerConfig
from vattn.workers.transfer import upload


def geometry_without_cache(config: WorkerConfig, page_bytes: int) -> Geometry:
    """Its slots never get a page. They only give the running requests their reqIds."""
    return Geometry((), slots=config.max_num_seqs + 1, max_tokens=config.max_model_len, page_bytes=page_bytes)


class EncoderRunner:
    def __init__(self, model: Bert, device: torch.device) -> None:
        self.model: Bert | None = model  # None while the worker sleeps
        self._device = device

    def run(self, batch: Batch, every_token: bool = True) -> Tensor:
        """The hidden state of every token, or of each request's last."""
        assert self.model
        assert not batch.starts.any(), "an encoder cannot compute a prompt in chunks"
        starts = np.concatenate([[0], np.cumsum(batch.counts)])
        positions = np.arange(starts[-1]) - np.repeat(starts[:-1], batch.counts)
        types, ids = np.divmod(batch.token_ids, 1 << TOKEN_TYPE_BIT)
        token_ids, token_types, token_positions, cu_seqlens = upload(self._device, ids, types, positions, starts)
        attention = BidirectionalAttention(starts.tolist(), cu_seqlens, int(batch.counts.max()))
        hidden = self.model.forward(token_ids, token_types, token_positions, attention)
        return hidden if every_token else hidden[cu_seqlens[1:] - 1]

    def score(self, first_tokens: Tensor) -> Tensor:
        assert self.model
        return self.model.score(first_tokens)

    def warm_up(self, config: WorkerConfig) -> None:
        """Run the largest step once, so that a GPU that has no room for it fails at the start."""
        counts = np.full(-(-config.max_num_batched_tokens // config.max_model_len), config.max_model_len)
        self.run(Batch(np.arange(len(counts)), np.zeros_like(counts), counts, np.zeros(counts.sum(), int), 0))
