"""Pipeline stages on a Ray cluster of several nodes."""

import contextlib

import pytest
import ray

from tests.runtime.engine.replicas import harm_under_load
from tests.runtime.executors.support import kill_whole_node, placement_groups, split
from tests.support import greedy, random_prompts, token_ids, wait_until
from vattn import LLM, ConfigError, SamplingParams

SMALL = {"max_model_len": 256, "max_num_batched_tokens": 32, "kv_cache_memory": "64MiB"}


def test_split_stages_on_two_nodes_give_one_workers_tokens_when_a_node_is_killed_under_load(on_ray, tiny):
    prompts = random_prompts([5, 70, 9, 30])
    params = [greedy(24)] * 2 + [SamplingParams(seed=1, max_tokens=24, ignore_eos=True)] * 2
    with LLM(tiny, device="cpu", **SMALL) as single:
        expected = single.generate(prompts, params)
    with contextlib.ExitStack() as kill_node:
        node = on_ray.add_node(num_cpus=2)  # Only it and the head have room for a stage.
        kill_node.callback(kill_whole_node, on_ray, node)
        wait_until(lambda: ray.available_resources().get("CPU") == 5)

        def harm():
            kill_node.close()
            wait_until(lambda: ray.cluster_resources()["CPU"] == 3)  # so that the new ranks are not placed there

        with split(tiny, 2, pipeline_parallel_size=2, **SMALL) as llm:
            (group,) = placement_groups()
            assert list(group["bundles"].values()) == [{"CPU": 2}] * 2
            assert set(group["bundles_to_node_id"].values()) == {node.node_id, on_ray.head_node.node_id}
            harm_under_load(llm, harm)
            assert token_ids(llm.generate(prompts, params)) == token_ids(expected)
            assert llm.stats().restarts == 1


def test_a_stage_that_fits_on_no_node_is_refused_without_a_wait(on_ray, tiny, monkeypatch):
    monkeypatch.setattr(ray, "cluster_resources", lambda: {"GPU": 8.0})  # as with three more nodes like the second
    with pytest.raises(ConfigError, match="needs 4 GPUs on one node, but the largest node has 2"):
        LLM(tiny, tensor_parallel_size=4, pipeline_parallel_size=2)
