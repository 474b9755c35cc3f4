"""Where snapshots are taken and which are evicted, with the real scheduler and a worker that checks every state."""

import random
from array import array
from dataclasses import replace

import pytest

from tests.runtime.scheduling.rig import GEOMETRY, Rig
from tests.support import random_prompts
from vattn import SamplingParams
from vattn.kvmem.spec import CacheSpec, StateSpec
from vattn.runtime.cache import snapshots
from vattn.runtime.cache.keys import namespace
from vattn.runtime.cache.prefix_index import PrefixIndex
from vattn.runtime.scheduling.request import Request
from vattn.runtime.text.chat.prompt_end import last_shared_position

HYBRID = replace(GEOMETRY, specs=(StateSpec(((1,),), (1,)), *GEOMETRY.specs), slots=32)  # a state costs 64 tokens
SLIDING = replace(GEOMETRY, specs=(CacheSpec(1, 1, 1, window=8), *GEOMETRY.specs), slots=32)
THINK, NEWLINE = 1000, 1001
THOUGHT = [THINK, NEWLINE]
both_kinds = pytest.mark.parametrize("geometry", [HYBRID, SLIDING], ids=["state", "window"])


def add(rig, prompt, output=40, tools=True):
    request = Request(array("i", prompt), SamplingParams(), output, 0, frozenset())
    request.snapshot_position = last_shared_position(prompt, {"<think>": THINK})
    request.output_is_dropped = not tools
    rig.scheduler.add(request)
    return request


def finish(rig):
    while rig.scheduler.running or rig.scheduler.waiting:
        rig.step()


def ask(rig, prompt, output=40, tools=True):
    request = add(rig, prompt, output, tools)
    finish(rig)
    return request


@both_kinds
def test_a_next_turn_hits_all_of_the_last_one(geometry):
    rig, (prompt, more) = Rig(geometry=geometry), random_prompts([50, 30])
    assert ask(rig, [*ask(rig, prompt).tokens, *more]).cached_tokens == 50 + 39


@both_kinds
def test_a_next_turn_without_the_thought_hits_up_to_it(geometry):
    rig, (prompt, answer) = Rig(geometry=geometry), random_prompts([50, 30])
    ask(rig, prompt + THOUGHT)
    assert ask(rig, prompt + answer + THOUGHT).cached_tokens == 50


@both_kinds
def test_a_prompt_can_be_sent_again_and_extended_any_number_of_times(geometry):
    rig, (prompt, *endings) = Rig(geometry=geometry), random_prompts([50, 30, 30])
    ask(rig, prompt)
    assert [ask(rig, prompt + ending).cached_tokens for ending in ([], *endings, [])] == [49] * 4


@both_kinds
def test_choices_compute_their_prompt_once(geometry):
    rig, (prompt,) = Rig(geometry=geometry), random_prompts([90])
    choices = [add(rig, prompt) for _ in range(6)]  # more than run at once
    finish(rig)
    assert [each.cached_tokens for each in choices] == [0, *[89] * 5]


@both_kinds
def test_a_system_prompt_is_a_hit_from_its_third_use(geometry):
    rig, (system, *questions) = Rig(2000, geometry=geometry), random_prompts([60, 30, 30, 3, 30])
    assert [ask(rig, system + question).cached_tokens for question in questions] == [0, 0, 60, 60]


@both_kinds
def test_prompts_that_wait_together_compute_their_system_prompt_once(geometry):
    rig, (system, *questions) = Rig(2000, geometry=geometry), random_prompts([90, *[30] * 6])
    requests = [add(rig, system + question) for question in questions]
    finish(rig)
    assert [each.cached_tokens for each in requests] == [0, *[90] * 5]


def test_a_long_prompt_has_snapshots_between_its_chunks(monkeypatch):
    monkeypatch.setattr(snapshots, "INTERVAL_IN_STATES", 0)
    monkeypatch.setattr(snapshots, "MIN_INTERVAL", 60)
    rig, (document, question) = Rig(2000, geometry=HYBRID), random_prompts([200, 10])
    ask(rig, document, 1)
    assert ask(rig, document[:150] + question, 1).cached_tokens == 128


def test_a_state_that_the_second_step_took_past_a_stop_is_cached_with_the_stop():
    rig, (prompt,) = Rig(geometry=HYBRID), random_prompts([30])
    request = add(rig, prompt)
    while len(request.tokens) < 35:
        rig.step()
    in_flight = rig.scheduler.schedule()
    rig.scheduler.finish(request, "abort")
    rig.scheduler.record(in_flight, rig.worker.run(in_flight.step, {}))
    assert ask(rig, [*request.tokens, 1, 2]).cached_tokens == len(request.tokens) == 35


@pytest.mark.parametrize("tools", [True, False])
def test_one_long_conversation_does_not_evict_another(tools):
    rig, (quiet, busy, *answers) = Rig(900, geometry=HYBRID), random_prompts([30, 30, *[20] * 8])
    ask(rig, quiet + THOUGHT, 20, tools)
    for answer in answers:
        ask(rig, busy + THOUGHT, 20, tools)
        busy += answer
    assert ask(rig, quiet + answers[0]).cached_tokens == 30


def test_the_start_of_a_tool_loop_is_kept_until_its_thoughts_are_dropped():
    rig, (question, *results) = Rig(800, geometry=HYBRID), random_prompts([30, *[16] * 7])
    prompt = question
    for result in results:
        prompt = [*ask(rig, prompt + THOUGHT, 8).tokens, *result]
    assert ask(rig, question + results[0]).cached_tokens == 30


def test_short_prompts_are_evicted_before_a_long_one_that_is_older():
    rig, (long, *short) = Rig(1000, geometry=HYBRID), random_prompts([240, *[20] * 12])
    for prompt in (long, *short):
        ask(rig, prompt, 2)
    assert [ask(rig, prompt, 2).cached_tokens for prompt in (long, short[0])] == [239, 0]


def test_a_snapshot_that_does_not_fit_is_given_up():
    rig, (prompt,) = Rig(100, geometry=HYBRID), random_prompts([60])
    ask(rig, prompt)
    assert rig.scheduler.stats.preemptions == 0


def test_a_state_comes_back_from_host_memory_at_its_very_token():
    rig, (prompt, *others) = Rig(600, geometry=HYBRID, host_blocks=400), random_prompts([61, 200, 200, 200])
    for each in (prompt, *others):
        ask(rig, each, 4)
    assert not any(rig.scheduler.slots._index.prefixes_of(namespace(None) + array("i", prompt).tobytes()))
    assert ask(rig, prompt).cached_tokens == 60


def test_the_index_finds_every_prefix_and_every_extension():
    chance, index = random.Random(0), PrefixIndex()
    keys = [namespace(None) + array("i", chance.choices(range(2), k=chance.randint(1, 6))).tobytes() for _ in range(60)]
    for req_id, key in enumerate(keys[:40]):
        index.put(req_id, key)
    for key in keys:
        found = list(index.prefixes_of(key))
        assert {req_id for req_id, _ in found} == {n for n, other in enumerate(keys[:40]) if key.startswith(other)}
        assert [length for _, length in found] == sorted((length for _, length in found), reverse=True)
        assert set(index.extensions_of(key)) == {n for n, other in enumerate(keys[:40]) if other.startswith(key)}
