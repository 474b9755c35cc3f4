"""The errors of virtual memory calls."""


class MappingError(RuntimeError):
    """A virtual memory call failed."""


class OutOfMemoryError(MappingError):
    """The device, or the pool, has no memory left to give."""
