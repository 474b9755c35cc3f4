"""One device's virtual tensors, and the thread that maps pages behind them as the ledger's plans say."""

import math
from collections import deque
from collections.abc import Hashable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass

import torch

from vattn.kvmem.backends.base import Backend, Claim, Mark
from vattn.kvmem.errors import MappingError
from vattn.kvmem.geometry import SIDE_SLOT_BYTES, Geometry
from vattn.kvmem.plan import Map, Plan, Unmap
from vattn.kvmem.pool import Pool
from vattn.kvmem.serial import SerialThread
from vattn.kvmem.spec import StateSpec

STATE_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.float32}  # by the size of an element


@dataclass(slots=True, eq=False)
class _Backing:
    """A page's physical handles, one for each buffer of its group."""

    handles: list[int]
    size: int
    holders: int = 0  # slots that map it


@dataclass
class PlanResult:
    """The outcome of a plan that may still be running."""

    _held: Future[int]
    _wait: tuple[Mark, Mark] | None

    def held(self) -> int:
        """The pool's size once all of the plan is carried out. Waits for that, and raises if it failed."""
        return self._held.result()

    def stalled_seconds(self) -> float:
        """How long the device had nothing to do because the step's pages were not ready."""
        if self._wait is None:
            return 0.0
        self._wait[1].synchronize()
        return self._wait[0].elapsed_time(self._wait[1]) / 1e3


class Mapper:
    """A page is mapped or unmapped whole or not at all. After a failure it does nothing until `recover`."""

    def __init__(self, backend: Backend, geometry: Geometry, *, background: bool = True) -> None:
        self.backend = backend
        self.geometry = geometry
        self._background = background
        self._pool = Pool(backend, geometry.page_bytes)
        self._buffers: list[torch.Tensor] = []  # for each group: bytes, [buffers, slots, slot bytes]
        for group in geometry.groups:
            size = group.buffers * geometry.slots * group.bytes_for(geometry.max_tokens)
            self._buffers.append(backend.reserve(size).view(group.buffers, geometry.slots, -1))
        self._bases = [(buffers.data_ptr(), len(buffers), *buffers.stride()[:2]) for buffers in self._buffers]
        self.side_memory: torch.Tensor | None = None  # bytes, [side slots, SIDE_SLOT_BYTES]
        if geometry.side_slots:  # in a plan, this is one more group
            self.side_memory = backend.reserve(geometry.side_slots * SIDE_SLOT_BYTES).view(geometry.side_slots, -1)
            self._bases.append((self.side_memory.data_ptr(), 1, SIDE_SLOT_BYTES, SIDE_SLOT_BYTES))
        self._mapped: dict[tuple[int, int, int], _Backing] = {}  # by (group, reqId, start)
        self._thread = SerialThread("vattn-mapper")
        self._last: Future[int] = self._thread.submit(int)
        self._fences: deque[tuple[int, Mark]] = deque(maxlen=4)  # (step, a mark recorded after it)
        self._step_end: Mark | None = None  # from `mark_step_end`, until the next plan
        self._failure: BaseException | None = None

    def tensors(self, dtype: torch.dtype) -> list[list[torch.Tensor]]:
        """Each layer's tensors, which are [slots, max_tokens, *its spec's token_shape]. An unmapped token faults.

        A recurrent layer has one tensor for each shape of its spec, [slots, *shape], contiguous within a slot. It is
        float32 if its elements have 4 bytes, and else int16 or uint8, for the caller to `view` as its own dtype.
        """
        geometry = self.geometry
        by_layer: dict[int, list[torch.Tensor]] = {}
        for group, buffers in zip(geometry.kv_groups, self._buffers, strict=False):
            shape, count = (geometry.slots, geometry.max_tokens, -1, *group.spec.token_shape), group.spec.tensors
            views = [view for buffer in buffers.view(dtype) for view in buffer.view(shape).unbind(2)]
            by_layer |= {layer: views[count * nth : count * (nth + 1)] for nth, layer in enumerate(group.layers)}
        offset = 0
        for layer, spec in enumerate(geometry.specs):
            if isinstance(spec, StateSpec):
                for shape, element_bytes, size in zip(spec.shapes, spec.element_bytes, spec.tensor_bytes, strict=True):
                    flat = self._buffers[-1][0, :, offset : offset + math.prod(shape) * element_bytes]
                    by_layer.setdefault(layer, []).append(flat.view(STATE_DTYPES[element_bytes]).unflatten(1, shape))
                    offset += size
        return [by_layer[layer] for layer in range(len(geometry.specs))]

    def token_views(self, req_id: int, start: int, end: int) -> list[torch.Tensor]:
        """All of a slot's tokens [start, end): for each group with K and V, [tokens, buffers, bytes]."""
        tokens, kv_buffers = self.geometry.max_tokens, self._buffers[: len(self.geometry.kv_groups)]
        return [buffers[:, req_id].unflatten(1, (tokens, -1))[:, start:end].transpose(0, 1) for buffers in kv_buffers]

    def state_view(self, req_id: int) -> torch.Tensor:
        """The bytes of a slot's recurrent state."""
        return self._buffers[-1][0, req_id]

    def prepare(self, plan: Plan) -> PlanResult:
        """Return once the plan's step can be queued. All earlier steps must be queued already, on this stream."""
        may_wait = plan.now or not self._background or not self._last.done()  # A wait is timed from a new mark.
        before = self._step_end if self._step_end and not may_wait else self.backend.mark()
        self._step_end = None
        if self._fences and self._fences[-1][0] >= plan.step - 1:
            self._fences.clear()  # Another ledger counts steps from 0 again, as the driver's does after a warm-up.
        self._fences.append((plan.step - 1, before))
        fences = list(self._fences)
        ready = self._thread.submit(self._run, plan.now, fences) if plan.now else self._last
        if plan.now or plan.ahead or not self._has_settled_at(plan.pool_bytes):
            self._last = self._thread.submit(self._run, plan.ahead, fences, plan.pool_bytes)
        if not self._background:
            ready = self._last
        waits = not ready.done()
        ready.result()
        plan_result = PlanResult(self._last, (before, self.backend.mark()) if waits else None)
        for group, req_id, start, end, source in plan.copies:
            self._buffers[group][:, req_id, start:end] = self._buffers[group][:, source, start:end]
        return plan_result

    def mark_step_end(self) -> Mark:
        """A mark after all of a step's work. The next plan may take it as that step's fence, and record none."""
        self._step_end = self.backend.mark()
        return self._step_end

    def recover(self) -> tuple[list[tuple[Map, Hashable]], int]:
        """Drop what is left of a failed plan. Returns what `Ledger.restore` takes."""
        self._last = self._thread.submit(int)
        self._last.result()
        self._failure = None
        return [(Map(*key, key[2] + page.size), page) for key, page in self._mapped.items()], self._pool.size

    def adopt(self, pages: Iterable[Map], claim: Claim) -> None:
        """Give up all pages, and map these in their place. An earlier process has filled them.

        It had mapped each page at the same place, or else in the page's `source` slot.
        """
        self._last = self._thread.submit(self._adopt, pages, claim, self.backend.mark())
        self._last.result()

    def close(self) -> None:
        """Give back all memory, and the addresses too once no view of them is left."""
        try:
            # Queued, since a collected cache may close on the thread itself, in the middle of a plan.
            closed = self._thread.submit(self._close, self.backend.mark())
        finally:
            self._thread.stop()
        if closed.done():
            closed.result()

    def _has_settled_at(self, pool_bytes: int) -> bool:
        """Whether the thread is idle, with a pool of this size. Most steps then need not wake it."""
        return self._last.done() and not self._failure and self._last.result() == pool_bytes == self._pool.size

    def _close(self, last: Mark) -> None:
        try:
            self._free_all(last)
        finally:
            self._buffers, self.side_memory = [], None
            self.backend.close()

    def _free_all(self, last: Mark) -> None:
        last.synchronize()
        for key in list(self._mapped):
            self._unmap(*key)
        self._pool.resize(0)

    def _adopt(self, pages: Iterable[Map], claim: Claim, last: Mark) -> int:
        self._free_all(last)
        backings: dict[int, _Backing] = {}  # by the first handle, since slots may share a page
        for group, req_id, start, end, source in pages:
            addresses = self._addresses(group, req_id if source is None else source, start)
            handles = [handle for address in addresses if (handle := claim(address, end - start)) is not None]
            if len(handles) < len(addresses):
                raise MappingError(f"The earlier process has left no page at byte {start} of slot {req_id}.")
            if handles[0] not in backings:
                backings[handles[0]] = _Backing(handles, end - start)
                self._pool.adopt(len(handles) * (end - start))
            self._attach(self._addresses(group, req_id, start), backings[handles[0]])
            self._mapped[group, req_id, start] = backings[handles[0]]
        return self._pool.size

    def _run(self, calls: list[Map | Unmap], fences: list[tuple[int, Mark]], pool_bytes: int | None = None) -> int:
        if self._failure:
            raise self._failure
        try:
            passed = -1
            for call in calls:
                if isinstance(call, Map):
                    self._map(call)
                    continue
                if call.fence > passed:
                    passed, mark = next(fence for fence in fences if fence[0] >= call.fence)
                    mark.synchronize()
                self._unmap(call.group, call.req_id, call.start)
            if pool_bytes is not None:
                self._pool.resize(pool_bytes)
        except BaseException as error:
            self._failure = error
            raise
        return self._pool.size

    def _addresses(self, group: int, req_id: int, start: int) -> range:
        base, buffers, buffer_bytes, slot_bytes = self._bases[group]
        first = base + req_id * slot_bytes + start
        return range(first, first + buffers * buffer_bytes, buffer_bytes)

    def _map(self, call: Map) -> None:
        group, req_id, start, end, source = call
        while start < end:
            page = _Backing([], end - start) if source is None else self._mapped[group, source, start]
            self._attach(self._addresses(group, req_id, start), page)
            self._mapped[group, req_id, start] = page
            start += page.size

    def _attach(self, addresses: range, page: _Backing) -> None:
        mapped = 0
        try:
            while len(page.handles) < len(addresses):
                page.handles.append(self._pool.take(page.size))
            for address, handle in zip(addresses, page.handles, strict=True):
                self.backend.map(address, page.size, handle)
                mapped += 1
        except BaseException:
            for address in addresses[:mapped]:
                self.backend.unmap(address, page.size)
            self._give_if_unused(page)
            raise
        page.holders += 1

    def _unmap(self, group: int, req_id: int, start: int) -> None:
        page, addresses, unmapped = self._mapped[group, req_id, start], self._addresses(group, req_id, start), 0
        try:
            for address in addresses:
                self.backend.unmap(address, page.size)
                unmapped += 1
        except BaseException:
            for address, handle in zip(addresses[:unmapped], page.handles, strict=False):
                self.backend.map(address, page.size, handle)
            raise
        del self._mapped[group, req_id, start]
        page.holders -= 1
        self._give_if_unused(page)

    def _give_if_unused(self, page: _Backing) -> None:
        if not page.holders:
            for handle in page.handles:
                self._pool.give(handle, page.size)
