"""What a drafter is given and must do. A wrong draft costs time, but can never change the text."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from vattn.kvmem.arena import Arena
from vattn.workers.attention.latent import Qkv
from vattn.workers.attention.step import StepAttention
from vattn.workers.execution.loader import Model
from vattn.workers.shard import Shard
from vattn.workers.spec.worker_config import WorkerConfig
from vattn.workers.transfer import Ints


class Drafting(NamedTuple):
    """The requests that want drafts. Rows of padding have the reqId -1."""

    req_ids: Tensor
    last_tokens: Tensor  # no model has computed these yet
    positions: Tensor  # of those
    num_drafts: int  # how many to make for each
    wanted: Tensor  # how many of those each one uses. In any further passes it stays at the position of the last.
    attention: Callable[[int], StepAttention]  # for the nth pass of the drafter's own layers
    # Samples the nth drafts from logits, with the noise that the target will use. The last argument has each column's
    # token id, or is None if the logits are over the target's vocabulary.
    choose: Callable[[Tensor, int, Tensor | None], Tensor]


class Verified(NamedTuple):
    """A step that the target has computed, prefills and rejected drafts included."""

    token_ids: Tensor  # from here on, for each token
    next_token_ids: Tensor  # from the prompt, or as sampled
    hidden: Tensor  # the target's last hidden states
    residuals: Tensor  # [tokens, layers, hidden_size]: the inputs of `Speculation.tapped_layers`
    write_cache: Callable[[Qkv], None]  # writes K and V of the drafter's first layer, from a qkv that needs no Q
    req_ids: Tensor  # from here on, for each request
    last_rows: Tensor  # the index of its last token that stays
    new_tokens: Tensor  # [requests, 1 + max_drafts], of which the first `num_new_tokens` count
    num_new_tokens: Tensor
    new_positions: Tensor  # of the first new token


class Drafter(ABC):
    """`propose`, `observe` and `catch_up` run in CUDA graphs. They must not wait for the device, and ranks must agree.

    A table by reqId needs a spare last row, for the padding.
    """

    def __init__(self, config: WorkerConfig, shard: Shard, slots: int, device: torch.device) -> None:
        assert config.speculative_config
        self.speculation, self.shard = config.speculative_config, replace(shard, layers=None)  # It is in one stage.
        self.config = replace(config, model=self.speculation.model or config.model)  # for its own layers

    def load(self, target: Model, arena: Arena | None) -> None:  # noqa: B027
        """Load its weights, at start-up and again on waking."""

    def unload(self) -> None:  # noqa: B027
        """Drop its weights, and the target's."""

    def admit(self, req_id: int, token_ids: Ints) -> None:  # noqa: B027
        """A request starts with these tokens. `observe` will not see those that the prefix cache had."""

    @abstractmethod
    def propose(self, step: Drafting) -> Tensor:
        """[requests, num_drafts] token ids."""

    def observe(self, step: Verified) -> None:  # noqa: B027
        """Called at every step, with drafts or without."""

    def catch_up(self, token_ids: Tensor, attention: StepAttention) -> None:  # noqa: B027
        """With `Speculation.catches_up`: compute K and V for tokens that `propose` has not had."""
