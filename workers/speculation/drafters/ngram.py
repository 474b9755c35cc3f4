"""Prompt lookup: finds an earlier occurrence of a request's last tokens, and drafts what followed it."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vattn.workers.shard import Shard
from vattn.workers.spec.worker_config import WorkerConfig
from vattn.workers.speculation.drafters.base import Drafter, Drafting, Verified
from vattn.workers.transfer import Ints, upload

MAX_SEARCHED_TOKENS = 16384


class NgramDrafter(Drafter):
    def __init__(self, config: WorkerConfig, shard: Shard, slots: int, device: torch.device) -> None:
        super().__init__(config, shard, slots, device)
        self._size = min(config.max_model_len, MAX_SEARCHED_TOKENS)
        # By reqId, a ring of its last tokens: each is at its position modulo the size.
        self._tokens = torch.zeros(slots + 1, self._size, dtype=torch.int32, device=device)

    def admit(self, req_id: int, token_ids: Ints) -> None:
        ring = np.roll(token_ids[-self._size :], max(len(token_ids) - self._size, 0))
        self._tokens[req_id, : len(ring)] = upload(self._tokens.device, ring)[0]

    def observe(self, step: Verified) -> None:
        nth = torch.arange(step.new_tokens.shape[1], device=self._tokens.device)
        req_ids = torch.where(nth < step.num_new_tokens[:, None], step.req_ids[:, None], -1)
        self._tokens[req_ids, (step.new_positions[:, None] + nth) % self._size] = step.new_tokens

    def propose(self, step: Drafting) -> Tensor:
        """The longest match wins, and then the latest. With none, it repeats the last token."""
        size, device, longest = self._size, self._tokens.device, self.speculation.longest_ngram
        distances = torch.arange(size, device=device)
        positions = step.positions[:, None] - distances
        newest_first = self._tokens[step.req_ids[:, None], positions % size].masked_fill(positions < 0, -1)
        # ngrams[:, d] are the tokens up to the one that lies d before the last, again with the newest first.
        ngrams = F.pad(newest_first, (0, longest - 1), value=-1).unfold(1, longest, 1)
        is_equal = (ngrams[:, 1:] == ngrams[:, :1]) & (ngrams[:, :1] >= 0)
        matches = is_equal[:, :, 0]
        lengths = matches.int()
        for n in range(1, longest):
            matches = matches & is_equal[:, :, n]
            lengths += matches
        distance = 1 + (lengths * size - distances[1:]).argmax(1, keepdim=True)
        # Drafts that would run past the last token go round again, which continues a short cycle.
        nth = torch.arange(step.num_drafts, device=device)
        return newest_first.gather(1, distance - 1 - nth % distance).long()
