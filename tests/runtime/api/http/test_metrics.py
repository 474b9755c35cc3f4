import json
import re

import pytest

from tests.runtime.api.http.serving import ROOT
from tests.support import wait_until


def test_metrics_count_what_was_served(site):
    wanted = {
        "prompt_tokens_total": 80,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 39,
        "generation_tokens_total": 10,
        "request_success_total": 2,
        "request_prompt_tokens_sum": 80,
        "request_generation_tokens_sum": 10,
        "request_queue_time_seconds_count": 2,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
        "e2e_request_latency_seconds_count": 2,
        "iteration_tokens_total_count": 10,
        "iteration_tokens_total_sum": 40 + 1 + 8,
    }
    before = {name: site.metric(name, model_name="first") for name in wanted}
    buckets = {bound: site.metric("request_prompt_tokens_bucket", le=bound) for bound in ("20.0", "50.0", "+Inf")}
    for _ in range(2):
        site.ok("/v1/completions", {"prompt": [7] * 40, "max_tokens": 5, "ignore_eos": True, "cache_salt": "metrics"})
    wait_until(lambda: {name: site.metric(name) - before[name] for name in wanted} == wanted)
    assert [site.metric("request_prompt_tokens_bucket", le=bound) - was for bound, was in buckets.items()] == [0, 2, 2]
    sizes = [site.metric(f"kv_cache_{name}_bytes") for name in ("live", "running", "mapped", "ceiling", "reserved")]
    assert sizes == sorted(sizes)
    assert site.metric("kv_cache_mapped_bytes") > 0


def test_a_requests_phases_add_up(site):
    def sums():
        return {s.name.removeprefix("vllm:"): s.value for s in site.samples() if s.name.endswith("_sum")}

    before = sums()
    site.ok("/v1/completions", {"prompt": [7] * 9, "n": 3, "max_tokens": 5, "ignore_eos": True})
    added = {name: value - before[name] for name, value in sums().items()}
    phases = ("queue_time", "prefill_time", "decode_time", "inference_time", "time_per_output_token")
    queue, prefill, decode, inference, per_token = (added[f"request_{each}_seconds_sum"] for each in phases)
    assert min(queue, prefill, decode) > 0
    assert queue + prefill == pytest.approx(added["time_to_first_token_seconds_sum"])
    assert (decode, 4 * per_token) == pytest.approx([added["inter_token_latency_seconds_sum"]] * 2)
    assert inference == pytest.approx(prefill + decode)
    assert (added["request_generation_tokens_sum"], added["request_max_num_generation_tokens_sum"]) == (15, 5)


def test_vllms_names_have_the_same_values_and_labels(site):
    site.ok("/v1/completions", {"prompt": [7], "max_tokens": 2})
    samples = site.samples()
    ours = {(s.name, *s.labels.items()): s.value for s in samples}
    (config,) = (s.labels for s in samples if s.name == "vllm:cache_config_info")
    vllms = [s for s in samples if s.name.startswith("vllm:") and s.labels is not config]
    assert all(s.value == ours[s.name.replace("vllm:", "vattn:"), *s.labels.items()] for s in vllms)
    assert all({"model_name": "first", "engine": "0"}.items() <= s.labels.items() for s in vllms)
    read_by_gateways = {"vllm:num_requests_waiting", "vllm:num_requests_running", "vllm:kv_cache_usage_perc"}
    assert read_by_gateways <= {s.name for s in vllms}
    assert "vllm:steps_total" not in {s.name for s in vllms}
    stats = site.gate.frontend.engine.stats()
    assert (
        0 <= stats.ceiling_bytes // stats.token_bytes - int(config["block_size"]) * int(config["num_gpu_blocks"]) < 16
    )


def test_the_dashboard_asks_only_for_metrics_and_labels_that_exist(site):
    labels = {sample.name: sample.labels.keys() for sample in site.samples()}
    dashboard = json.loads((ROOT / "deploy/grafana.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    assert queries
    for query in queries:
        grouped = {label for each in re.findall(r"by \((.*?)\)", query) for label in each.split(", ")}
        selectors = re.findall(r"(vattn:\w+)\{(.*?)\}", query)
        assert len(selectors) == query.count("vattn:") > 0
        for name, matchers in selectors:
            assert grouped | set(re.findall(r"(\w+)=", matchers)) <= labels[name]


def test_the_manual_names_every_metric(site):
    manual = (ROOT / "docs/http.md").read_text()
    names = {
        re.sub(r"^vattn:|^vllm:(?!cache_config)|_(bucket|count|sum)$", "", sample.name) for sample in site.samples()
    }
    assert not [name for name in names if f"`{name}`" not in manual]
