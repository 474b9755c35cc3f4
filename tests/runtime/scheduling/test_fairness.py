"""No call holds up a small one, and no large one starves. Waits are counted in steps."""

import itertools
from array import array

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.runtime.scheduling.rig import Rig, call_of
from tests.support import random_prompts
from vattn import SamplingParams
from vattn.runtime.scheduling import fairness
from vattn.runtime.scheduling.queue import WaitingQueue
from vattn.runtime.scheduling.request import Request


def request_of(prompt, priority=0):
    return Request(array("i", prompt), SamplingParams(max_tokens=None, priority=priority), 1, 0, frozenset())


def steps_for(rig, request, limit=5000):
    for steps in range(limit):
        if request.finish_reason:
            return steps
        rig.step()
    raise AssertionError("it starves")


def light_steps(rig, token=1):
    return steps_for(rig, rig.add([token, 2], 2))


def run_for(rig, steps):
    for _ in range(steps):
        rig.step()


def test_a_light_request_passes_a_prompt_that_waits_for_memory_even_past_that_ones_deadline():
    rig, (first, second) = Rig(pool_tokens=320), random_prompts([80, 240])
    running = rig.add(first, 170)
    run_for(rig, 6)
    blocked = rig.add(second)
    rig.scheduler.waiting.put_first(blocked)
    run_for(rig, 2)
    assert max(light_steps(rig, token) for token in range(30)) <= 3
    assert (running.finish_reason, blocked.req_id) == (None, -1)


def test_a_prompt_that_waits_for_memory_starts_although_others_keep_coming():
    rig, prompts = Rig(pool_tokens=256), iter(random_prompts([20] * 2000))
    others = [rig.add(next(prompts), 40)]
    run_for(rig, 3)
    blocked = rig.add(random_prompts([230], seed=1)[0])
    while not blocked.finish_reason:
        if len(rig.scheduler.waiting) < 3:
            others.append(rig.add(next(prompts), 40))
        rig.step()
    assert 1 < len(others) < 30


@pytest.mark.parametrize("sizes", [[4], [40], [2, 2], [4] * 3])
def test_a_light_request_gets_a_sequence_from_calls_that_hold_them_all(sizes):
    rig = Rig()
    heavy = [request for size in sizes for request in call_of(rig, [3] * size, [100] * size, same_prompt=True)]
    run_for(rig, 8)
    assert len(rig.scheduler.running) == 4
    assert light_steps(rig) <= 3
    assert rig.scheduler.stats.preemptions == 1
    for request in heavy:
        steps_for(rig, request)
    assert len({tuple(request.tokens) for request in heavy}) == 1  # the preempted one lost nothing


def test_a_light_request_gets_memory_from_a_call_that_holds_it_all():
    rig = Rig(pool_tokens=320)
    call_of(rig, [90] * 20, [100] * 20)
    while rig.scheduler.ledger.available_bytes > 60 * rig.scheduler.stats.token_bytes:
        rig.step()
    assert len(rig.scheduler.running) < 4
    assert light_steps(rig) <= 5


@pytest.mark.parametrize("size", [1, 2])
def test_calls_of_one_size_never_preempt_each_other(size):
    rig = Rig()
    requests = [request for _ in range(8) for request in call_of(rig, [3] * size, [20] * size, same_prompt=True)]
    for request in requests:
        steps_for(rig, request)
    assert rig.scheduler.stats.preemptions == 0


def test_a_large_call_ends_although_light_ones_keep_preempting_it():
    rig = Rig()
    heavy, steps = call_of(rig, [3] * 6, [30] * 6), 0
    while not all(request.finish_reason for request in heavy):
        if len(rig.scheduler.waiting) < 12:
            rig.add([steps % 200, 7], 5)
        rig.step()
        steps += 1
        assert steps < 1000


@pytest.mark.parametrize(("calls", "prompts"), [(1, 200), (3, 70), (100, 1), (1000, 1)])
@pytest.mark.parametrize("length", [30, 250])
def test_a_light_request_passes_a_backlog_of_prompts(calls, prompts, length):
    rig = Rig()
    for seed in range(calls):
        call_of(rig, [length] * prompts, [1] * prompts, seed=seed)
    for token in range(4):
        run_for(rig, 19)
        assert light_steps(rig, token) <= 4 + (2 * calls // 32 if length < 32 else 0)  # its fair share, if none is long


def test_a_more_urgent_request_preempts_and_a_less_urgent_one_waits():
    rig = Rig()
    running = [rig.add([token], 50, priority) for token, priority in enumerate([0, 3, 0, 0])]
    run_for(rig, 4)
    later, urgent = rig.add([5, 5], 1, priority=4), rig.add([6, 6], 1, priority=-1)
    assert steps_for(rig, urgent) <= 2
    assert [request.req_id >= 0 for request in running] == [True, False, True, True]
    steps_for(rig, later)
    assert any(request.finish_reason for request in running)


def test_memory_pressure_preempts_the_least_urgent_request_and_not_the_newest():
    rig, (first, second) = Rig(pool_tokens=160), random_prompts([20, 20])
    lazy = rig.add(first, 120, priority=1)
    run_for(rig, 3)
    urgent = rig.add(second, 120)
    while not rig.scheduler.stats.preemptions:
        rig.step()
    assert (lazy.req_id, urgent.req_id >= 0) == (-1, True)


def test_less_urgent_requests_do_not_pass_an_urgent_one_that_preempted_them():
    rig, (first, second) = Rig(pool_tokens=320), random_prompts([200, 150])
    rig.add(first, 50, priority=5)
    run_for(rig, 8)
    call_of(rig, [4, 4], [200, 200], priority=5, seed=1)
    run_for(rig, 3)
    assert steps_for(rig, rig.add(second)) < 12
    assert rig.scheduler.stats.preemptions <= 3  # none of them twice


def test_a_backlog_of_single_requests_does_not_preempt_a_large_call_again_for_each():
    rig = Rig()
    call_of(rig, [40] * 4, [200] * 4)
    run_for(rig, 10)
    for request in [rig.add([token, 1], 4 + token % 3) for token in range(30)]:
        steps_for(rig, request)
    assert rig.scheduler.stats.preemptions <= 6


def test_calls_of_similar_sizes_do_not_preempt_each_other():
    rig = Rig()
    call_of(rig, [3] * 4, [30] * 4)
    run_for(rig, 4)
    for request in call_of(rig, [3] * 2, [5] * 2, seed=1):
        steps_for(rig, request)
    assert rig.scheduler.stats.preemptions == 0


def test_choices_are_not_preempted_for_memory_that_they_share(monkeypatch):
    monkeypatch.setattr(fairness, "SHORT_PROMPT_TOKENS", 16)
    rig = Rig(pool_tokens=360)
    call_of(rig, [150] * 3, [40] * 3, same_prompt=True)
    run_for(rig, 10)
    rig.worker.device.capacity = rig.scheduler.ledger.geometry.bytes_for(300)
    steps_for(rig, rig.add(random_prompts([149], seed=1)[0]))
    assert rig.scheduler.stats.preemptions == 0


def test_a_light_request_preempts_a_call_that_has_used_up_the_backfill_share():
    rig, (first, second) = Rig(pool_tokens=330), random_prompts([100, 250])
    rig.add(first, 150)
    run_for(rig, 6)
    rig.scheduler.waiting.put_first(rig.add(second))
    call_of(rig, [8, 8], [100, 100], seed=1)
    run_for(rig, 16)
    assert len(rig.scheduler.running) == 3
    assert light_steps(rig) <= 4


def test_without_a_prefix_cache_a_prompts_choices_pay_their_way():
    rig = Rig(caching=False)
    call_of(rig, [30] * 200, [1] * 200, same_prompt=True)
    run_for(rig, 3)
    assert steps_for(rig, rig.add([1] * 20)) <= 4


def admission_order(queue):
    while queue:
        queue.admit(request := next(queue.candidates()))
        yield request


def test_equal_calls_go_in_their_order_and_a_prompts_choices_go_together():
    queue = WaitingQueue()
    calls = [[request_of(prompt) for _ in range(3)] for prompt in random_prompts([100] * 5)]
    for call in calls:
        queue.add(call)
    assert list(admission_order(queue)) == [request for call in calls for request in call]


def test_calls_of_many_prompts_share_the_tokens_equally():
    queue = WaitingQueue()
    long, short = ([request_of(prompt) for prompt in random_prompts([length] * 100)] for length in (100, 10))
    queue.add(long)
    queue.add(short)
    first = list(itertools.islice(admission_order(queue), 88))
    assert sum(request in long for request in first) == pytest.approx(8, abs=1)


@given(st.integers(1, 400), st.lists(st.integers(1, 30), min_size=1, max_size=8))
def test_no_more_tokens_pass_a_request_than_its_deadline_allows(length, lengths):
    queue, numbers, passed = WaitingQueue(), itertools.count(), 0
    for each in lengths:
        queue.add([request_of([next(numbers)] * each)])
    queue.add([large := request_of([-1] * length)])
    for request in admission_order(queue):
        if request is large:
            break
        passed += request.prompt_length
        queue.add([request_of([next(numbers)] * request.prompt_length)])
    assert passed <= length * (len(lengths) + 1) + sum(lengths)
