"""What MTP and EAGLE have in common: a head of one layer that drafts from the target's hidden states.

At position i, the head takes the hidden state of token i and the embedding of token i + 1, and predicts token i + 2.
For the tokens that the target has computed, that state is the target's. After those, it is the head's own last output.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from vattn.kvmem.arena import Arena
from vattn.workers.attention.latent import Qkv
from vattn.workers.attention.step import StepAttention
from vattn.workers.execution.loader import Model, load_weights
from vattn.workers.layers.vocabulary import Vocabulary
from vattn.workers.shard import Shard
from vattn.workers.spec.worker_config import WorkerConfig
from vattn.workers.speculation.drafters.base import Drafter, Drafting, Verified

EMBEDDING = "model.embed_tokens.weight"
Embed = Callable[[Tensor], Tensor]


class Head(Protocol):
    def target_states(self, step: Verified) -> Tensor: ...

    def qkv(self, next_token_ids: Tensor, hidden: Tensor) -> Qkv:
        """What `forward` would give to attention."""

    def forward(self, next_token_ids: Tensor, hidden: Tensor, attention: StepAttention) -> Tensor: ...

    def logits(self, hidden: Tensor) -> Tensor:
        """Over the target's vocabulary."""


class HeadDrafter(Drafter):
    _head: Head

    def __init__(self, config: WorkerConfig, shard: Shard, slots: int, device: torch.device) -> None:
        super().__init__(config, shard, slots, device)
        self._target_config = config
        # By reqId: the target's state at the last computed position.
        self._last = torch.zeros(slots + 1, config.model.hidden_size, dtype=getattr(torch, config.dtype), device=device)

    def unload(self) -> None:
        vars(self).pop("_head", None)

    def _target_embedding(self, target: Model, arena: Arena | None) -> Embed:
        """The last of several pipeline stages has no embedding, so it loads a copy as the first stage would."""
        vocabulary = target.vocabulary
        if self._target_config.pipeline_parallel_size > 1:
            build = functools.partial(Vocabulary, embedding=EMBEDDING, head="lm_head.weight")
            first_stage = replace(self.shard, layers=range(1))
            vocabulary = load_weights(build, self._target_config, first_stage, arena, reads_all=False)
        assert isinstance(vocabulary, Vocabulary)
        return vocabulary.embed

    def observe(self, step: Verified) -> None:
        """With one layer, K and V need no attention and no MLP. So a head costs little in steps without drafts."""
        states = self._head.target_states(step)
        self._last[step.req_ids] = states[step.last_rows]
        step.write_cache(self._head.qkv(step.next_token_ids, states))

    def propose(self, step: Drafting) -> Tensor:
        """The first pass is at the last position that `observe` has seen, and writes the same K and V again."""
        hidden, tokens = self._last[step.req_ids], [step.last_tokens]
        for nth in range(step.num_drafts):
            hidden = self._head.forward(tokens[-1], hidden, step.attention(nth))
            tokens.append(step.choose(self._head.logits(hidden), nth))
        return torch.stack(tokens[1:], 1)
