"""A snapshot's shared pages are mapped at its own addresses only when they must be."""

from dataclasses import replace

import pytest

from vattn.kvmem.geometry import Geometry
from vattn.kvmem.ledger import Ledger
from vattn.kvmem.plan import Copy, Map, Unmap
from vattn.kvmem.spec import CacheSpec

GEOMETRY = Geometry((CacheSpec(1, 1, 1),), slots=8, max_tokens=64, page_bytes=8)  # a page has 4 tokens
SLIDING = replace(GEOMETRY, specs=(CacheSpec(1, 1, 1, window=12),))
SOURCE, SNAPSHOT, BRANCH = range(3)


def step(ledger):
    plan = ledger.commit(extra_bytes=ledger.grant.ceiling)
    ledger.confirm(plan, plan.pool_bytes)
    return plan


def with_a_snapshot(geometry=GEOMETRY, pool_tokens=256):
    """A running slot has three small pages, and a snapshot borrows them all."""
    ledger = Ledger(geometry, geometry.bytes_for(pool_tokens), eager_allocation=False)
    step(ledger)
    assert ledger.take(12) == SOURCE
    step(ledger)
    assert ledger.snapshot(SOURCE, 12) == SNAPSHOT
    plan = step(ledger)
    assert plan.now == plan.ahead == []
    return ledger


def test_a_snapshot_is_evicted_without_a_call():
    ledger = with_a_snapshot()
    plan = ledger.commit(release_bytes=8)
    assert (plan.ahead, ledger.num_snapshots) == ([], 0)


def test_a_branch_maps_the_lenders_pages_and_the_snapshot_only_the_one_that_is_copied():
    ledger = with_a_snapshot()
    assert ledger.take(12, source=SNAPSHOT, prefix_tokens=10) == BRANCH
    plan = step(ledger)
    assert plan.now == [Map(0, BRANCH, 0, 16, SOURCE), Map(0, SNAPSHOT, 16, 24, SOURCE), Map(0, BRANCH, 16, 24)]
    assert plan.copies == [Copy(0, BRANCH, 16, 20, SNAPSHOT)]


def test_a_step_that_reads_a_snapshot_finds_its_pages_mapped():
    ledger = with_a_snapshot()
    ledger.pin(SNAPSHOT, 8)
    assert step(ledger).now == [Map(0, SNAPSHOT, 0, 8, SOURCE), Map(0, SNAPSHOT, 8, 16, SOURCE)]


@pytest.mark.parametrize(("pool_tokens", "pages_in_each_step"), [(256, [1, 1, 1]), (64, [3, 0, 0])])
def test_a_window_hands_its_pages_to_the_snapshot_one_in_a_step_unless_memory_is_short(pool_tokens, pages_in_each_step):
    ledger, calls = with_a_snapshot(SLIDING, pool_tokens), []
    assert ledger.grow(SOURCE, 24)
    for pages in pages_in_each_step:
        ledger.slide(SOURCE, 24)
        calls += (ahead := step(ledger).ahead)
        assert len(ahead) == 2 * pages
    assert calls[0::2] == [Map(0, SNAPSHOT, start, start + 8, SOURCE) for start in (0, 8, 16)]
    assert [(type(call), *call[:3]) for call in calls[1::2]] == [(Unmap, 0, SOURCE, start) for start in (0, 8, 16)]
