"""Prefill apart from decode, on a Ray cluster of two nodes. The second node joins late, and is killed under load."""

import os
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
from ray import serve
from ray.cluster_utils import Cluster

from tests.deploy.serve.cluster import wait_for_processes
from tests.runtime.api.http.serving import ROOT, Site
from tests.runtime.executors.support import FAULTS, SECOND_NODE, kill_whole_node
from tests.support import random_prompts, spare_port, token_ids, wait_until
from vattn import LLM, SamplingParams
from vattn.deploy.serve import build

ENGINE = {
    "max_model_len": 512,
    "device": "cpu",
    "dtype": "float32",
    "max_num_batched_tokens": 32,
    "kv_cache_memory": "64MiB",
}
COMPLETIONS, SAMPLING = "/v1/completions", {"seed": 1, "temperature": 0.5, "max_tokens": 24, "ignore_eos": True}


@pytest.fixture
def nodes(monkeypatch):
    # pytest's folders are too deep for the paths of Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)
        monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        monkeypatch.setattr(serve.context, "_global_client", None)  # `serve.shutdown` would take ten seconds.
        nodes = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
        try:
            ray.init(nodes.address, log_to_driver=False)
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()


def test_the_tokens_are_one_ranks_before_a_prefill_node_joins_while_it_runs_and_when_it_is_killed(
    nodes, wordy, tmp_path, monkeypatch
):
    def check(lengths):
        prompts = random_prompts(lengths, seed=sum(lengths))
        choices = site.ok(COMPLETIONS, {"prompt": prompts, "return_token_ids": True} | SAMPLING)["choices"]
        assert [[each["token_ids"]] for each in choices] == token_ids(
            single.generate(prompts, SamplingParams(**SAMPLING))
        )

    def by_role(name):
        samples = [each for each in site.samples(f"vattn:{name}") if each.name == f"vattn:{name}"]
        return {"prefill" if "prefill-" in each.labels["engine"] else "decode": each.value for each in samples}

    def transfers_after_a_probe():
        site.ok(COMPLETIONS, {"prompt": [7] * 40, "max_tokens": 1, "cache_salt": uuid.uuid4().hex})
        return by_role("kv_transfers_total")["decode"]

    site = Site(spare_port())
    arguments = {"model": wordy, "num_prefill_replicas": 1, "min_remote_prefill_tokens": 30, "kv_transfer_timeout": 600}
    application = build(arguments | ENGINE | {"attention_backend": f"{FAULTS}:StopsInLongPrompts"})
    # The head's one core goes to the decode replica's worker, and the prefill replica waits for the other node.
    engine, *_, prefill = application._bound_deployment.init_args
    for each, resource in (
        (application, "node:__internal_head__"),
        (engine, "node:__internal_head__"),
        (prefill, "second"),
    ):
        options = {"num_cpus": 0, "resources": {resource: 0.01}}
        each._bound_deployment = each._bound_deployment.options(ray_actor_options=options)
    serve.start(http_options={"host": "127.0.0.1", "port": site.port}, proxy_location="HeadOnly")
    serve.run_many([serve.RunTarget(application)], wait_for_applications_running=False)

    with LLM(wordy, **ENGINE) as single, ThreadPoolExecutor() as threads:
        wait_for_processes(lambda: site.send("/health")[0] == 200)
        check([100, 9, 70])
        assert by_role("kv_transfer_fallbacks_total") == {"decode": 2}

        monkeypatch.setenv("VATTN_TEST_STOP", str(stop := tmp_path / "stop"))
        node = nodes.add_node(num_cpus=1, resources={"second": 1}, node_ip_address=SECOND_NODE)
        wait_for_processes(lambda: "prefill" in by_role("kv_transfers_total"))
        wait_until(transfers_after_a_probe)
        site.ok("/reset_prefix_cache", b"")
        check([200, 12, 90])
        wait_until(lambda: by_role("kv_transfers_total") == {"decode": 3, "prefill": 3})
        assert by_role("kv_transfer_tokens_total") == dict.fromkeys(["decode", "prefill"], 39 + 199 + 89)
        site.ok("/sleep", b"")
        assert by_role("kv_cache_mapped_bytes") == {"decode": 0, "prefill": 0}
        site.ok("/wake_up", b"")
        wait_until(lambda: transfers_after_a_probe() == 4)
        fallbacks, received = (by_role(f"kv_transfer_{each}_total")["decode"] for each in ("fallbacks", "tokens"))

        stop.touch()
        answered = threads.submit(check, [300, 15, 250])
        wait_until(lambda: by_role("kv_transfer_tokens_total")["decode"] > received)
        kill_whole_node(nodes, node)
        answered.result()
        assert by_role("kv_transfer_fallbacks_total") == {"decode": fallbacks + 2}
        check([120, 5, 60])
        site.ok("/health")
