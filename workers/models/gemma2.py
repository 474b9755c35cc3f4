"""Gemma 2: Gemma 3 without the norms of Q and K, and with capped attention scores. `Vocabulary` caps its logits."""

from torch import Tensor

from vattn.workers.attention.backend import Scores
from vattn.workers.attention.latent import Qkv
from vattn.workers.attention.step import StepAttention
from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.projections import split_by_head
from vattn.workers.models.gemma3 import Gemma3


class Gemma2(Gemma3):
    qk_norm = False

    def __init__(self, context: LayerContext) -> None:
        super().__init__(context)
        config = context.config
        self._scores = Scores(softcap=config.settings["attn_logit_softcapping"]) if config.adjusts_scores else None
        # Attention always divides its scores by sqrt(head_dim). Scaling Q makes up for the 27B model's own divisor.
        self._q_scale = (config.head_dim / config.attention_scalar) ** 0.5
        self._q_width = len(split_by_head(context, config.heads).part)

    def attend(self, attention: StepAttention, layer: int, qkv: Qkv) -> Tensor:
        assert isinstance(qkv, Tensor)  # Its heads have no norms.
        if self._q_scale != 1:
            qkv[:, : self._q_width] *= self._q_scale
        return attention(layer, qkv, self._scores)
