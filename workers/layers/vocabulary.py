"""The token embedding and the output head. Each rank holds their rows for a range of token ids."""

import logging

import torch.nn.functional as F
from torch import Tensor

from vattn.workers.checkpoint.parameter import Parameter, Source
from vattn.workers.kernels.dispatch import kernels_for
from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.quant.unquantized import matmul_with

log = logging.getLogger(__name__)

# Random layers soon make all of a prompt's tokens alike, and those would choose the same few experts. With an embedding
# that outweighs the layers' outputs, tokens spread over the experts as they do in a trained model. A tied one is left
# as it is, since it would make the logits as much larger.
DUMMY_MOE_EMBEDDING_SCALE = 1000


class Vocabulary:
    def __init__(self, context: LayerContext, embedding: str, head: str) -> None:
        """`embedding` and `head` are the two tensors' names in the checkpoint."""
        config, shard = context.config, context.shard
        self._shard, self._size = shard, config.vocab_size
        self._softcap = config.settings.get("final_logit_softcapping")
        self._rows = -(-config.vocab_size // shard.size)  # the same on every rank, so the last ones may have padding
        self._first_token = shard.rank * self._rows
        part = range(config.vocab_size)[self._first_token : self._first_token + self._rows]

        def parameter(name: str) -> Parameter:
            dummy_scale = DUMMY_MOE_EMBEDDING_SCALE if config.moe and name == embedding and not tied else 1
            source = Source(name, (config.vocab_size, config.hidden_size), part, dummy_scale=dummy_scale)
            return Parameter([source], padding=self._rows - len(part))

        tied, self._embeds = _tied_tensor(context, embedding, head), context.is_first_stage
        if not (self._embeds and context.is_last_stage):
            context.leave_to_other_stages(embedding, head)
            context.weights.aliases |= {embedding: tied, head: tied} if tied else {}
            self.embedding = context.weights.empty((0, config.hidden_size))  # The runner reads its dtype and width.
            if self._embeds:
                self.embedding = context.quant.declare_tensor(parameter(tied or embedding))
            elif context.is_last_stage:
                self._head = context.quant.declare_unquantized_matmul(parameter(tied or head))
        elif tied:
            self.embedding = context.quant.declare_tensor(parameter(tied))
            self._head = matmul_with(self.embedding)
            context.weights.aliases |= {embedding: tied, head: tied}
        else:
            self.embedding = context.quant.declare_tensor(parameter(embedding))
            self._head = context.quant.declare_unquantized_matmul(parameter(head))

    def embed(self, token_ids: Tensor) -> Tensor:
        """A pipeline stage after the first is given the residual stream in place of token ids, and starts from that."""
        if not self._embeds:
            return token_ids
        if self._shard.size == 1:
            return F.embedding(token_ids, self.embedding)
        local = token_ids - self._first_token
        clamped = local.clamp(0, self._rows - 1)
        return self._shard.all_reduce(F.embedding(clamped, self.embedding) * (clamped == local)[:, None])

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._head(hidden)
        if self._softcap:
            kernels_for(logits.device).cap_logits(logits, self._softcap)
        return self._shard.join_columns(logits)[:, : self._size]


def _tied_tensor(context: LayerContext, embedding: str, head: str) -> str | None:
    """The name of the tensor that serves as both the embedding and the head, or None if they are two.

    As in transformers, a tied model may store its tensor under either name or both, and two that differ are not tied.
    """
    checkpoint = context.weights.checkpoint
    if context.config.pooling:  # It never uses its head, and most such checkpoints have none.
        return embedding
    if not context.config.tied_embeddings:
        return None
    if checkpoint is None or head not in checkpoint:
        return embedding
    if embedding not in checkpoint or checkpoint.are_copies(embedding, head):
        return head
    if context.shard.rank == 0 and context.is_first_stage:
        log.warning(
            "The config of %s has tie_word_embeddings, but its %s differs from its embedding. Both are used as stored.",
            context.config.name,
            head,
        )
    return None
