"""What a language model reads of the images in a step."""

from typing import NamedTuple

from torch import Tensor


class ImageFeatures(NamedTuple):
    rows: Tensor  # [image tokens]: where they are among the step's tokens
    # [levels, image tokens, hidden_size]. The first level takes the place of the tokens' embeddings. Qwen3-VL has more
    # (DeepStack), and level n + 1 is added to the output of layer n.
    values: Tensor

    def replace_embeddings(self, embeddings: Tensor) -> None:
        embeddings[self.rows] = self.values[0]

    def add_after_layer(self, layer: int, residual: Tensor) -> None:
        if layer + 1 < len(self.values):
            residual[self.rows] += self.values[layer + 1]
