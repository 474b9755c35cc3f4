import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from vattn.kvmem.backends.devices import fit_geometry, open_backend
from vattn.kvmem.geometry import Geometry
from vattn.kvmem.ledger import Ledger
from vattn.kvmem.mapper import Mapper
from vattn.kvmem.plan import Map, Plan, Unmap
from vattn.kvmem.spec import CacheSpec


@pytest.mark.parametrize("interleaved", [True, False])
def test_layers_of_different_specs_get_their_own_shapes_from_one_pool_and_never_overlap(device, interleaved):
    specs = (CacheSpec(2, 64, 4, window=32), CacheSpec(1, 256, 4), CacheSpec(2, 64, 4, window=32), CacheSpec(3, 8, 4))
    backend = open_backend(torch.device(device))
    geometry = fit_geometry(backend, Geometry(specs, 2, 100, 0, interleaved), min_slots=2)
    ledger = Ledger(geometry, geometry.bytes_for(100), eager_allocation=False)
    with contextlib.closing(Mapper(backend, geometry)) as mapper:
        ledger.confirm(plan := ledger.commit(ledger.grant.ceiling), mapper.prepare(plan).held())
        req_id = ledger.take(100)
        assert mapper.prepare(ledger.commit()).held() == ledger.table.mapped_bytes
        views = [tensor[req_id, :100] for layer in mapper.tensors(torch.float32) for tensor in layer]
        for value, view in enumerate(views):
            view.fill_(value)
        assert [view.shape[1:] for view in views] == [spec.token_shape for spec in specs for _ in range(2)]
        assert [view.unique().tolist() for view in views] == [[value] for value in range(8)]


def test_unmapping_waits_for_the_last_step_when_one_ledger_follows_another(monkeypatch):
    """A worker's warm-ups and then its driver each count steps from 0."""
    backend, queued, waited_for = open_backend(torch.device("cpu")), [], []

    def mark():
        work = list(queued)
        return SimpleNamespace(synchronize=lambda: waited_for.extend(work))

    monkeypatch.setattr(backend, "mark", mark)
    geometry = fit_geometry(backend, Geometry((CacheSpec(2, 64, 4),), 2, 100, 0), min_slots=2)
    with contextlib.closing(Mapper(backend, geometry)) as mapper:
        for user in "first", "second", "third":
            ledger = Ledger(geometry, geometry.bytes_for(100), deferred_reclamation=False, eager_allocation=False)
            ledger.confirm(plan := ledger.commit(ledger.grant.ceiling), mapper.prepare(plan).held())
            req_id = ledger.take(100)
            mapper.prepare(ledger.commit()).held()
            queued.append(user)
            ledger.free(req_id)
            assert mapper.prepare(ledger.commit()).held() == 0
            assert user in waited_for


def test_the_mark_at_a_steps_end_is_its_fence(monkeypatch):
    backend, marks, waited_for = open_backend(torch.device("cpu")), [], []

    def mark():
        marks.append(new := SimpleNamespace(nth=len(marks), synchronize=lambda: waited_for.append(new)))
        return new

    monkeypatch.setattr(backend, "mark", mark)
    geometry = fit_geometry(backend, Geometry((CacheSpec(2, 64, 4),), 2, 100, 0), min_slots=2)
    size = geometry.page_bytes
    with contextlib.closing(Mapper(backend, geometry)) as mapper:
        mapper.prepare(Plan(0, pool_bytes=2 * size)).held()
        mapper.prepare(Plan(1, now=[Map(0, 0, 0, size)], pool_bytes=2 * size)).held()
        mapper.mark_step_end()
        mapper.prepare(Plan(2, pool_bytes=2 * size)).held()
        end = mapper.mark_step_end()
        mapper.prepare(Plan(3, ahead=[Unmap(0, 0, 0, fence=2)], pool_bytes=2 * size)).held()
        assert waited_for == [end] == marks[-1:]


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["synchronize", "memory"])
def test_a_new_thread_has_the_gpus_context_before_torch_could_make_one_on_gpu_0(call, monkeypatch):
    from cuda.bindings import driver

    def current_context(*_):
        contexts[threading.current_thread()] = int(driver.cuCtxGetCurrent()[1])
        return 0, 0

    backend, contexts = open_backend(torch.device("cuda")), {}
    event = SimpleNamespace(record=lambda _: None, synchronize=current_context)
    monkeypatch.setattr(torch.cuda, "Event", lambda **_: event)
    monkeypatch.setattr(torch.cuda, "mem_get_info", current_context)
    current_context()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(backend.mark().synchronize if call == "synchronize" else backend.memory).result()
    ours, theirs = contexts.values()
    assert theirs == ours != 0
