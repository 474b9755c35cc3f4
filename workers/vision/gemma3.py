"""Gemma 3's tower: SigLIP on the whole image, resized to a square, and a projector that averages its patches."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import AutoModel
from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

from vattn.protos.worker_pb2 import Image
from vattn.workers.layers.context import LayerContext
from vattn.workers.vision.tower import Tower, declare_module


class Gemma3Tower(Tower):
    def __init__(self, context: LayerContext) -> None:
        super().__init__(context)
        self.config.vision_config.vision_use_head = False  # Gemma reads the patches, and not SigLIP's pooled output.
        with torch.device("meta"):
            self._encoder = AutoModel.from_config(self.config.vision_config)
            self._projector = Gemma3MultiModalProjector(self.config)
        declare_module(context, self._encoder, "vision_tower")
        declare_module(context, self._projector, "multi_modal_projector")
        self.max_image_tokens = self.config.mm_tokens_per_image

    def forward(self, pixels: Tensor, images: Sequence[Image]) -> Tensor:
        features: Tensor = self._projector(self._encoder(pixel_values=pixels).last_hidden_state)
        return features.flatten(0, 1)[None]

    def blank_image(self, tokens: int) -> Image:
        side = self.config.vision_config.image_size
        return Image(pixels=bytes(-(-tokens // self.max_image_tokens) * 3 * side**2), side=side)
