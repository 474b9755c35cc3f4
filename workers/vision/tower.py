"""What all vision towers share. They are transformers' modules, with our weights' memory. Each rank has a whole one."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from vattn.protos.worker_pb2 import Image
from vattn.workers.checkpoint.parameter import Parameter, whole
from vattn.workers.layers.context import LayerContext
from vattn.workers.spec.errors import ConfigError

MIN_BATCH_TOKENS = 2048  # Small images are encoded together, up to this many tokens or those of the largest image.
# cuDNN is left out, since it builds a plan for each new size of image.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# The parts of a weight's name that depend on the version of transformers.
OPTIONAL_PARTS = re.compile(r"^(model\.)?(language_model\.)?|(?<=vision_tower\.)vision_model\.")


class Tower(ABC):
    max_image_tokens: int  # of the largest image that the processor can give
    mrope_section: Sequence[int] = ()  # if the language model has multi-axis RoPE, each axis's share of the frequencies

    def __init__(self, context: LayerContext) -> None:
        assert context.config.vision
        self.config: Any = context.config.vision.transformers_config()
        self.config.vision_config._attn_implementation = "sdpa"
        self.processor = processor = context.config.vision.image_processor()
        self.device, self._dtype = context.weights.device, context.weights.dtype
        mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
        self._mean, self._std = (torch.tensor(each, device=self.device).view(-1, 1, 1) for each in (mean, std))
        self._scale = processor.rescale_factor if processor.do_rescale else 1.0

    @abstractmethod
    def forward(self, pixels: Tensor, images: Sequence[Image]) -> Tensor:
        """`pixels` has all the images' pieces, normalised. See `ImageFeatures.values` for the result."""

    @abstractmethod
    def blank_image(self, tokens: int) -> Image:
        """An image of at least that many tokens, for the warm-up."""

    def token_grid(self, image: Image) -> tuple[int, int]:
        """The rows and the columns of an image's tokens. Only multi-axis RoPE needs them."""
        raise NotImplementedError

    def encode(self, images: Sequence[Image]) -> Tensor:
        parts = [np.frombuffer(image.pixels, np.uint8) for image in images]
        host = torch.empty(sum(map(len, parts)), dtype=torch.uint8, pin_memory=self.device.type == "cuda")
        np.concatenate(parts, out=host.numpy())
        pixels = host.to(self.device, non_blocking=True).view(-1, 3, images[0].side, images[0].side)
        pixels = pixels.float().mul_(self._scale).sub_(self._mean).div_(self._std).to(self._dtype)
        with sdpa_kernel(ATTENTION_KERNELS):
            return self.forward(pixels, images)


def declare_module(context: LayerContext, module: Any, name: str) -> None:
    """Give a module that was built on the meta device its weights, which the checkpoint has under `name`."""
    checkpoint = context.weights.checkpoint
    stored = {OPTIONAL_PARTS.sub("", each): each for each in checkpoint or ()}
    persistent = module.state_dict(prefix=f"{name}.").keys()

    def stored_name(own_name: str) -> str:
        wanted = OPTIONAL_PARTS.sub("", own_name)
        if checkpoint and wanted not in stored:
            raise ConfigError(
                f"The checkpoint lacks the vision tower's weight {wanted}. To serve only text, pass "
                "--language-model-only."
            )
        return stored.get(wanted, wanted)

    for part in module.modules():
        for key, buffer in list(part.named_buffers(recurse=False)):
            setattr(part, key, torch.empty_like(buffer, device=context.weights.device))
        if next(part.buffers(recurse=False), None) is not None:
            module._init_weights(part)  # It computes buffers such as RoPE's frequencies.
    for own_name, buffer in module.named_buffers(prefix=name):
        if checkpoint and own_name in persistent:
            buffer.copy_(checkpoint.read_whole(stored_name(own_name)))
    for path, part in module.named_modules(prefix=name):
        for key, parameter in list(part.named_parameters(recurse=False)):
            source = whole(stored_name(f"{path}.{key}"), *parameter.shape)
            context.weights.aliases |= dict.fromkeys([f"{path}.{key}", f"model.{path}.{key}"], source.name)
            setattr(part, key, nn.Parameter(context.quant.declare_tensor(Parameter([source])), requires_grad=False))
    module.eval()
