"""From a command line, a config file or Serve's arguments to each model's settings and to the budgets."""

import re

import pytest

from tests.runtime.api.http.serving import ROOT
from vattn import ConfigError
from vattn.cli.main import app
from vattn.deploy.serve import build
from vattn.deploy.serve.router import RESERVED_CALLS
from vattn.deploy.serve.settings import read_settings
from vattn.runtime.multimodel.budgets import Footprint, default_gpu_budget
from vattn.runtime.multimodel.settings import read_specs

GIB = 2**30
LLAMA = str(ROOT / "benchmarks/llama-3.1-8b")


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Returns the specs that a command line leads to. A config file's text may follow it."""

    def run(line, config=None):
        found = []
        monkeypatch.setattr("vattn.cli.dry_run.report", lambda config, shown: found.append((config, shown)))
        monkeypatch.setattr("vattn.cli.dry_run.report_of_several", lambda specs, *_: found.extend(specs))
        (path := tmp_path / "serve.yaml").write_text(config or "")
        app(["serve", *line.split(), "--dry-run", *(["--config", str(path)] if config else [])], standalone_mode=False)
        return found

    return run


def test_models_on_the_command_line_share_its_flags_and_get_a_name_each(serve):
    specs = serve("m n --seed 3 -tp 2")
    assert [(config.model, config.seed, names) for config, names in specs] == [("m", 3, ["m"]), ("n", 3, ["n"])]
    assert {config.distributed_executor_backend for config, _ in specs} == {"mp"}
    assert [names for _, names in serve("m m --served-model-name x y")] == [["x"], ["y"]]
    ((config, shown),) = serve("--served-model-name x y m -tp 2")
    assert (config.model, config.distributed_executor_backend, shown["served_model_name"]) == ("m", "auto", ["x", "y"])


def test_an_entry_wins_over_the_command_line_and_that_over_the_rest_of_the_file(serve):
    config = """\
seed: 1
quantization: fp8
max-model-len: 100
models:
  - plain
  - model: m
    served-model-name: [1.10, no]
    seed: 3
    quantization:
    no-enable-prefix-caching: yes
    hf-overrides: {rope_theta: 1e6}
    hf-overrides.num_hidden_layers: 2
    kv-cache-memory-bytes: 1G
"""
    (plain, _), (own, names) = serve("--seed 2 --api-key k l", config)
    assert (plain.model, plain.seed, plain.quantization, plain.enable_prefix_caching) == ("plain", 2, "fp8", True)
    assert (names, own.seed, own.quantization, own.enable_prefix_caching) == (["1.10", "no"], 3, None, False)
    assert own.hf_overrides == {"rope_theta": 1e6, "num_hidden_layers": 2}
    assert (own.max_model_len, own.kv_cache_memory) == (100, GIB)


@pytest.mark.parametrize(
    ("line", "config", "cause"),
    [
        ("m m", None, "2 models are named m"),
        ("m n --served-model-name x", None, "needs 2 names"),
        ("m n --distributed-executor-backend ray", None, "cannot use --distributed-executor-backend ray"),
        ("m n --max-host-weights lots", None, "--max-host-weights. must be 0 or a positive size"),
        ("m --models n", None, "no flag --models"),
        ("m", "models: [a, b]", "leave out MODEL"),
        ("--served-model-name x", "models: [a, b]", "in each model's entry"),
        ("", "models:", "must be a list"),
        ("", "models: {a: {seed: 1}}", "must be a list"),
        ("", "models: [a, {seed: 1}]", "Entry 2 of models needs `model:`"),
        ("", "models: [a, [b]]", "Entry 2 of models needs `model:`"),
        ("", "models: [a, {model: b, port: 1}]", "port is a setting of the whole server"),
        ("", "models: [a, {model: b, sead: 1}]", "entry for b .* Did you mean seed"),
        ("", "models: [a, {model: b, seed: x}]", "For the model b: seed .* must be"),
        ("", "models: [a, {model: b, nnodes: 2}]", "For the model b: Cannot use"),
        ("", "models: [a, {model: b, served-model-name: [c, a]}]", "2 models are named a"),
        ("", "models: [a, {model: b, served-model-name: {c: d}}]", "a name or a list of names"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(serve, line, config, cause):
    with pytest.raises(ConfigError, match=cause):
        serve(line, config)


def test_a_dry_run_says_how_many_models_are_awake_at_a_time(capsys):
    def dry_run(*flags):
        line = ["serve", LLAMA, LLAMA, LLAMA, "--served-model-name", "a", "b", "c", "--dry-run", *flags]
        app(line, standalone_mode=False)
        return capsys.readouterr().out

    out = dry_run("--max-awake-weights", "40GiB", "--max-host-weights", "0")
    rows = dict(re.findall(r"^  (\S.*?)  +(.*)$", out, re.MULTILINE))
    assert "\nb: Memory of one worker on a GPU\n" in out
    assert rows["weights on cuda:0"] == "about 44.91 GiB, of 3 of the models"
    assert rows["awake on cuda:0"] == "2 at a time, in 40 GiB"
    assert rows["host memory for weights"] == "at most 0 B; a copy of all takes about 44.91 GiB"
    with pytest.raises(ConfigError, match=r"weights of a take 14\.97 GiB, and --max-awake-weights is 10 GiB"):
        dry_run("--max-awake-weights", "10GiB")


def test_the_default_budget_leaves_a_gpu_room_for_the_longest_request():
    def awake_of_six(longest_request):
        model = Footprint("m", frozenset({"cuda:0"}), 1, 15 * GIB, longest_request * GIB, 0.92)
        return default_gpu_budget([model] * 6, 80 * GIB) // (15 * GIB)

    assert [awake_of_six(size) for size in (1, 16, 32, 100)] == [3, 3, 2, 1]


def test_a_serve_replica_reserves_the_gpus_that_its_models_share():
    models = '["a", {"model": "b", "tensor-parallel-size": 2, "max_num_seqs": 4}]'
    arguments = {"models": models, "device": "cuda", "max_num_seqs": 8, "max_waiting_requests": 100}
    engine = build(arguments)._bound_deployment.init_args[0]._bound_deployment
    assert (engine.ray_actor_options["num_gpus"], engine.max_ongoing_requests) == (2, 8 + 4 + 200 + RESERVED_CALLS)
    shared = {"device": "cuda", "max_num_seqs": 8}
    assert read_settings(arguments).several.specs[0] == read_specs([{"model": "a"}], shared)[0]
    assert read_settings({"models": ["a"]}) == read_settings({"model": "a"})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"models": ["a", "b"]}, "device=cuda or device=cpu"),
        ({"models": ["a", "b"], "model": "c"}, "in each of its entries"),
        ({"models": "a,b"}, "must be a list"),
        ({"models": ["a", {"model": "b", "num-replicas": 2}]}, "whole server"),
        ({"models": ["a", {"model": "b", "served_name": "c"}]}, "Did you mean served_model_name"),
        ({"models": ["a", "b"], "max_awake_weight": "1G"}, "Did you mean max_awake_weights"),
    ],
)
def test_a_mistake_in_serves_arguments_is_refused_with_its_cause(arguments, cause):
    with pytest.raises(ConfigError, match=cause):
        build(arguments)
