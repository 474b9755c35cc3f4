"""Recurrent states in the whole engine: after each kind of hit, preemption and loss, it still equals transformers."""

import pytest

from tests.families import HYBRIDS
from tests.runtime.api.http.serving import in_thread
from tests.runtime.cache.hybrids import check_every_kind_of_hit, checked, save_hybrid
from tests.runtime.engine.replicas import harm_under_load
from tests.runtime.executors.support import rank_process, split
from tests.support import assert_greedy, greedy, random_prompts
from vattn import LLM
from vattn.cli.top_view import Reading, view

SETTINGS = {"page_size": 4096, "max_num_batched_tokens": 48, "kv_cache_memory": "16MiB"}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {family: save_hybrid(tmp_path_factory.mktemp(family), family) for family in HYBRIDS}


@pytest.mark.parametrize("family", HYBRIDS)
def test_every_kind_of_hit(models, family):
    with LLM(models[family], device="cpu", **SETTINGS) as llm:
        check_every_kind_of_hit(llm, models[family])


def test_every_kind_of_hit_on_two_ranks_and_a_stream_that_outlives_one(models):
    model = models["qwen3_next"]
    with split(model, backend="mp", **SETTINGS) as llm:
        check_every_kind_of_hit(llm, model)
        harm_under_load(llm, rank_process(llm, 1).kill)
        pieces = llm.stream(*random_prompts([40]), greedy(40))
        result = next(pieces)
        for piece in pieces:
            result.add(piece)
        assert llm.stats().restarts == 1
    assert_greedy(model, result)


@pytest.mark.parametrize(
    ("family", "layout"), list(zip(HYBRIDS, ["interleaved", "per-layer", "interleaved"], strict=True))
)
def test_preempted_requests_come_out_the_same(models, family, layout):
    with LLM(models[family], device="cpu", kv_layout=layout, **SETTINGS | {"kv_cache_memory": "256KiB"}) as llm:
        results = llm.generate(random_prompts([20, 30, 10]), greedy(150, logprobs=1))
        assert llm.stats().preemptions
    checked(models[family], results)


def test_a_state_comes_back_from_host_memory(models):
    model, (prompt, *others) = models["qwen3_5_text"], random_prompts([100, 450, 450, 450])
    with LLM(model, device="cpu", kv_offloading_size="8MiB", **SETTINGS | {"kv_cache_memory": "512KiB"}) as llm:
        for each in (prompt, *others):
            llm.generate(each, greedy(2))
        assert not any(slot.cached == 99 for slot in llm._frontend.engine._scheduler.ledger.slots)
        assert checked(model, llm.generate(prompt, greedy(6, logprobs=3))) == [99]


def test_the_metrics_and_top_show_snapshots(models):
    with LLM(models["qwen3_5_text"], device="cpu", **SETTINGS) as llm, in_thread(llm) as site:
        llm.generate(random_prompts([40]), greedy(4))
        values = {sample.name: sample.value for sample in site.samples()}
        assert (values["vattn:snapshots"], values["vattn:snapshot_state_bytes"]) == (2, 2 * llm.stats().state_bytes)
        reading = Reading(0, "model", site.ok("/status")["engines"])
    assert "■ 0 running  □ 2 in snapshots" in view("", reading, reading, 100, 40).plain
