"""Mistral 3's text model. In Mistral Small 3.x it is Mistral. Ministral 3 also scales its queries by their position."""

from collections.abc import Callable

from torch import Tensor

from vattn.workers.attention.latent import Qkv
from vattn.workers.attention.step import StepAttention
from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.projections import split_by_head
from vattn.workers.models.llama import Llama


class Mistral3(Llama):
    def __init__(self, context: LayerContext) -> None:
        super().__init__(context)
        self._rope = context.config.ropes[0]
        self._q_width = len(split_by_head(context, context.config.heads).part)

    def attend_with(self, attention: StepAttention) -> Callable[[int, Qkv], Tensor]:
        if not (beta := self._rope.get("llama_4_scaling_beta")):
            return attention
        # Queries grow with the number of original contexts before them, which keeps attention sharp in a long prompt.
        contexts = attention.inputs.positions // self._rope["original_max_position_embeddings"]
        scales = 1 + beta * contexts.float().log1p()[:, None]

        def attend(layer: int, qkv: Qkv) -> Tensor:
            assert isinstance(qkv, Tensor)
            qkv[:, : self._q_width].mul_(scales)
            return attention(layer, qkv)

        return attend
