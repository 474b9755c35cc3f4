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


def tokens_for_cache_key(token_ids: bytes, images: Sequence[PromptImage]) -> bytes:
    """The prompt's ids, in which each image's placeholders become negative numbers that are drawn from its digest.

    So the prefix cache needs to know nothing of images: two prompts part at the first token of one that differs.
    """
    tokens = np.frombuffer(token_ids, np.int32).copy()
    for image, positions in images:
        drawn = np.frombuffer(hashlib.shake_128(image.digest).digest(4 * len(positions)), np.int32)
        tokens[positions] = drawn | np.int32(-(2**31))
    return tokens.tobytes()


def write_images(images: Sequence[PromptImage], admission: Admission) -> None:
    for image, positions in images:
        pixels = image.pixels if positions[-1] >= admission.num_computed_tokens else b""
        admission.images.add(
            positions=positions.tobytes(), pixels=pixels, side=image.side, rows=image.rows, columns=image.columns
        )
