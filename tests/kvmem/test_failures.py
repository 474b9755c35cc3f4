"""Each back-end call of one run fails in turn."""

import itertools

import pytest

from tests.kvmem.support import FRUGAL, Saboteur, fill, is_intact, kernels_mapped_bytes, open_cache, system_count
from vattn.kvmem import MappingError, OutOfMemoryError

WINDOW = 40


def run(device, settings, nth, error):
    """The name of the call that failed, or None if there were no more than `nth`."""
    used = system_count(device) if device == "cpu" else None  # the driver's count is too coarse, and slow to take
    with open_cache(device, max_requests=2, **settings) as cache:
        saboteur, lengths, raised = Saboteur(cache._mapper.backend, nth, error), {}, []

        def check():
            ledger = cache._ledger
            assert {slot.req_id for slot in ledger.slots if slot.taken} == set(lengths)
            assert ledger.table.mappings == len(saboteur.mappings)
            assert cache.mapped_bytes == sum(saboteur.handles[handle] for handle in saboteur.mappings.values())
            assert (
                cache.mapped_bytes
                <= ledger.grant.confirmed_bytes
                <= cache._mapper._pool.size
                == sum(saboteur.handles.values())
            )
            if used:
                assert (used(), kernels_mapped_bytes(cache._mapper)) == (cache._mapper._pool.size, cache.mapped_bytes)
            for req_id, length in lengths.items():
                assert is_intact(cache, req_id, length, start=max(length - WINDOW, 0))

        def retried(call, *arguments):
            try:
                return call(*arguments)
            except MappingError as failure:
                raised.append(failure)
            check()
            return call(*arguments)

        def step(req_id, length):
            retried(cache.step, {req_id: length})
            assert all(pages[0].start == 0 for pages in cache._ledger.slots[req_id].pages) or lengths[req_id]
            fill(cache, req_id, length, start=lengths[req_id])
            lengths[req_id] = length

        def take(*steps):
            req_id = retried(cache.take)
            lengths[req_id] = 0
            for length in steps:
                step(req_id, length)
            return req_id

        def free(req_id):
            retried(cache.free, req_id)
            del lengths[req_id]

        first, second = take(31, 32, 290, 291), take(10)
        free(first)
        third = take(20)
        step(second, 64)
        free(second)
        retried(cache._confirm)
        saboteur.left = -1  # from here on, nothing fails
        check()
        assert len(raised) == bool(saboteur.failed) or (saboteur.failed, error) == ("create", OutOfMemoryError)
        free(third)
        if settings.get("deferred_reclamation") is False:
            assert saboteur.handles == {}
    assert saboteur.handles == saboteur.mappings == {}
    return saboteur.failed


@pytest.mark.parametrize(
    "settings",
    [FRUGAL | {"layout": "per-layer"}, {"windows": [None, WINDOW], "eager_allocation": False}, {}],
    ids=["frugal", "windows", "default"],
)
def test_a_failed_call_leaves_all_in_agreement_and_can_be_retried(device, settings):
    stride = 1 if device == "cpu" else 7  # on a GPU a sample will do: the rollback is the same code
    failed = set(
        itertools.takewhile(bool, (run(device, settings, n, MappingError) for n in itertools.count(0, stride)))
    )
    assert failed >= ({"create", "release", "map", "unmap"} if device == "cpu" else {"create"})


def test_a_passing_lack_of_memory_is_survived_too():
    settings = FRUGAL | {"layout": "per-layer"}
    failed = itertools.takewhile(bool, (run("cpu", settings, n, OutOfMemoryError) for n in itertools.count()))
    assert set(failed) == {"create", "release", "map", "unmap"}
