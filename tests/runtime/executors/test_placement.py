"""Finding a place in the cluster. Its GPUs are only declared, so nothing here loads a model."""

import contextlib
import math
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray

from tests.runtime.executors.support import SECOND_NODE, placement_groups, split
from tests.support import wait_until
from vattn import LLM, ConfigError
from vattn.runtime.config import EngineConfig
from vattn.runtime.executors import ray_cluster
from vattn.runtime.executors.ray_ranks import RayRanks
from vattn.workers.transport.rank_process import Placement


def test_a_size_that_does_not_divide_the_heads_is_refused_with_those_that_do(tiny):
    with pytest.raises(ConfigError, match="The sizes that do are 1, 2, 4, 8"):
        split(tiny, 3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "need 4 GPUs, but the Ray cluster has 2"),
        ({"device": "cuda:1"}, "Ray chooses the GPUs"),
        ({"device": "cuda:64", "distributed_executor_backend": "mp"}, "need 4 GPUs from cuda:64 on"),
    ],
)
def test_gpus_that_are_not_there_are_refused_without_a_wait(on_ray, tiny, settings, message):
    with pytest.raises(ConfigError, match=message):
        LLM(tiny, tensor_parallel_size=4, **settings)


def test_gpus_that_others_hold_are_waited_for_as_long_as_stated(on_ray, tiny, caplog):
    with ray_cluster.reserve(1, on_gpu=True, timeout=60):
        wait_until(lambda: ray.available_resources().get("GPU") == 1)
        with pytest.raises(ConfigError, match=r"need 2 GPUs, but after 0\.5 s the Ray cluster has 1 free"):
            LLM(tiny, tensor_parallel_size=2, placement_timeout=0.5)
    assert "Waiting up to 0.5 s for 2 free GPUs" in caplog.text


def test_ctrl_c_just_as_a_place_is_asked_for_gives_it_up(on_ray, monkeypatch, ctrl_c):
    def interrupted(*arguments):
        group = ask(*arguments)
        ctrl_c()
        time.sleep(0.2)
        return group

    ask = ray_cluster.placement_group
    monkeypatch.setattr(ray_cluster, "placement_group", interrupted)
    with pytest.raises(KeyboardInterrupt), ray_cluster.reserve(4, on_gpu=True, timeout=60):
        pass
    wait_until(lambda: not placement_groups())


def test_each_rank_sees_its_groups_gpus_and_knows_its_own(on_ray):
    with contextlib.ExitStack() as cleanup:
        ranks = RayRanks(EngineConfig("none", tensor_parallel_size=4, ranks_per_gpu=2), cleanup)
    assert ranks.device == "cuda"
    assert sorted(gpus := ranks.placements[0].gpus) == ["0", "1"]
    assert ranks.placements == [Placement(SECOND_NODE, gpus, gpu, ranks_on_device=2) for gpu in (0, 0, 1, 1)]


def test_a_node_that_joins_ends_the_wait_and_a_managed_cluster_gets_the_long_one(on_ray, monkeypatch):
    def nodes_of(count, timeout):
        with ray_cluster.reserve(count, on_gpu=True, timeout=timeout):
            return set(placement_groups()[0]["bundles_to_node_id"].values())

    monkeypatch.setenv("RAY_NODE_TYPE_NAME", "gpu-group")  # as KubeRay and `ray up` start a node
    monkeypatch.setattr(ray_cluster, "AUTOSCALING_WAIT_SECONDS", 0.25)
    with ThreadPoolExecutor() as threads, contextlib.ExitStack() as cleanup:
        waiting = threads.submit(nodes_of, 3, 120)
        wait_until(placement_groups)
        cleanup.callback(wait_until, lambda: ray_cluster.max_gpus() == 2)
        cleanup.callback(on_ray.remove_node, on_ray.add_node(num_cpus=0, num_gpus=1))
        assert len(waiting.result()) == 2
        assert ray_cluster.max_gpus() == math.inf
        with pytest.raises(ConfigError, match=r"need 8 GPUs, but after 0\.25 s"):
            nodes_of(8, None)


def test_a_ray_address_where_nothing_listens_is_an_error(monkeypatch):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", address := f"127.0.0.1:{unused.getsockname()[1]}")
        code = "from vattn.runtime.executors import ray_cluster\nwith ray_cluster.connect(): pass"
        stderr = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=100).stderr
    assert f"ConfigError: Could not join the Ray cluster at RAY_ADDRESS={address}" in stderr
