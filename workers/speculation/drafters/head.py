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
from vattn.workers.speculation.kernels.dispatch import speculation_kernels_for

EMBEDDING = "model.embed_tokens.weight"
Embed = Callable[[Tensor], Tensor]


class Head(Protocol):
    @property
    def token_ids(self) -> Tensor | None:
        """The token of each column of its logits, or None if those are over the target's vocabulary."""

    def target_states(self, step: Verified) -> Tensor: ...

    def keys_and_values(self, next_token_ids: Tensor, hidden: Tensor) -> Qkv:
        """What `forward` would give to attention. It may leave out the queries."""

    def forward(self, next_token_ids: Tensor, hidden: Tensor, attention: StepAttention) -> tuple[Tensor, Tensor]:
        """The hidden states for the next pass, and the logits. It may overwrite `hidden`."""


class HeadDrafter(Drafter):
    _head: Head

    def __init__(self, config: WorkerConfig, shard: Shard, slots: int, device: torch.device) -> None:
        super().__init__(config, shard, slots, device)
        self._target_config, self._kernels = config, speculation_kernels_for(device)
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
        self._kernels.copy_rows(states, self._last, step.last_rows, step.req_ids)
        step.write_cache(self._head.keys_and_values(step.next_token_ids, states))

    def propose(self, step: Drafting) -> Tensor:
        """The first pass is at the last position that `observe` has seen, and writes the same K and V again."""
        hidden, tokens = self._last.new_empty(len(step.req_ids), self._last.shape[1]), [step.last_tokens]
        self._kernels.copy_rows(self._last, hidden, source_rows=step.req_ids)
        for nth in range(step.num_drafts):
            hidden, logits = self._head.forward(tokens[-1], hidden, step.attention(nth))
            tokens.append(step.choose(logits, nth, self._head.token_ids))
        return torch.stack(tokens[1:], 1)
