"""Which snapshots outlive their workers, though their pages are mapped only in the slots that lend them."""

from dataclasses import replace

import pytest

from tests.runtime.scheduling.rig import GEOMETRY, Rig
from tests.support import random_prompts
from vattn.kvmem.plan import Map, Plan
from vattn.kvmem.spec import CacheSpec
from vattn.protos.worker_pb2 import Step
from vattn.runtime.cache.survivors import find_survivors

SLIDING = replace(GEOMETRY, specs=(CacheSpec(1, 1, 1, window=8), *GEOMETRY.specs))


@pytest.fixture
def rig():
    """Its last step took a snapshot at the end of a page, which needs no call and no copy."""
    rig = Rig(geometry=SLIDING)
    rig.add(random_prompts([21])[0], 40)
    while not rig.scheduler.ledger.num_snapshots:
        rig.last = rig.step()
    assert not rig.last.plan.copies
    (rig.snapshot,) = rig.scheduler.ledger.snapshots_since(0)
    return rig


def lenders(rig, *plans):
    """The slots in which the next workers would look for the snapshot's pages, if those plans were in flight."""
    survivors = find_survivors(rig.scheduler.ledger, rig.scheduler.slots, [(Step(), plan) for plan in plans])
    return {page.source for page, _ in survivors.pages if page.req_id == rig.snapshot}


def test_a_snapshot_survives_with_the_pages_of_its_lender(rig):
    assert lenders(rig, Plan(rig.last.plan.step + 1)) - {None} == {rig.last.requests[0].req_id}


def test_a_snapshot_is_lost_with_the_step_for_which_it_was_taken(rig):
    assert not lenders(rig, Plan(rig.last.plan.step))


def test_a_snapshot_is_lost_if_its_lender_may_not_have_mapped_a_page_yet(rig):
    assert not lenders(rig, Plan(rig.last.plan.step + 1, ahead=[Map(1, rig.last.requests[0].req_id, 0, 8)]))
