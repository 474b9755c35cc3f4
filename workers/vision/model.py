"""A language model with its vision tower."""

import pkgutil
from collections.abc import Callable
from typing import Any

from torch import Tensor

from vattn.workers.attention.step import StepAttention
from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.image_features import ImageFeatures
from vattn.workers.vision.tower import Tower

# By `Family.vision`. They are named, and not imported, because transformers' models take seconds to import.
TOWERS = {
    "smolvlm": "smolvlm:SmolVlmTower",
    "qwen": "qwen:QwenTower",
    "gemma3": "gemma3:Gemma3Tower",
    "gemma4": "gemma4:Gemma4Tower",
}


class VisionLanguageModel:
    def __init__(self, family: Callable[[LayerContext], Any], context: LayerContext) -> None:
        assert context.config.vision
        self._language_model = family(context)
        self.vocabulary = self._language_model.vocabulary
        self.tower: Tower = pkgutil.resolve_name(f"vattn.workers.vision.{TOWERS[context.config.vision.kind]}")(context)

    def forward(self, token_ids: Tensor, attention: StepAttention, images: ImageFeatures | None = None) -> Tensor:
        hidden: Tensor = self._language_model.forward(token_ids, attention, images)
        return hidden
