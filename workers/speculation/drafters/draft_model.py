"""A smaller model with the same vocabulary drafts by decoding. It does not run in a step without drafts."""

from dataclasses import replace

import torch
from torch import Tensor

from vattn.kvmem.arena import Arena
from vattn.workers.attention.step import StepAttention
from vattn.workers.execution.loader import Model, load_model
from vattn.workers.speculation.drafters.base import Drafter, Drafting


class DraftModelDrafter(Drafter):
    _model: Model

    def load(self, target: Model, arena: Arena | None) -> None:
        self._model = load_model(replace(self.config, quantization=None), self.shard, arena)

    def unload(self) -> None:
        vars(self).pop("_model", None)

    def propose(self, step: Drafting) -> Tensor:
        """One more pass computes the last draft, so that no K and V are missing if all the drafts are accepted."""
        token_ids, drafts = step.last_tokens, list[Tensor]()
        for nth in range(step.num_drafts):
            hidden = self._model.forward(token_ids, step.attention(nth))
            drafts.append(step.choose(self._model.vocabulary.logits(hidden), nth, None))
            token_ids = torch.where(nth < step.wanted, drafts[-1], token_ids)
        self._model.forward(token_ids, step.attention(step.num_drafts))
        return torch.stack(drafts, 1)

    def catch_up(self, token_ids: Tensor, attention: StepAttention) -> None:
        self._model.forward(token_ids, attention)
