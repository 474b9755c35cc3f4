"""The tower of Qwen3-VL and Qwen3.5. It takes an image of any size as patches, and merges four into a token."""

import functools
import math
from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel

from vattn.protos.worker_pb2 import Image
from vattn.workers.layers.context import LayerContext
from vattn.workers.spec.errors import ConfigError
from vattn.workers.vision.tower import Tower, declare_module


class QwenTower(Tower):
    def __init__(self, context: LayerContext) -> None:
        super().__init__(context)
        self._shape = shape = self.config.vision_config
        with torch.device("meta"):
            self._encoder = AutoModel.from_config(shape)
        if len(getattr(self._encoder, "deepstack_visual_indexes", ())) >= context.config.layers:
            raise ConfigError(f"{context.config.name} must have more layers than deepstack_visual_indexes.")
        declare_module(context, self._encoder, "visual")
        self._encoder.patch_embed.forward = functools.partial(_embed_patches, self._encoder.patch_embed.proj)
        default_section = (11, 11, 10) if self.config.model_type.startswith("qwen3_5") else (24, 20, 20)
        self.mrope_section = context.config.ropes[0].get("mrope_section") or default_section
        self.max_image_tokens = (
            self.processor.size["longest_edge"] // (shape.patch_size * shape.spatial_merge_size) ** 2
        )

    def forward(self, pixels: Tensor, images: Sequence[Image]) -> Tensor:
        # The tower was made for video, and takes a still image as equal frames.
        frames = pixels[:, :, None].expand(-1, -1, self._shape.temporal_patch_size, -1, -1).flatten(1)
        grids = torch.tensor([(1, image.rows, image.columns) for image in images], device=self.device)
        # Every layer reads these bounds on the host. If they were on the device, each would wait for the one before.
        bounds = torch.tensor([0, *accumulate(image.rows * image.columns for image in images)], dtype=torch.int32)
        out = self._encoder(frames, grid_thw=grids, cu_seqlens=bounds)
        return torch.stack([out.pooler_output, *(getattr(out, "deepstack_features", None) or ())])

    def blank_image(self, tokens: int) -> Image:
        across, side = (math.isqrt(tokens - 1) + 1) * self._shape.spatial_merge_size, self._shape.patch_size
        return Image(pixels=bytes(3 * (across * side) ** 2), side=side, rows=across, columns=across)

    def token_grid(self, image: Image) -> tuple[int, int]:
        return image.rows // self._shape.spatial_merge_size, image.columns // self._shape.spatial_merge_size


def _embed_patches(convolution: nn.Conv3d, patches: Tensor) -> Tensor:
    """The convolution's kernel is a whole patch, so it is a plain matmul, and needs no cuDNN plan for each size."""
    return F.linear(patches, convolution.weight.flatten(1), convolution.bias)
