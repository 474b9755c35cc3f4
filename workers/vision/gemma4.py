"""Gemma 4's tower. It takes an image in its own proportions as patches, and averages a square of them into a token."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import AutoModel
from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder

from vattn.protos.worker_pb2 import Image
from vattn.workers.layers.context import LayerContext
from vattn.workers.vision.tower import Tower, declare_module


class Gemma4Tower(Tower):
    def __init__(self, context: LayerContext) -> None:
        super().__init__(context)
        with torch.device("meta"):
            self._encoder = AutoModel.from_config(self.config.vision_config)
            self._embedder = Gemma4MultimodalEmbedder(self.config.vision_config, self.config.text_config)
        declare_module(context, self._encoder, "vision_tower")
        declare_module(context, self._embedder, "embed_vision")
        self.max_image_tokens = self.processor.max_soft_tokens

    def forward(self, pixels: Tensor, images: Sequence[Image]) -> Tensor:
        """Each image goes through by itself, so it needs no padding and no mask."""
        patches, states = pixels.permute(0, 2, 3, 1).flatten(1), []
        for image, own in zip(images, patches.split([each.rows * each.columns for each in images]), strict=True):
            order = torch.arange(len(own), device=self.device)
            positions = torch.stack([order % image.columns, order // image.columns], 1)
            states.append(self._encoder(pixel_values=own[None], pixel_position_ids=positions[None]).last_hidden_state)
        features: Tensor = self._embedder(torch.cat(states))
        return features[None]

    def blank_image(self, tokens: int) -> Image:
        """No batch takes more memory than its largest image, since they are encoded one after another."""
        shape, side = self.config.vision_config, self.config.vision_config.patch_size
        across = (math.isqrt(self.max_image_tokens - 1) + 1) * shape.pooling_kernel_size
        return Image(pixels=bytes(3 * (across * side) ** 2), side=side, rows=across, columns=across)
