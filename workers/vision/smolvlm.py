"""The tower of SmolVLM and Idefics3: SigLIP on each square tile, and a connector that merges neighbouring patches."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

from vattn.protos.worker_pb2 import Image
from vattn.workers.layers.context import LayerContext
from vattn.workers.vision.tower import Tower, declare_module


class SmolVlmTower(Tower):
    def __init__(self, context: LayerContext) -> None:
        super().__init__(context)
        config, processor = self.config, self.processor
        with torch.device("meta"):
            self._encoder, self._connector = Idefics3VisionTransformer(config.vision_config), Idefics3Connector(config)
        declare_module(context, self._encoder, "vision_model")
        declare_module(context, self._connector, "connector")
        self._side = processor.max_image_size["longest_edge"]
        self._tile_tokens = (self._side // config.vision_config.patch_size // config.scale_factor) ** 2
        across = -(-processor.size["longest_edge"] // self._side) if processor.do_image_splitting else 0
        self.max_image_tokens = (across**2 + 1) * self._tile_tokens  # One more tile shows the whole image.

    def forward(self, pixels: Tensor, images: Sequence[Image]) -> Tensor:
        features: Tensor = self._connector(self._encoder(pixel_values=pixels).last_hidden_state)
        return features.flatten(0, 1)[None]

    def blank_image(self, tokens: int) -> Image:
        return Image(pixels=bytes(-(-tokens // self._tile_tokens) * 3 * self._side**2), side=self._side)
