"""Keeps the garbage collector's pauses short. Every stream stands still while it runs."""

import gc

# Python 3.11 collects after 700 new objects. What a call parses or writes would then live through several collections,
# which would soon lead to a full one. With this many, most of it is freed before the first.
NEW_OBJECTS_PER_COLLECTION = 20_000


def shorten_collections() -> None:
    """Call this once a server's process has loaded all that it needs."""
    gc.freeze()  # Otherwise a full collection walks all of torch and transformers.
    gc.set_threshold(NEW_OBJECTS_PER_COLLECTION)
