"""For each kind of vision tower: how transformers' processor cuts up an image, and the tokens that stand for it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from vattn.runtime.scheduling.images import ResizedImage
from vattn.workers.spec.vision import VisionConfig

Encode = Callable[[str], list[int]]


class Layout(ABC):
    def __init__(self, vision: VisionConfig) -> None:
        self._config: Any = vision.transformers_config()
        self._processor = vision.image_processor()
        self.image_token_id: int = self._config.image_token_id  # The image's features take the places of these.
        self.placeholder_id = self.image_token_id  # A chat template writes one for each image.

    @abstractmethod
    def resize(self, image: Image.Image) -> tuple[np.ndarray, int, int]:
        """The pieces, [pieces, 3, side, side], with values from 0 to 255, and their rows and columns."""

    @abstractmethod
    def tokens(self, image: ResizedImage, encode: Encode) -> list[int]:
        """What replaces the image's one token in the prompt."""

    def check(self) -> None:
        """Raise if the processor's settings are wrong. It looks at most of them only when it runs."""
        normalised = self._processor([blank := Image.new("RGB", (64, 64))], do_convert_rgb=False)["pixel_values"]
        if not np.isfinite(np.asarray(normalised, np.float32)).all():
            raise ValueError("Its image_mean, image_std and rescale_factor give no finite pixels.")
        self.resize(blank)

    def spaced(self, prompt: str) -> str:
        """The prompt with any white space that belongs around images. That may join the text's own in a token."""
        return prompt

    def _process(self, image: Image.Image, **options: object) -> Any:
        """The worker normalises the pixels. Until then they are bytes, which take a quarter of the memory."""
        return self._processor([image], do_rescale=False, do_normalize=False, do_convert_rgb=False, **options)


class SmolVlmLayout(Layout):
    """Square tiles, row by row, and then one more that shows the whole image."""

    def resize(self, image: Image.Image) -> tuple[np.ndarray, int, int]:
        out = self._process(image, do_pad=False, return_row_col_info=True)
        return np.stack(out["pixel_values"][0]), out["rows"][0][0], out["cols"][0][0]

    def tokens(self, image: ResizedImage, encode: Encode) -> list[int]:
        across = image.side // self._config.vision_config.patch_size // self._config.scale_factor
        border, tile = "<fake_token_around_image>", "<image>" * across**2
        rows = [
            "".join(f"{border}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(image.columns)) + "\n"
            for row in range(image.rows)
        ]
        return encode("".join(rows) + "\n" * bool(rows) + f"{border}<global-img>{tile}{border}")


class QwenLayout(Layout):
    """Small patches, of which each square of four is a token."""

    def check(self) -> None:
        super().check()
        tower = self._config.vision_config
        if (self._processor.patch_size, self._processor.merge_size) != (tower.patch_size, tower.spatial_merge_size):
            raise ValueError("Its patch_size and merge_size must be those of the vision_config.")

    def resize(self, image: Image.Image) -> tuple[np.ndarray, int, int]:
        out, side = self._process(image, temporal_patch_size=1), self._processor.patch_size
        _, rows, columns = out["image_grid_thw"][0].tolist()
        return out["pixel_values"].reshape(-1, 3, side, side), rows, columns

    def tokens(self, image: ResizedImage, encode: Encode) -> list[int]:
        return [self.image_token_id] * int(image.rows * image.columns // self._processor.merge_size**2)


class Gemma3Layout(Layout):
    """The whole image as one square, between two markers."""

    def __init__(self, vision: VisionConfig) -> None:
        super().__init__(vision)
        self.placeholder_id = self._config.boi_token_id

    def check(self) -> None:
        super().check()
        if not self._processor.size["height"] == self._processor.size["width"] == self._config.vision_config.image_size:
            raise ValueError("Its size must be the image_size of the vision_config.")

    def resize(self, image: Image.Image) -> tuple[np.ndarray, int, int]:
        return np.stack(self._process(image, do_pan_and_scan=False)["pixel_values"]), 1, 1

    def tokens(self, image: ResizedImage, encode: Encode) -> list[int]:
        inside = [self.image_token_id] * int(self._config.mm_tokens_per_image)
        return [self._config.boi_token_id, *inside, self._config.eoi_token_id]

    def spaced(self, prompt: str) -> str:
        return prompt.replace("<start_of_image>", "\n\n<start_of_image>\n\n")


class Gemma4Layout(Layout):
    """Small patches, of which each square of nine is a token, between two markers."""

    def check(self) -> None:
        super().check()
        for name in ("patch_size", "pooling_kernel_size"):
            if getattr(self._processor, name) != getattr(self._config.vision_config, name):
                raise ValueError(f"Its {name} must be that of the vision_config.")

    def resize(self, image: Image.Image) -> tuple[np.ndarray, int, int]:
        out, side = self._process(image), self._processor.patch_size
        columns, rows = (out["image_position_ids"][0].max(0) + 1).tolist()
        patches = out["pixel_values"][0][: rows * columns]  # The rest is padding.
        return patches.reshape(-1, side, side, 3).transpose(0, 3, 1, 2), rows, columns

    def tokens(self, image: ResizedImage, encode: Encode) -> list[int]:
        inside = [self.image_token_id] * int(image.rows * image.columns // self._processor.pooling_kernel_size**2)
        return [self._config.boi_token_id, *inside, self._config.eoi_token_id]


# By `Family.vision`.
LAYOUTS: dict[str, type[Layout]] = {
    "smolvlm": SmolVlmLayout,
    "qwen": QwenLayout,
    "gemma3": Gemma3Layout,
    "gemma4": Gemma4Layout,
}
