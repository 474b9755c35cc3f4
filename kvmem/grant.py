"""How much physical memory the ledger may spend: only what every rank is known to hold."""

from collections import deque

from vattn.kvmem.plan import Plan


class Grant:
    """Memory is asked for with one step and spent with a later one, so no rank runs out in mid-step."""

    def __init__(self, ceiling: int) -> None:
        self.ceiling = ceiling
        self.asked = 0
        self.held = 0
        self.refused = False  # some device had less to give than was last asked of it
        self._waived = -1  # the last step that asked for less than was wanted
        self._cuts: deque[tuple[int, int]] = deque()  # (step, size) wherever the pool was told to shrink

    @property
    def limit(self) -> int:
        """What the pool can be expected to reach."""
        return self.held if self.refused else self.ceiling

    def ask(self, step: int, size: int) -> int:
        size = min(size, self.ceiling)
        if size < self.asked:
            self._cuts.append((step, size))
        self.asked, self.held = size, min(self.held, size)
        return size

    def waive(self, step: int) -> None:
        """That step asked for less than is wanted, so its being granted does not end a refusal."""
        self._waived = step

    def confirm(self, plan: Plan, held: int) -> None:
        """Every rank held at least `held` bytes after `plan`. A cut that was sent since then still binds."""
        while self._cuts and self._cuts[0][0] <= plan.step:
            self._cuts.popleft()
        self.refused = held < plan.pool_bytes or plan.step <= self._waived
        self.held = min(held, plan.pool_bytes, *(size for _, size in self._cuts))
