"""Multi-axis RoPE (M-RoPE), as in Qwen3-VL and Qwen3.5.

A token has three positions: in time, down and across. For text they are equal, which is plain RoPE. An image's tokens
share one time, and count their rows and columns from it. The text after an image goes on from the largest of those, so
its positions for RoPE lag behind its places in the cache.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from vattn.workers.spec.model_shape import Rope, rotary_dim
from vattn.workers.transfer import Ints


def positions_through_images(images: Iterable[tuple[int, tuple[int, int]]]) -> tuple[Ints, int]:
    """Each image is its first token's place, and its rows and columns.

    Returns [tokens, 3] for the tokens up to the last image's end, and what to add to the place of any later token.
    """
    parts, done, offset = [], 0, 0
    for start, (rows, columns) in images:
        parts.append(np.arange(done, start).repeat(3).reshape(-1, 3) + offset)
        parts.append(np.indices((1, rows, columns)).reshape(3, -1).T + start + offset)
        done, offset = start + rows * columns, offset + max(rows, columns) - rows * columns
    return np.concatenate(parts), offset


def axis_of_each_column(section: Sequence[int], rope: Rope, head_dim: int) -> Ints:
    """For a RoPE table. Its frequencies go to the three axes in turn, and to time once another has had its share."""
    half = rotary_dim(rope, head_dim) // 2
    _, down, across = section
    axes = np.zeros(half, int)
    axes[1 : 3 * down : 3], axes[2 : 3 * across : 3] = 1, 2
    return np.tile(axes, 2)  # the cosines, then the sines
