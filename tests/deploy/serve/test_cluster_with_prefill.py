"""Prefill apart from decode, on a Ray cluster of two nodes. The prefill node is killed under load."""

import os
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
from ray import serve
from ray.cluster_utils import Cluster

from tests.runtime.api.http.serving import ROOT, Site
from tests.runtime.executors.support import FAULTS, SECOND_NODE, kill_whole_node
from tests.support import random_prompts, spare_port, token_ids, wait_until
from vattn import LLM, SamplingParams
from vattn.deploy.serve import build

ENGINE = {"device": "cpu", "dtype": "float32", "max_model_len": 512, "max_num_batched_tokens": 32}
ENGINE |= {"kv_cache_memory": "64MiB", "distributed_executor_backend": "uni"}  # A worker is then on its replica's node.
PREFILL = {"num_prefill_replicas": 1, "min_remote_prefill_tokens": 30, "kv_transfer_timeout": 600}
COMPLETIONS, SAMPLING = "/v1/completions", {"seed": 1, "temperature": 0.5, "max_tokens": 24, "ignore_eos": True}


@pytest.fixture
def nodes(monkeypatch):
    # pytest's folders are too deep for the paths of Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)
        monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        monkeypatch.setattr(serve.context, "_global_client", None)  # `serve.shutdown` would take ten seconds.
        head = {"num_cpus": 0, "resources": {"first": 1}, "include_dashboard": False}
        nodes = Cluster(initialize_head=True, head_node_args=head)
        try:
            ray.init(nodes.address, log_to_driver=False)
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()


def deploy(arguments, port):
    application = build(arguments)
    engine, *_, prefill = application._bound_deployment.init_args
    for each, node in (application, "first"), (engine, "first"), (prefill, "second"):
        options = {"num_cpus": 0, "resources": {node: 0.01}}
        each._bound_deployment = each._bound_deployment.options(ray_actor_options=options)
    serve.start(http_options={"host": "127.0.0.1", "port": port}, proxy_location="HeadOnly")
    serve.run(application)


def test_the_tokens_are_one_ranks_also_when_the_prefill_node_is_killed(nodes, wordy, tmp_path, monkeypatch):
    def check(lengths):
        prompts = random_prompts(lengths, seed=sum(lengths))
        choices = site.ok(COMPLETIONS, {"prompt": prompts, "return_token_ids": True} | SAMPLING)["choices"]
        wanted = single.generate(prompts, SamplingParams(**SAMPLING))
        assert [[each["token_ids"]] for each in choices] == token_ids(wanted)

    def by_role(name):
        samples = [each for each in site.samples(f"vattn:{name}") if each.name == f"vattn:{name}"]
        return {"prefill" if "prefill-" in each.labels["engine"] else "decode": each.value for each in samples}

    def transfers_after_a_probe():
        site.ok(COMPLETIONS, {"prompt": [7] * 40, "max_tokens": 1, "cache_salt": uuid.uuid4().hex})
        return by_role("kv_transfers_total")["decode"]

    monkeypatch.setenv("VATTN_TEST_STOP", str(stop := tmp_path / "stop"))
    node = nodes.add_node(num_cpus=0, resources={"second": 1}, node_ip_address=SECOND_NODE)
    monkeypatch.delenv("VATTN_TEST_STOP")
    site = Site(spare_port())
    deploy({"model": wordy, "attention_backend": f"{FAULTS}:StopsInLongPrompts"} | ENGINE | PREFILL, site.port)

    with LLM(wordy, **ENGINE) as single, ThreadPoolExecutor() as threads:
        wait_until(transfers_after_a_probe)  # The decode replica learns within a second that the other is ready.
        fallbacks = by_role("kv_transfer_fallbacks_total")["decode"]
        for _ in range(2):
            check([200, 12, 90])
            wait_until(lambda: by_role("num_requests_running") == {"decode": 0, "prefill": 0})
            site.ok("/reset_prefix_cache", b"")
        received = 39 + 2 * (199 + 89)
        assert by_role("kv_transfers_total") == {"decode": 5, "prefill": 5}
        assert by_role("kv_transfer_tokens_total") == {"decode": received, "prefill": received}
        assert by_role("prefix_cache_hits_total") == {"decode": 0, "prefill": 0}

        stop.touch()
        answered = threads.submit(check, [300, 15, 250])
        wait_until(lambda: by_role("kv_transfer_tokens_total")["decode"] > received)
        kill_whole_node(nodes, node)
        answered.result()
        check([120, 5])
        assert by_role("kv_transfer_fallbacks_total") == {"decode": fallbacks + 3}
        site.ok("/health")
