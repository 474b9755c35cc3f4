"""Checks a caller's token ids. A batch can have millions, and the device waits until all are through."""

from array import array
from collections.abc import Sequence

import numpy as np

from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.sampling_params import brief


def checked_ids(what: str, token_ids: Sequence[int], vocab_size: int) -> "array[int]":
    tokens = array("I")  # it fills several times as fast as a signed one
    try:
        tokens.fromlist(token_ids if isinstance(token_ids, list) else list(token_ids))
        if not tokens or _are_ids(token_ids, np.frombuffer(tokens, np.uint32), vocab_size):
            return tokens
    except (TypeError, OverflowError):
        pass
    bad = brief(next(each for each in token_ids if not _is_id(each, vocab_size)))
    raise InvalidRequestError(f"{what} has {bad}, which is not a token id; they go from 0 to {vocab_size - 1}.")


def plain_copy(token_ids: Sequence[int], checked: "array[int]") -> list[int]:
    """A list of Python's own ints. It shares the caller's if they are such, which saves time and 32 bytes a token."""
    try:
        # A number of numpy's or torch's makes the sum one of theirs, and this is quicker than asking each its type.
        if type(token_ids[0]) is int and type(sum(token_ids, 0.0)) is float:
            return list(token_ids)
    except TypeError:
        pass
    return checked.tolist()


def _are_ids(token_ids: Sequence[int], values: np.ndarray, vocab_size: int) -> bool:
    """Only an id of 0 or 1 can have been a bool, and most prompts have few of those."""
    places = np.flatnonzero(values < 2)
    suspects = map(token_ids.__getitem__, places.tolist()) if 4 * len(places) < len(values) else token_ids
    return values.max() < vocab_size and bool not in set(map(type, suspects))


def _is_id(value: object, vocab_size: int) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and 0 <= int(value) < vocab_size
