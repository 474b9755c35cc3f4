"""Policies of the scheduler. That its steps are sound is the state machine's to show."""

import pytest

from tests.runtime.scheduling.rig import GEOMETRY, Rig, call_of
from tests.runtime.scheduling.simulated_worker import Device
from tests.support import random_prompts
from vattn.runtime.scheduling import token_budget


def test_a_next_turn_continues_in_place_with_no_alias_and_no_copy():
    rig = Rig()
    first, before = rig.run(random_prompts([50])[0], 10)
    second, after = rig.run([*first.tokens, 1, 2, 3])
    assert (second.cached_tokens, after[0].step.req_ids) == (59, before[0].step.req_ids)
    assert not after[0].plan.copies
    assert not any(call.HasField("source") for call in after[0].step.memory.now)


def test_a_requests_tokens_are_counted_by_the_time_that_its_reader_is_woken():
    rig, counts = Rig(), []
    request = rig.add([1, 2, 3], 3)
    request.streaming, request.notify = True, lambda: counts.append(rig.scheduler.stats.generation_tokens)
    while not request.finish_reason:
        rig.step()
    assert counts == [1, 2, 3]


def test_steps_that_yield_several_tokens_give_the_same_output_in_fewer_steps():
    (plain, many), (drafted, few) = (Rig(draft_tokens=drafts).run([1, 2, 3], 60) for drafts in (0, 3))
    assert (drafted.tokens, drafted.finish_reason) == (plain.tokens, "length")
    assert len(few) < len(many) * 2 // 3


def test_decoding_never_waits_for_a_mapping():
    _, steps = Rig().run([1, 2, 3], 200)
    assert [each.plan.now for each in steps[1:]] == [[]] * 199


def test_the_least_recently_used_prefix_loses_its_tail_first():
    rig, (old, recent, new) = Rig(pool_tokens=112), random_prompts([48, 48, 32])
    for prompt in (old, recent, new):
        rig.run(prompt)
    assert rig.run(recent)[0].cached_tokens == 47
    assert rig.run(old)[0].cached_tokens == 32


def test_two_engines_that_each_hold_half_of_what_they_need_both_finish():
    device = Device()
    rigs = [Rig(device=device), Rig(device=device)]
    requests = [rig.add(prompt) for rig, prompt in zip(rigs, random_prompts([200, 200]), strict=True)]
    for rig, tokens in zip(rigs, (110, 220), strict=True):
        device.capacity = GEOMETRY.bytes_for(tokens)
        for _ in range(3):
            rig.step()
    assert all(rig.scheduler.waiting and rig.worker.pool.size for rig in rigs)
    for _ in range(200):
        for rig in rigs:
            rig.step(shrink=True)  # memory is low
    assert [request.finish_reason for request in requests] == ["length", "length"]


def tokens_by_step(rig, requests):
    steps = []
    while not all(request.finish_reason for request in requests):
        steps.append(sum(rig.step().step.counts))
    return [tokens for tokens in steps if tokens]


def test_a_paced_call_begins_with_its_longest_output_and_spreads_the_other_prompts_over_it(monkeypatch):
    monkeypatch.setattr(token_budget, "EFFICIENT_STEP_TOKENS", 4)
    rig = Rig()
    steps = tokens_by_step(rig, call_of(rig, [100, 100, 32], [5, 10, 60]))
    assert len(steps) == 60  # no more than the longest takes alone
    assert max(steps[1:]) == 8


def test_with_scheduling_by_max_tokens_off_a_call_runs_in_its_own_order_at_the_full_budget(monkeypatch):
    monkeypatch.setattr(token_budget, "EFFICIENT_STEP_TOKENS", 4)
    rig = Rig(by_max_tokens=False)
    requests = call_of(rig, [100, 100, 32], [5, 10, 60])
    assert tokens_by_step(rig, requests)[:7] == [32] * 7
    assert sorted(requests, key=lambda request: request.last_token_time) == requests


@pytest.mark.parametrize(("outputs", "streaming"), [([60, 60, 60], False), ([60, 10, 5], True)])
def test_prompts_do_not_wait_if_that_would_end_the_call_later_or_someone_reads_along(monkeypatch, outputs, streaming):
    monkeypatch.setattr(token_budget, "EFFICIENT_STEP_TOKENS", 4)
    rig = Rig()
    assert tokens_by_step(rig, call_of(rig, [32, 100, 100], outputs, streaming))[:7] == [32] * 7


def test_the_room_left_in_the_context_is_no_forecast_to_pace_prompts_by(monkeypatch):
    monkeypatch.setattr(token_budget, "EFFICIENT_STEP_TOKENS", 4)
    rig = Rig()
    assert tokens_by_step(rig, call_of(rig, [32, 150, 200], [224, 106, 56], open_ended=True))[:11] == [32] * 11


def test_a_paced_prompt_is_mapped_one_of_its_own_steps_ahead(monkeypatch):
    monkeypatch.setattr(token_budget, "EFFICIENT_STEP_TOKENS", 4)
    rig = Rig()
    paced, _ = call_of(rig, [60, 32], [5, 100])  # too short for a large page
    while paced.num_computed_tokens < 10:
        rig.step()
    assert 0 < rig.scheduler.ledger.slots[paced.req_id].capacity - paced.num_computed_tokens <= 8


def test_another_call_does_not_wait_for_a_paced_call(monkeypatch):
    monkeypatch.setattr(token_budget, "EFFICIENT_STEP_TOKENS", 4)
    rig = Rig()
    call_of(rig, [200, 32], [5, 100])
    for _ in range(6):
        rig.step()
    assert len(rig.run([1] * 10)[1]) == 1


@pytest.fixture
def streaming_rig(monkeypatch):
    """One request is being streamed."""
    for name, tokens in {
        "EFFICIENT_STEP_TOKENS": 4,
        "MATMUL_TILE_ROWS": 2,
        "MAX_STEP_TOKENS_WHILE_STREAMING": 12,
    }.items():
        monkeypatch.setattr(token_budget, name, tokens)
    rig = Rig()
    reader = rig.add([1] * 30, 100)
    reader.streaming = True
    while not reader.num_computed_tokens:
        rig.step()
    assert reader.num_computed_tokens == 30  # its own prompt is not held up
    return rig


def sizes_with_prompts(rig, steps):
    return [size for _ in range(steps) if (size := sum(rig.step().step.counts)) > 1]


@pytest.mark.parametrize(("prompts", "size"), [([200], 12), ([7, 7], 8), ([200] * 3, 20), ([200] * 7, 20)])
def test_steps_stay_short_for_a_stream_and_end_with_a_prompt_unless_many_could_start(streaming_rig, prompts, size):
    for prompt in random_prompts(prompts):
        streaming_rig.add(prompt)
    assert sizes_with_prompts(streaming_rig, 4)[0] == size


def test_a_paced_call_in_a_hurry_does_not_hold_up_a_stream(streaming_rig):
    call_of(streaming_rig, [4, 200], [12, 2])
    assert max(sizes_with_prompts(streaming_rig, 12)) == 12


def test_beside_a_stream_a_prompt_of_more_than_half_a_short_step_still_passes_a_long_one(streaming_rig):
    long, medium = random_prompts([250, 14])
    first = streaming_rig.add(long)
    while not first.num_computed_tokens:
        streaming_rig.step()
    assert len(streaming_rig.run(medium)[1]) <= 2
    assert sizes_with_prompts(streaming_rig, 1) == [12]


def test_short_prompts_pass_long_ones_and_leave_them_half_of_each_step():
    rig = Rig()
    first, second = (rig.add(prompt) for prompt in random_prompts([250, 250]))
    while not first.num_computed_tokens:
        rig.step()
    for token in range(12):  # until the rest of the first fits a step
        before = first.num_computed_tokens
        assert len(rig.run([token] * 16)[1]) == 1
        assert (first.num_computed_tokens, second.num_computed_tokens) == (before + 16, 0)
    for token in range(20):
        rig.run([token + 20] * 16)
    assert second.finish_reason == "length"


def test_a_request_that_passed_a_long_prompt_decodes_at_every_step():
    rig = Rig()
    long = rig.add(random_prompts([250])[0])
    while not long.num_computed_tokens:
        rig.step()
    assert len(rig.run([1, 2, 3], 5)[1]) == 5
    assert not long.finish_reason


@pytest.mark.parametrize("isolated", [False, True])
def test_a_long_prompt_leaves_nothing_to_a_short_one_that_cannot_be_admitted(isolated):
    rig = Rig()
    decoding = [] if isolated else [rig.add([token], 100) for token in range(3)]
    long = rig.add(random_prompts([250])[0])
    if isolated:
        rig.scheduler.isolate(long)
    while not long.num_computed_tokens:
        rig.step()
    rig.add([5] * 10)
    assert rig.step().step.counts == [1] * len(decoding) + [32 - len(decoding)]
