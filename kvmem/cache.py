"""A growing KV cache for one's own decode loop."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Self

import torch

from vattn.kvmem.backends.devices import fit_geometry, open_backend
from vattn.kvmem.errors import MappingError, OutOfMemoryError
from vattn.kvmem.geometry import Geometry, round_up
from vattn.kvmem.ledger import Ledger
from vattn.kvmem.mapper import Mapper, PlanResult
from vattn.kvmem.plan import Plan
from vattn.kvmem.sizes import format_size, parse_size
from vattn.kvmem.spec import CacheSpec

LAYOUTS = ("interleaved", "per-layer")


class KVCache:
    """`keys[layer]` and `values[layer]` are [max_requests, max_tokens or more, kv_heads, head_dim].

    `take` a reqId, call `step` with the new lengths before each forward pass, and `free` the reqId at the end.
    Touching a token that was not stepped to crashes the process, so do not print the tensors whole.
    On a GPU, call from the stream that runs the kernels. The memory goes back when the cache is closed or dropped.
    """

    def __init__(
        self,
        *,
        layers: int,
        kv_heads: int,
        head_dim: int,
        max_requests: int,
        max_tokens: int,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
        max_memory: int | str | None = None,
        layout: str = "interleaved",
        page_size: int | str | None = None,
        tile: int = 1,
        windows: Sequence[int | None] | None = None,
        background_mapping: bool = True,
        deferred_reclamation: bool = True,
        eager_allocation: bool = True,
    ) -> None:
        if min(layers, kv_heads, head_dim, max_requests, max_tokens, tile) < 1:
            raise ValueError("layers, kv_heads, head_dim, max_requests, max_tokens and tile must be at least 1.")
        if layout not in LAYOUTS:
            raise ValueError(f"layout must be one of {LAYOUTS}, not {layout!r}.")
        windows = tuple(windows or [None] * layers)
        if len(windows) != layers or any(window is not None and window < 1 for window in windows):
            raise ValueError(f"windows must give each of the {layers} layers a positive length, or None.")
        backend = open_backend(torch.device(device))
        specs = tuple(CacheSpec(kv_heads, head_dim, dtype.itemsize, window) for window in windows)
        wanted = Geometry(specs, max_requests, max_tokens, parse_size(page_size or 0), layout == "interleaved", tile)
        geometry = fit_geometry(backend, wanted, max_requests)
        self._ledger = Ledger(
            geometry,
            backend.memory()[1] if max_memory is None else parse_size(max_memory),
            max_mappings=backend.max_mappings,
            background_mapping=background_mapping,
            deferred_reclamation=deferred_reclamation,
            eager_allocation=eager_allocation,
        )
        self._mapper = Mapper(backend, geometry, background=background_mapping)
        self._unconfirmed: tuple[Plan, PlanResult] | None = None
        self._failure: MappingError | None = None  # for the next call to raise
        self._lengths: dict[int, int] = {}
        self._close = weakref.finalize(self, self._mapper.close)
        self._close.atexit = False
        self.max_tokens = max_tokens
        tensors = self._mapper.tensors(dtype)
        self.keys, self.values = [keys for keys, _ in tensors], [values for _, values in tensors]

    @property
    def mapped_bytes(self) -> int:
        return self._ledger.table.mapped_bytes if self._close.alive else 0

    def take(self) -> int:
        """A free reqId."""
        self._confirm()
        req_id = self._ledger.take(0)
        if req_id is None:
            raise ValueError(f"All {len(self._lengths)} reqIds are taken; free one, or raise max_requests.")
        if self._ledger.table.plan.now:  # a window left a gap in this slot, and it is not usable until that is gone
            try:
                self._commit(0)
            except MappingError:
                self._ledger.free(req_id)
                raise
        self._lengths[req_id] = 0
        return req_id

    def step(self, lengths: Mapping[int, int]) -> None:
        """Map the first `length` tokens of each reqId. If it raises, what was stepped to before is intact."""
        for req_id, length in lengths.items():
            self._check(req_id)
            if not self._lengths[req_id] <= length <= self.max_tokens:
                raise ValueError(
                    f"reqId {req_id} has {self._lengths[req_id]} tokens and can grow to {self.max_tokens}; "
                    f"it cannot be stepped to {length}."
                )
        ledger, geometry = self._ledger, self._ledger.geometry
        padded = {req_id: round_up(length, geometry.tile) for req_id, length in lengths.items()}
        self._confirm()
        asked = False
        while [req_id for req_id, tokens in padded.items() if not ledger.grow(req_id, tokens)]:
            refused, limit = asked and not ledger.must_wait, ledger.grant.reachable_bytes
            self._commit(0)
            self._confirm()
            if refused:
                self._commit(0)  # otherwise the pool would keep all that the device had left
                self._confirm()
                raise OutOfMemoryError(
                    f"The step does not fit: {format_size(ledger.table.taken_bytes)} are in use, "
                    f"and the cache can have {format_size(limit)}."
                )
            asked = True
        for req_id, length in lengths.items():
            ledger.prefetch(req_id, round_up(length + 1, geometry.tile))
            ledger.slide(req_id, self._lengths[req_id])
        self._commit(len(self._lengths) * geometry.bytes_for(geometry.tile) if ledger.background_mapping else 0)
        self._lengths.update(lengths)

    def free(self, req_id: int) -> None:
        """Kernels that are already queued may still use the slot. If it raises, the reqId is still taken."""
        self._check(req_id)
        self._confirm()
        del self._lengths[req_id]
        self._ledger.grow(req_id, 0)  # moves its fence to here: it may have been read since it was last stepped
        self._ledger.free(req_id)
        try:
            self._commit(0)
        except MappingError as error:
            self._failure = error

    def close(self) -> None:
        """Give all memory back. Views of `keys` and `values` must not be touched afterwards."""
        self.keys, self.values = [], []
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check(self, req_id: int) -> None:
        if req_id not in self._lengths:
            raise ValueError(f"reqId {req_id} is not taken.")

    def _commit(self, expected: int) -> None:
        plan = self._ledger.commit(expected)
        with self._rolling_back():
            self._unconfirmed = plan, self._mapper.prepare(plan)

    def _confirm(self) -> None:
        if not self._close.alive:
            raise ValueError("The cache is closed.")
        if self._failure:
            failure, self._failure = self._failure, None
            raise failure
        if self._unconfirmed:
            (plan, plan_result), self._unconfirmed = self._unconfirmed, None
            with self._rolling_back():
                self._ledger.confirm(plan, plan_result.held())

    @contextmanager
    def _rolling_back(self) -> Iterator[None]:
        try:
            yield
        except MappingError:
            self._ledger.restore(*self._mapper.recover())
            raise
