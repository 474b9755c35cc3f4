"""The order in which idle pages are reclaimed."""

import pytest

from vattn.kvmem.geometry import Geometry
from vattn.kvmem.ledger import EAGER_PAGES, Ledger
from vattn.kvmem.spec import CacheSpec

PAGE_TOKENS = 4
GEOMETRY = Geometry((CacheSpec(1, 1, 1),), slots=8, max_tokens=512, page_bytes=2 * PAGE_TOKENS)
POOL_TOKENS = (3 * EAGER_PAGES + 2) * PAGE_TOKENS
SPARE_TOKENS = POOL_TOKENS - 5 * PAGE_TOKENS  # what fits in the pages that hold no cached token


def step(ledger):
    plan = ledger.commit(extra_bytes=ledger.grant.ceiling)
    ledger.confirm(plan, plan.pool_bytes)


@pytest.fixture
def ledger():
    """A full pool. Four idle slots hold short requests, and the last three also have the pages of eager allocation."""
    ledger = Ledger(GEOMETRY, GEOMETRY.bytes_for(POOL_TOKENS))
    for tokens in (8, 3, 3, 3):
        step(ledger)
        req_id = ledger.take(tokens)
        step(ledger)
        ledger.free(req_id, tokens)
    step(ledger)
    assert [slot.capacity for slot in ledger.slots[:5]] == [8, *[EAGER_PAGES * PAGE_TOKENS] * 3, 0]
    return ledger


def cached(ledger):
    return [slot.cached for slot in ledger.slots[:4]]


@pytest.mark.parametrize(("more", "left"), [(0, [8, 3, 3, 3]), (1, [4, 3, 3, 3])])
def test_spare_pages_go_before_any_cached_token(ledger, more, left):
    req_id = ledger.take(1)
    assert ledger.grow(req_id, SPARE_TOKENS + more)
    assert cached(ledger) == left


def test_a_new_request_takes_no_cached_slot_while_spare_pages_would_do(ledger):
    assert ledger.take(SPARE_TOKENS) == 4
    assert cached(ledger) == [8, 3, 3, 3]


def test_no_token_is_an_eviction_candidate_while_spare_pages_would_do(ledger):
    size = GEOMETRY.bytes_for(SPARE_TOKENS)
    assert list(ledger.eviction_candidates(size, 0)) == []
    assert list(ledger.eviction_candidates(size + 1, 0)) == [(0, 4)]
    assert list(ledger.eviction_candidates(size + GEOMETRY.bytes_for(12), 0)) == [(0, 0), (1, 0)]


def test_spare_pages_that_the_running_step_may_touch_are_not_waited_for(ledger):
    req_id = ledger.take(4, source=3, prefix_tokens=3)
    step(ledger)
    ledger.free(req_id, 4)
    plan = ledger.commit(release_bytes=GEOMETRY.bytes_for(2 * EAGER_PAGES * PAGE_TOKENS))
    assert {call.req_id for call in plan.ahead} == {0, 1, 2}
    assert all(call.fence < plan.step - 1 for call in plan.ahead)
