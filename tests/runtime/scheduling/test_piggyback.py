"""The rig's budget is 32 tokens. Here a step of 8 is bound by memory, and a streamed prompt may take 4 steps.

The first of those is spent waiting for the pool to grow.
"""

import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tests.runtime.scheduling.rig import Rig, call_of
from tests.support import random_prompts
from vattn.runtime.scheduling import piggyback
from vattn.runtime.scheduling.images import PromptImage, ResizedImage
from vattn.workers.spec.model_config import read_model_config


@pytest.fixture(autouse=True)
def _small_sizes(monkeypatch):
    sizes = {"MEMORY_BOUND_TOKENS": 8, "EFFICIENT_STEP_TOKENS": 16, "MIN_GENERATED_TOKENS": 4, "UNSTREAMED_FACTOR": 4}
    for name, size in sizes.items():
        monkeypatch.setattr(piggyback, name, size)


def decoding(requests=1, generated=4, **settings):
    rig = Rig(**{"piggyback_steps": 4} | settings)
    decodes = [rig.add([token], 200) for token in range(requests)]
    while decodes[-1].committed_length <= generated:
        rig.step()
    return rig


def add(rig, length, streaming=True, output=50, seed=0):
    return call_of(rig, [length], [output], streaming, seed=seed)[0]


def chunks(rig, request):
    """Its chunks up to its first token."""
    sizes = []
    while request.committed_length == request.prompt_length:
        scheduled = rig.step()
        sizes += [size for each, size in zip(scheduled.requests, scheduled.step.counts, strict=True) if each is request]
    return sizes


@pytest.mark.parametrize(("length", "sizes"), [(20, [7, 7, 6]), (40, [15, 15, 10]), (150, [31, 31, 23, 23, 23, 19])])
def test_a_streamed_prompt_gets_the_smallest_steps_that_meet_its_deadline(length, sizes):
    rig = decoding()
    assert chunks(rig, add(rig, length)) == sizes


@pytest.mark.parametrize(("output", "steps"), [(50, 10), (8, 7), (1, 4)])
def test_an_unstreamed_prompt_may_take_longer_unless_its_output_must_be_short(output, steps):
    rig = decoding()
    assert len(chunks(rig, add(rig, 70, streaming=False, output=output))) == steps


def test_a_streamed_prompt_keeps_its_deadline_behind_an_unstreamed_one():
    rig = decoding()
    add(rig, 70, streaming=False)
    for _ in range(3):
        rig.step()
    streamed = add(rig, 20, seed=1)
    for _ in range(4):
        rig.step()
    assert streamed.committed_length > 20


@pytest.mark.parametrize("settings", [{"piggyback_steps": 0}, {"generated": 2}])
def test_a_prompt_is_prefilled_at_once_if_it_is_off_or_decoding_has_only_begun(settings):
    rig = decoding(**settings)
    assert chunks(rig, add(rig, 20)) == [20]


def test_a_step_of_many_requests_has_no_time_to_spare(monkeypatch):
    monkeypatch.setattr(piggyback, "MAX_RUNNING", 1)
    rig = decoding(2)
    assert chunks(rig, add(rig, 20)) == [20]


def test_a_long_context_gets_chunks_that_fill_the_gpu(monkeypatch):
    monkeypatch.setattr(piggyback, "MAX_LENGTH_FOR_SMALL_CHUNKS", 19)
    rig = decoding()
    assert chunks(rig, add(rig, 20)) == [15, 5]


def test_cached_tokens_are_no_backlog():
    rig, (prompt,) = decoding(), random_prompts([140])
    rig.run(prompt[:120])
    assert chunks(rig, add(rig, 140)) == [7, 7, 6]


@pytest.mark.parametrize(("decodes", "pool_tokens", "size"), [(1, 1000, 32), (1, 200, 8), (3, 1000, 8)])
def test_requests_that_lack_memory_or_a_sequence_are_no_backlog(decodes, pool_tokens, size):
    rig = decoding(decodes, pool_tokens=pool_tokens)
    first, _ = add(rig, 12), add(rig, 180, seed=1)
    while not first.num_computed_tokens:
        counts = rig.step().step.counts
    assert sum(counts) == size


def test_a_prompt_with_an_image_is_not_slowed():
    rig = decoding()
    request = add(rig, 20)
    request.images = [PromptImage(ResizedImage(b"", 1, 1, 1, b""), np.arange(2, 18, dtype=np.int32), is_whole=True)]
    assert chunks(rig, request) == [20]


def test_a_paced_call_keeps_its_own_plan():
    rig = decoding()
    assert chunks(rig, call_of(rig, [20, 20], [50, 5])[0]) == [20]


@pytest.mark.parametrize("seed", range(4))
def test_no_prompt_is_slowed_in_more_steps_than_allowed_however_others_arrive(seed):
    rig, chance, requests = decoding(), random.Random(seed), []
    for step in range(100):
        if chance.random() < 0.2:
            requests.append(add(rig, chance.randint(2, 60), chance.random() < 0.7, chance.randint(1, 8), seed=step))
        rig.step()
    assert any(each.piggybacked_steps for each in requests)
    assert all(each.piggybacked_steps <= (4 if each.streaming else 8) for each in requests)


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"moe": True},
        {"prefills_in_graphs": False},
        {"pipeline_parallel_size": 2},
        {"speculative_config": 1},
    ],
)
def test_only_a_dense_model_in_cuda_graphs_has_cheap_mixed_steps(tiny, change):
    model = replace(read_model_config(str(tiny)), moe=change.get("moe"))
    plain = {"prefills_in_graphs": True, "pipeline_parallel_size": 1, "speculative_config": None}
    config_and_info = SimpleNamespace(model=model, **plain | change)
    assert piggyback.has_cheap_mixed_steps(config_and_info, config_and_info) == (not change)
