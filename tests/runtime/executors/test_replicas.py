"""Data-parallel replicas on a Ray cluster."""

import contextlib
import threading

import pytest

from tests.runtime.engine.replicas import SMALL, harm_under_load, replicas
from tests.runtime.executors.support import kill_whole_node, placement_groups, split
from tests.support import greedy, random_prompts, token_ids, wait_until
from vattn import LLM, ConfigError, EngineError, SamplingParams
from vattn.runtime.config import EngineConfig
from vattn.runtime.executors import replicas as starting


def test_split_replicas_give_one_workers_tokens_when_a_node_is_killed_under_load(on_ray, tiny):
    prompts = random_prompts([5, 70, 9, 30])
    params = [greedy(24)] * 2 + [SamplingParams(seed=1, max_tokens=24, ignore_eos=True)] * 2
    with LLM(tiny, device="cpu", **SMALL) as single:
        expected = single.generate(prompts, params)
    with contextlib.ExitStack() as kill_node:
        node = on_ray.add_node(num_cpus=2)  # only it and the head have room for a replica
        kill_node.callback(kill_whole_node, on_ray, node)
        with split(tiny, 2, "auto", data_parallel_size=2, max_worker_restarts=0, **SMALL) as llm:
            nodes = [set(group["bundles_to_node_id"].values()) for group in placement_groups()]
            assert (len(nodes), nodes.count({node.node_id})) == (2, 1)
            harm_under_load(llm, kill_node.close)
            results = llm.generate(prompts, params)
            wait_until(lambda: any(replica.error for replica in replicas(llm)))
            assert sorted(replica.stats().finished.total() for replica in replicas(llm)) == [0, 4]
    assert token_ids(results) == token_ids(expected)


def test_more_replicas_than_the_cluster_has_gpus_for_are_refused_with_the_count_that_fits(on_ray, tiny):
    with pytest.raises(ConfigError, match=r"3 engines need 3 GPUs, .* has 2\. Lower --data-parallel-size to 2,"):
        LLM(tiny, data_parallel_size=3)


def test_a_replica_that_cannot_start_ends_the_starts_of_the_others(monkeypatch):
    closed, started = [], threading.Event()

    class Starts:
        """The first replica starts, the second would load for ever, and the third fails."""

        def __init__(self, config, model, replica, check):
            if replica == 0:
                started.set()
            while replica == 1:
                check()
                started.wait(0.01)
            if replica == 2:
                started.wait()
                raise EngineError("a bad disk")

        def close(self):
            closed.append(self)

    monkeypatch.setattr(starting, "RemoteExecutor", Starts)
    with pytest.raises(EngineError, match="a bad disk"):
        starting.start_replicas(EngineConfig("m", data_parallel_size=3, distributed_executor_backend="mp"), None)
    assert len(closed) == 1
