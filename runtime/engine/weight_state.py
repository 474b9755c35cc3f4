"""How the workers' weights differ from the checkpoint, so that no request runs on wrong ones."""

import threading
from collections.abc import Collection


class WeightState:
    """A tensor is *missing* if the workers may hold another value for it than that of the last finished update.

    That is so for one that an unfinished update has written, and for any updated one once the workers' memory is lost.
    It stays missing until an update that writes it finishes. Any thread may call this.
    """

    def __init__(self) -> None:
        self.updated: set[str] = set()
        self.missing: set[str] = set()
        self._written: set[str] | None = None  # by the update that is in progress, since the last loss
        self._cause = ""
        self._lock = threading.Lock()

    @property
    def refusal(self) -> str | None:
        """Why requests cannot run. During an update they only wait."""
        with self._lock:
            if not self.missing or self._written is not None:
                return None
            return (
                f"{self._cause}, so the engine takes no requests until an update brings {len(self.missing)} tensors "
                f"again, such as {min(self.missing)}."
            )

    def begin(self) -> None:
        with self._lock:
            self._written = set()

    def write(self, names: Collection[str]) -> None:
        """Call it before the workers get these tensors."""
        with self._lock:
            assert self._written is not None
            for each in self.updated, self.missing, self._written:
                each.update(names)

    def end(self, names: Collection[str] | None) -> bool:
        """`names` are all that the update has sent, or None if it failed. Returns whether the workers hold them."""
        with self._lock:
            written, self._written = self._written or set(), None
            if names is not None and written.issuperset(names):
                self.missing -= written
                return True
            if written:
                self._cause = "A weight update did not finish"
            return False

    def lose(self, cause: str) -> None:
        """The workers will read the checkpoint again."""
        with self._lock:
            self.missing |= self.updated
            self._cause = cause
            if self._written:
                self._written = set()
