from collections import deque

from hypothesis import given
from hypothesis import strategies as st

from vattn.kvmem.grant import Grant
from vattn.kvmem.plan import Plan

CEILING = 10
SIZES = st.integers(0, CEILING + 2)


@given(st.lists(st.tuples(SIZES, SIZES, st.integers(0, 2)), max_size=30))
def test_the_pool_holds_what_the_grant_allows_however_late_plans_are_confirmed(steps):
    grant, pool, answers = Grant(CEILING), 0, deque()
    for step, (wanted, available, unanswered) in enumerate(steps):
        plan = Plan(step, pool_bytes=grant.ask(step, wanted))
        pool = min(plan.pool_bytes, max(pool, available))
        answers.append((plan, pool))
        assert grant.confirmed_bytes <= pool <= CEILING
        while len(answers) > unanswered:
            grant.confirm(*answers.popleft())
            assert grant.confirmed_bytes <= pool
        if not answers:
            assert (grant.confirmed_bytes, grant.reachable_bytes) == (
                pool,
                pool if pool < min(wanted, CEILING) else CEILING,
            )
