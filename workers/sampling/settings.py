"""The sampling settings of a batch's rows, and the keys of their random noise. Plain numpy."""

from collections.abc import Hashable

import numpy as np

from vattn.workers.transfer import Ints

SETTINGS = np.dtype(
    [("temperature", "f4"), ("top_k", "i4"), ("top_p", "f4"), ("min_p", "f4"), ("seed", "u8"), ("logprobs", "i4")]
)
RANDOM_SETTINGS = ("temperature", "top_k", "top_p", "min_p")
# The constants of SplitMix64. Numpy takes an array of no dimensions as an operand faster than it takes a scalar.
_GAMMA = np.array(0x9E3779B97F4A7C15, np.uint64)
_MULTIPLIERS = [np.array(each, np.uint64) for each in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)]
_SHIFTS = [np.array(each, np.uint64) for each in (30, 27, 31)]


class RowSettings:
    """What the sampler derives from some rows' settings. It serves for as long as the steps have the same requests."""

    def __init__(self, settings: np.ndarray) -> None:
        self.settings = settings  # [rows] of SETTINGS
        self.is_random = bool(settings["temperature"].any())
        self.scored = np.flatnonzero(settings["logprobs"] >= 0)  # the rows that want log-probabilities
        filters = (top_k_limit(settings), settings["min_p"].any()) if self.is_random else None
        self.graph_name: Hashable = "sample", filters  # Rows with the same name are sampled by the same kernels.
        self._mixed_seeds = _mix(settings["seed"]) if self.is_random else None

    def random_inputs(self, positions: Ints) -> tuple[np.ndarray, ...]:
        """Each of RANDOM_SETTINGS, and then the `noise_keys`. If all rows are greedy, there are none."""
        if self._mixed_seeds is None:
            return ()
        return *[self.settings[name] for name in RANDOM_SETTINGS], _keys_at(self._mixed_seeds, positions)


def noise_keys(seeds: np.ndarray, positions: Ints) -> Ints:
    """[rows, 2] of int32, from SplitMix64. So neither the batch nor a recompute changes what a request samples."""
    return _keys_at(_mix(seeds), positions)


def top_k_limit(settings: np.ndarray) -> int:
    """The greatest top_k, or 0. It is rounded up to a power of two, so that few graphs serve all values."""
    max_k = int(settings["top_k"].max())
    return max_k and 1 << (max_k - 1).bit_length()


def _keys_at(mixed_seeds: np.ndarray, positions: Ints) -> Ints:
    return _mix(mixed_seeds + positions.astype(np.uint64) * _GAMMA).view(np.int32).reshape(-1, 2)


def _mix(x: np.ndarray) -> np.ndarray:
    x = (x ^ (x >> _SHIFTS[0])) * _MULTIPLIERS[0]
    x = (x ^ (x >> _SHIFTS[1])) * _MULTIPLIERS[1]
    return np.asarray(x ^ (x >> _SHIFTS[2]))
