"""The clock is simulated, so no test here depends on the machine's speed."""

from array import array
from types import SimpleNamespace

import numpy as np
import pytest

from tests.runtime.scheduling.rig import Rig
from tests.support import random_prompts
from vattn import SamplingParams
from vattn.runtime.scheduling import scheduler, step_timer, token_budget
from vattn.runtime.scheduling.images import PromptImage
from vattn.runtime.scheduling.queue import WaitingQueue
from vattn.runtime.scheduling.request import Request
from vattn.runtime.scheduling.step_timer import StepTimer


def timer_after(steps):
    """Each step has its tokens and its seconds. All were sent at the start, so each waited for the one before it."""
    timer, now = StepTimer(0.08), 0.0
    for tokens, seconds in steps:
        timer.record(tokens, 0, now := now + seconds)
    return timer


def test_small_steps_give_no_limit():
    assert timer_after([(8, 0.02), (256, 0.025)]).max_tokens is None


def test_the_limit_is_a_whole_number_of_tiles_and_leaves_out_the_wait_for_earlier_steps():
    assert timer_after([(8, 0.5), (1536, 0.13)]).max_tokens == 896


def test_the_time_of_an_idle_engine_does_not_count():
    timer = StepTimer(0.08)
    timer.record(1536, 60, 60.13)
    assert timer.max_tokens == 896


def test_one_slow_step_changes_nothing_but_a_lasting_change_does():
    usual, slow = (1536, 0.13), (1536, 0.26)
    assert timer_after([usual, slow]).max_tokens == 896
    assert timer_after([usual] * 9 + [slow] * 3).max_tokens == 384


@pytest.mark.parametrize(
    ("seconds", "streaming", "size"),
    [(10.5, True, 10), (0.5, True, 4), (99, True, 20), (0, True, 20), (10.5, False, 32)],
)
def test_beside_a_stream_even_a_backlog_gets_steps_within_the_time_but_never_none(
    monkeypatch, seconds, streaming, size
):
    """A token takes a second."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(scheduler, "time", clock)
    monkeypatch.setattr(token_budget, "MAX_STEP_TOKENS_WHILE_STREAMING", 12)
    for module in step_timer, token_budget:
        monkeypatch.setattr(module, "EFFICIENT_STEP_TOKENS", 4)
        monkeypatch.setattr(module, "MATMUL_TILE_ROWS", 1)
    rig = Rig(stream_step_seconds=seconds)
    run = rig.worker.run

    def run_slowly(step, labels):
        clock.now += sum(step.counts)
        return run(step, labels)

    rig.worker.run = run_slowly
    reader = rig.add([1] * 30, 100)
    reader.streaming = streaming
    while not reader.num_computed_tokens:
        rig.step()
    for prompt in random_prompts([28] * 3):
        rig.add(prompt)
    assert max(sum(rig.step().step.counts) for _ in range(3)) == size


@pytest.mark.parametrize("timed_limit", [None, 0, 896])
@pytest.mark.parametrize(("streams", "drafts", "image"), [(300, 0, 256), (1, 0, 1120), (500, 0, 1120), (128, 3, 0)])
def test_a_lowered_budget_has_room_for_a_prompt_beside_drafts_and_for_a_whole_image(
    streams, drafts, image, timed_limit
):
    def request(length):
        return Request(array("i", [1] * length), SamplingParams(), 9, 0, frozenset())

    running, waiting, prompt = [request(1) for _ in range(streams)], WaitingQueue(True, False), request(image + 20)
    for each in running:
        each.streaming, each.req_id = True, 0
    prompt.images = [PromptImage(None, np.arange(5, 5 + image), is_whole=True)] if image else ()
    waiting.add([prompt])
    budget = token_budget.token_budget(running, waiting, 1, 8192, drafts, timed_limit)
    assert streams * (1 + drafts) + max(image, 20) <= budget < 8192
