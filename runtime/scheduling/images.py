"""A request's images, as the engine knows them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from vattn.protos.worker_pb2 import Admission


@dataclass(frozen=True, eq=False)
class ResizedImage:
    """See `Image` in worker.proto. Prompts that have the same image share one of these."""

    pixels: bytes = field(repr=False)
    side: int
    rows: int
    columns: int
    digest: bytes  # of all the above


class PromptImage(NamedTuple):
    image: ResizedImage
    positions: npt.NDArray[np.int32]  # of its tokens in the prompt
    is_whole: bool = False  # no chunk may end inside it, since its tokens all attend to each other


def chunk_outside_images(images: Sequence[PromptImage], start: int, count: int, budget: int) -> int:
    """A chunk's size, if it must not end inside an image. It may be 0, or as much as `budget`."""
    for _, positions, is_whole in images:
        first, end = int(positions[0]), int(positions[-1]) + 1
        if is_whole and first < start + count < end:
            return first - start if start < first else end - start if end - start <= budget else 0
    return count


def longest_whole_image(images: Sequence[PromptImage], start: int) -> int:
    """The longest chunk that a prompt needs from `start` on, in order to get past its images."""
    spans = (positions for _, positions, is_whole in images if is_whole and positions[-1] >= start)
    return max((int(positions[-1] - positions[0]) + 1 for positions in spans), default=0)


def tokens_for_cache_key(token_ids: bytes, images: Sequence[PromptImage]) -> bytes:
    """The prompt's ids, in which each image's placeholders become negative numbers that are drawn from its digest.

    So the prefix cache needs to know nothing of images: two prompts part at the first token of one that differs.
    """
    tokens = np.frombuffer(token_ids, np.int32).copy()
    for image, positions, _ in images:
        drawn = np.frombuffer(hashlib.shake_128(image.digest).digest(4 * len(positions)), np.int32)
        tokens[positions] = drawn | np.int32(-(2**31))
    return tokens.tobytes()


def write_images(images: Sequence[PromptImage], admission: Admission) -> None:
    for image, positions, _ in images:
        pixels = image.pixels if positions[-1] >= admission.num_computed_tokens else b""
        admission.images.add(
            positions=positions.tobytes(), pixels=pixels, side=image.side, rows=image.rows, columns=image.columns
        )
