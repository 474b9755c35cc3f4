"""Checks a caller's token ids. This must be fast: one call can have millions, and none runs until all are checked."""

from array import array
from collections.abc import Sequence

import numpy as np

from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.sampling_params import brief


def checked_ids(what: str, token_ids: Sequence[int], vocab_size: int) -> "array[int]":
    """Return the ids as an array, or raise an error that names `what` and the first value that is no token id."""
    tokens = array("I")  # An unsigned array fills several times as fast as a signed one.
    try:
        tokens.fromlist(token_ids if isinstance(token_ids, list) else list(token_ids))
        if not tokens or _all_valid(token_ids, np.frombuffer(tokens, np.uint32), vocab_size):
            return tokens
    except (TypeError, OverflowError):
        pass
    bad = brief(next(each for each in token_ids if not _is_valid(each, vocab_size)))
    raise InvalidRequestError(f"{what} has {bad}, which is not a token id; they go from 0 to {vocab_size - 1}.")


def plain_copy(token_ids: Sequence[int], checked: "array[int]") -> list[int]:
    """Return a list of Python ints. It reuses the caller's int objects if it can, to save time and 32 bytes a token."""
    try:
        # One numpy or torch number changes the type of the sum. Summing is faster than checking each element's type.
        if type(token_ids[0]) is int and type(sum(token_ids, 0.0)) is float:
            return list(token_ids)
    except TypeError:
        pass
    return checked.tolist()


def _all_valid(token_ids: Sequence[int], values: np.ndarray, vocab_size: int) -> bool:
    """Whether all are below `vocab_size` and none was a bool. Only a 0 or a 1 can be a bool, and those are rare."""
    places = np.flatnonzero(values < 2)
    suspects = map(token_ids.__getitem__, places.tolist()) if 4 * len(places) < len(values) else token_ids
    return values.max() < vocab_size and bool not in set(map(type, suspects))


def _is_valid(value: object, vocab_size: int) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and 0 <= int(value) < vocab_size
