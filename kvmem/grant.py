"""How much physical memory the ledger may map: only what every rank is known to hold."""

from collections import deque

from vattn.kvmem.plan import Plan


class Grant:
    """One step asks for memory and a later step maps it, so no rank runs out in the middle of a step."""

    def __init__(self, ceiling: int) -> None:
        self.ceiling = ceiling
        self.requested_bytes = 0  # the pool size in the last plan
        self.confirmed_bytes = 0  # what every rank is sure to hold, now and after the plans in flight
        self.refused = False  # some device had less to give than was last asked of it
        self._last_reduced_step = -1  # the last step that was given to `mark_reduced`
        self._shrinks: deque[tuple[int, int]] = deque()  # (step, size) of unconfirmed plans that shrink the pool

    @property
    def reachable_bytes(self) -> int:
        """The size that the pool can be expected to reach."""
        return self.confirmed_bytes if self.refused else self.ceiling

    def ask(self, step: int, size: int) -> int:
        """Records that this step wants a pool of `size` bytes. Returns the size to put in its plan."""
        size = min(size, self.ceiling)
        if size < self.requested_bytes:
            self._shrinks.append((step, size))
        self.requested_bytes, self.confirmed_bytes = size, min(self.confirmed_bytes, size)
        return size

    def mark_reduced(self, step: int) -> None:
        """That step asked for less than the engine needs, so `refused` must stay set even if it gets all of that."""
        self._last_reduced_step = step

    def confirm(self, plan: Plan, held: int) -> None:
        """Every rank held at least `held` bytes after `plan`. A later plan that shrinks the pool still counts."""
        while self._shrinks and self._shrinks[0][0] <= plan.step:
            self._shrinks.popleft()
        self.refused = held < plan.pool_bytes or plan.step <= self._last_reduced_step
        self.confirmed_bytes = min(held, plan.pool_bytes, *(size for _, size in self._shrinks))
