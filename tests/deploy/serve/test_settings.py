import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

from tests.runtime.api.http.serving import ROOT
from vattn import ConfigError
from vattn.deploy.serve import build
from vattn.deploy.serve.router import RESERVED_CALLS
from vattn.deploy.serve.settings import read_settings


def test_text_from_a_command_line_becomes_settings():
    settings = read_settings({"model": "m", "max-num-seqs": "8", "enforce_eager": "true", "max_replicas": "3"})
    assert (settings.max_num_seqs, settings.target_ongoing_requests, settings.model_names) == (8, 4, ["m"])
    assert (settings.min_replicas, settings.max_replicas, settings.engine["enforce_eager"]) == (1, 3, True)


@pytest.mark.parametrize(
    ("arguments", "max_num_seqs"),
    [({"device": "cpu"}, 128), ({"device": "cuda"}, 1024), ({"max_num_batched_tokens": 32}, 32)],
)
def test_a_replica_is_sent_no_more_than_its_engine_runs(arguments, max_num_seqs):
    assert read_settings({"model": "m"} | arguments).max_num_seqs == max_num_seqs


@pytest.mark.parametrize(("scaling", "waiting"), [({"num_replicas": 2}, 100), ({"max_replicas": 2}, 0)])
def test_calls_wait_in_the_replicas_unless_the_number_of_those_may_grow(scaling, waiting):
    gateway = build({"model": "m", "max_num_seqs": 8, "max_waiting_requests": 100} | scaling)._bound_deployment
    assert gateway.init_args[0]._bound_deployment.max_ongoing_requests == 8 + waiting + RESERVED_CALLS


def test_vllms_arguments_are_taken(caplog):
    arguments = {"kv-cache-memory-bytes": "1G", "no-enable-prefix-caching": "true", "block_size": "16"}
    arguments |= {"nnodes": "1", "api_key": ["a", "b"], "allowed-origins": '["https://a.example"]'}
    settings = read_settings({"model": "m"} | arguments)
    assert (settings.engine["kv_cache_memory"], settings.engine["enable_prefix_caching"]) == (2**30, False)
    assert (settings.api_keys, settings.http.allowed_origins) == (("a", "b"), ("https://a.example",))
    assert len(caplog.messages) == 1


def test_the_key_that_vllm_was_given_still_guards(monkeypatch):
    monkeypatch.delenv("VATTN_API_KEY", raising=False)
    monkeypatch.setenv("VLLM_API_KEY", "old")
    assert read_settings({"model": "m"}).api_keys == ("old",)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"model": None}, "model is required"),
        ({"tensor_paralel_size": 2}, "Did you mean tensor_parallel_size"),
        ({"num_replica": 2}, "Did you mean num_replicas"),
        ({"lora-modules": "a=b"}, "needs --enable-lora"),
        ({"enable-lora": "true", "lora-modules": "m=b"}, "both named m"),
        ({"weight-transfer-config": '{"backend": "nccl"}'}, "Use `vattn serve`"),
        ({"allow_runtime_lora_updating": "true"}, "Use `vattn serve`"),
        ({"root_path": "/a"}, "route_prefix"),
        ({"uvicorn_log_level": "error"}, "logging_config"),
        ({"api_key": []}, "not empty"),
        ({"api_key": ["a", None]}, "not empty"),
        ({"max_prompt": 2}, "Did you mean max_prompts"),
        ({"max-body-size": "big"}, "max_body_size .* must be"),
        ({"num_replicas": "0"}, "num_replicas must be"),
        ({"num_replicas": 2, "max_replicas": 3}, "either"),
        ({"min_replicas": 2}, "either"),
        ({"min_replicas": 3, "max_replicas": 2}, "above"),
        ({"num_prefill_replicas": "-1"}, "num_prefill_replicas .* must be"),
        ({"num_prefil_replicas": 1}, "Did you mean num_prefill_replicas"),
        ({"kv_transfer_timeout": 5}, "kv_transfer_timeout needs num_prefill_replicas"),
        ({"num_prefill_replicas": 1, "data_parallel_size": 2}, "Use num_replicas"),
        (
            {"num_prefill_replicas": 1, "model": None, "models": [{"model": "a"}, {"model": "b"}], "device": "cpu"},
            "of its own",
        ),
        ({"kv_transfer_config": '{"kv_role": "kv_both"}'}, "num_prefill_replicas"),
        ({"api_key": ""}, "not empty"),
        ({"api_key": None}, "not empty"),
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(arguments, cause):
    with pytest.raises(ConfigError, match=cause):
        build({"model": "m"} | arguments)


def test_a_pooling_model_gets_no_prefill_replicas(tiny):
    with pytest.raises(ConfigError, match="never decodes"):
        build({"model": tiny, "convert": "embed", "num_prefill_replicas": 1})


@pytest.fixture(params=["rayservice", "rayservice-multinode", "rayservice-prefill"])
def spec(request):
    return yaml.safe_load((ROOT / f"deploy/kuberay/{request.param}.yaml").read_text())["spec"]


def test_each_kuberay_manifest_holds_a_config_that_fits_its_pods(spec, tiny):
    config = ServeDeploySchema.model_validate(yaml.safe_load(spec["serveConfigV2"]))
    example = ServeDeploySchema.model_validate(yaml.safe_load((ROOT / "examples/serve.yaml").read_text()))
    (application,), (group,) = config.applications, spec["rayClusterConfig"]["workerGroupSpecs"]
    assert (config.grpc_options, application.import_path) == (example.grpc_options, example.applications[0].import_path)
    gateway = build(application.args | {"model": tiny})._bound_deployment
    engines, _settings, _sigterm_hook, *prefill = gateway.init_args
    names = {gateway.name, *(each._bound_deployment.name for each in (engines, *prefill))}
    assert {each.name for each in application.deployments} == names
    settings, (container,) = read_settings(application.args), group["template"]["spec"]["containers"]
    assert container["resources"]["limits"]["nvidia.com/gpu"] == settings.engine["tensor_parallel_size"]
    stages, num_prefill = settings.engine["pipeline_parallel_size"], settings.prefill.num_prefill_replicas
    assert group["minReplicas"] == stages * (settings.min_replicas + num_prefill)
    assert group["maxReplicas"] == stages * (settings.max_replicas + num_prefill)


def test_the_kuberay_manifests_service_has_the_http_and_grpc_ports(spec):
    """KubeRay's `BuildServeService` takes the head's ports named `serve` or `serve-*`, and drops every other port."""
    config = ServeDeploySchema.model_validate(yaml.safe_load(spec["serveConfigV2"]))
    (head,) = spec["rayClusterConfig"]["headGroupSpec"]["template"]["spec"]["containers"]
    taken = {port["name"]: port["containerPort"] for port in head["ports"] if port["name"].split("-")[0] == "serve"}
    assert taken == {"serve": config.http_options.port, "serve-grpc": config.grpc_options.port}
    assert taken == {port["name"]: port["port"] for port in spec["serveService"]["spec"]["ports"]}
