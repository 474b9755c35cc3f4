"""Keeps a worker from launching anything after a launch has failed."""

from collections.abc import Callable
from typing import TypeVar

from vattn.protos.worker_pb2 import Command

T = TypeVar("T")


class LaunchGuard:
    """The step after a failed one has been sent already, and would touch the pages that the failed one did not map.

    With several ranks, its collectives would also pair with the wrong ones of the others. Those ranks would then crash,
    and hide the cause.
    """

    def __init__(self) -> None:
        self._has_failed = False

    def __call__(self, launch: Callable[[Command], T], command: Command) -> T:
        if self._has_failed:
            raise RuntimeError("An earlier step has failed.")
        try:
            return launch(command)
        except BaseException:
            self._has_failed = True
            raise
