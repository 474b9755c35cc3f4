"""A smaller model with the same vocabulary drafts by decoding."""

from dataclasses import replace

import torch
from torch import Tensor

from vattn.kvmem.arena import Arena
from vattn.workers.execution.loader import Model, load_model
from vattn.workers.speculation.drafters.base import Drafter, Drafting, Verified


class DraftModelDrafter(Drafter):
    attends_in_observe = True
    _model: Model

    def load(self, target: Model, arena: Arena | None) -> None:
        self._model = load_model(replace(self.config, quantization=None), self.shard, arena)

    def unload(self) -> None:
        vars(self).pop("_model", None)

    def propose(self, step: Drafting) -> Tensor:
        tokens = [step.last_tokens]
        for nth in range(step.num_drafts):
            hidden = self._model.forward(tokens[-1], step.attention(nth))
            tokens.append(step.choose(self._model.vocabulary.logits(hidden), nth))
        return torch.stack(tokens[1:], 1)

    def observe(self, step: Verified) -> None:
        """It computes the target's tokens too, so that its K and V are complete wherever the target's are."""
        assert step.attention
        self._model.forward(step.token_ids, step.attention)
