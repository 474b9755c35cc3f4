"""The flags of `vllm serve` that change what a server does, on one real server, and `--dry-run`."""

import contextlib
import json
import re
import shutil
import socket
from pathlib import Path

import grpc
import pytest

from tests.families import QWEN3_5_27B
from tests.runtime.api.http.serving import ROOT, Site, vattn_serve
from tests.support import greedy, spare_port, wait_until
from vattn import AuthenticationError, Client, ConfigError, SamplingParams
from vattn.protos.v1 import inference_pb2 as pb
from vattn.protos.v1.inference_pb2_grpc import InferenceStub
from vattn.runtime.api.common import listening

ORIGIN = "https://app.example"
PROMPT = {"prompt": [5, 6, 7], "max_tokens": 12, "ignore_eos": True, "return_token_ids": True}
LLAMA = ROOT / "benchmarks/llama-3.1-8b"


@pytest.fixture(scope="module")
def server(wordy, tmp_path_factory):
    """Its HTTP site, its gRPC address and its log."""
    folder = tmp_path_factory.mktemp("server")
    model = Path(shutil.copytree(wordy, folder / "model"))
    (model / "generation_config.json").write_text(json.dumps({"top_k": 1, "max_new_tokens": 5}))
    (folder / "serve.yaml").write_text(f"model: {model}\nallowed-origins: ['{ORIGIN}/']\nasync-scheduling: true\n")
    flags = ["--config", folder / "serve.yaml", "--api-key", "revoked", "--api-key", "one", "two", "-pp", "1"]
    flags += ["--served_model_name", "a", "b", "--root-path", "/llm/", "--generation-config", "auto"]
    flags += ["--hf-overrides.max_position_embeddings", "300", "--max-model-len", "auto", "--allow-credentials"]
    flags += ["--public-metrics", "--disable-access-log-for-endpoints", "/health, /metrics"]
    with vattn_serve(folder / "log", *flags) as (_, port, grpc_port):
        yield Site(port, "one"), f"127.0.0.1:{grpc_port}", (folder / "log").read_text


def test_each_key_opens_both_ports_and_each_name_is_served(server):
    site, address, log = server
    for key in ("one", "two"):
        cards = Site(site.port, key).ok("/v1/models")["data"]
        assert [(card["id"], card["max_model_len"]) for card in cards] == [("a", 300), ("b", 300)]
        with Client(address, api_key=key) as client:
            assert client.generate([5], greedy(2))[0].finished
    for key in ("revoked", "o", "one two"):
        Site(site.port, key).refusal("/v1/models", status=401)
    with Client(address, api_key="revoked") as client, pytest.raises(AuthenticationError):
        client.generate([5], greedy(2))
    assert log().count("Ignored") == 1
    assert "Other machines need --host 0.0.0.0" in log()


def test_the_routes_answer_with_the_root_path_and_without(server):
    site, _, _ = server
    assert site.ok("/llm/v1/models") == site.ok("/v1/models")
    assert site.ok("/openapi.json")["servers"] == [{"url": "/llm"}]
    Site(site.port, None).refusal("/llm/v1/models", status=401)


def test_only_the_metrics_are_public(server):
    keyless = Site(server[0].port, None)
    assert keyless.metric("kv_cache_ceiling_bytes") > 0
    keyless.refusal("/status", status=401)


def test_the_access_log_has_routes_but_not_what_the_client_wrote(server):
    site, _, log = server
    site.ok("/health")
    site.samples()
    site.refusal("/llm/v1/models/secret?key=secret", status=404)
    wait_until(lambda: re.search(r"^vattn: 127.0.0.1 GET /v1/models/\{model\} 404 \d+\.\d{3} s$", log(), re.MULTILINE))
    assert not [word for word in ("secret", "/health", "/metrics") if word in log()]


def test_a_browser_gets_permission_only_for_an_allowed_origin(server):
    def headers(site, *request, **more):
        with site.open("/v1/completions", *request, **more) as connection:
            response = connection.getresponse()
            return response.status, response.getheader("access-control-allow-origin")

    site, keyless = server[0], Site(server[0].port, None)
    preflight = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    assert headers(keyless, None, "OPTIONS", origin=ORIGIN, **preflight) == (200, ORIGIN)
    assert headers(keyless, None, "OPTIONS", origin="https://other.example", **preflight) == (400, None)
    assert headers(site, PROMPT | {"stream": True}, origin=ORIGIN) == (200, ORIGIN)
    assert headers(keyless, PROMPT, origin=ORIGIN) == (401, ORIGIN)


def test_the_models_defaults_fill_in_only_what_a_request_leaves_out(server):
    site, address, _ = server

    def tokens(**fields):
        return site.ok("/v1/completions", PROMPT | fields)["choices"][0]["token_ids"]

    likeliest, sampled = tokens(temperature=0), tokens(top_k=0, seed=1)
    assert tokens(seed=1) == tokens(top_k=None, seed=1) == likeliest != sampled
    chat = {"messages": [{"role": "user", "content": "a"}], "ignore_eos": True}
    lengths = [
        site.ok("/v1/chat/completions", chat | more)["usage"]["completion_tokens"] for more in ({}, {"max_tokens": 9})
    ]
    assert lengths == [5, 9]
    with Client(address, api_key="one") as client:  # A SamplingParams has a value for every field.
        (result,) = client.generate([5, 6, 7], SamplingParams(seed=1, max_tokens=12, ignore_eos=True))
        assert result.outputs[0].token_ids == sampled
    with grpc.insecure_channel(address) as channel:
        prompt = pb.Prompt(token_ids={"ids": [5, 6, 7]}, sampling_params={"seed": 1, "ignore_eos": True})
        response = InferenceStub(channel).Generate(
            pb.GenerateRequest(prompts=[prompt]), metadata=[("authorization", "Bearer one")]
        )
        assert list(response.results[0].outputs[0].token_ids) == likeliest[:5]


def test_a_second_server_takes_a_free_grpc_port_unless_one_was_given(monkeypatch, caplog):
    with socket.create_server(("127.0.0.1", spare_port())) as first:
        monkeypatch.setattr(listening, "DEFAULT_GRPC_PORT", taken := first.getsockname()[1])
        with contextlib.closing(listening.hold_grpc_port("127.0.0.1", None)) as second:
            assert f"Port {taken} is taken, so gRPC uses {second.getsockname()[1]}." in caplog.text
        with pytest.raises(ConfigError, match="already in use"):
            listening.hold_grpc_port("127.0.0.1", taken)
    with contextlib.closing(listening.hold_grpc_port("127.0.0.1", None)) as alone:
        assert alone.getsockname()[1] == taken


def dry_run(vattn, *arguments):
    status, out, err = vattn("serve", *arguments, "--dry-run")
    assert status == 0, err
    return dict(re.findall(r"^  (\S.*?)  +(.*)$", out, re.MULTILINE))


def test_a_dry_run_plans_a_gpus_memory_from_the_config_alone(vattn):
    with socket.create_server(("127.0.0.1", 0)) as taken:  # It takes no port.
        rows = dry_run(vattn, LLAMA, "--api-key", "secret", "--port", taken.getsockname()[1])
    assert rows["weights"] == "about 14.96 GiB, of 8,030,261,248 parameters in bfloat16"
    assert rows["cache of a token"] == "128 KiB"
    assert rows["cache of the longest request"] == "at least 16 GiB, for 131,072 tokens"
    assert (rows["--max-num-seqs"], "secret" in str(rows)) == ("1024", False)

    flags = ["-tp", 2, "-q", "fp8", "--kv-cache-dtype", "fp8", "--kv-cache-memory-bytes", "1G"]
    rows = dry_run(vattn, LLAMA, *flags, "--hf-overrides", '{"num_hidden_layers": 16}')
    assert rows["weights"].startswith("about 2.604 GiB")  # half of 16 layers of 218 MB, and of 2.1 GB of embeddings
    assert (rows["cache ceiling"], rows["context"]) == ("1 GiB, or 65,536 tokens", "will be lowered to fit the cache")


def test_a_dry_run_counts_4_bit_weights_as_packed_on_a_gpu_and_as_widened_on_a_cpu(vattn):
    flags = ["--hf-overrides", '{"quantization_config": {"quant_method": "awq", "group_size": 128}}']
    # 6.98 billion weights of 4.25 bits, and 1.05 billion of 16.
    assert (
        dry_run(vattn, LLAMA, *flags)["weights"] == "about 5.411 GiB, of 8,030,261,248 parameters in AWQ and bfloat16"
    )
    assert dry_run(vattn, LLAMA, *flags, "--device", "cpu")["weights"].startswith("about 29.92 GiB")


def test_a_dry_run_counts_a_hybrids_state(vattn, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_5_27B))
    rows = dry_run(vattn, tmp_path, "--max-model-len", 1024)
    assert rows["weights"] == "about 50.1 GiB, of 26,895,998,464 parameters in bfloat16"
    assert (rows["cache of a token"], rows["state of a request"]) == ("64 KiB", "153.7 MiB, as much as 2,458 tokens")
    assert rows["cache of the longest request"] == "at least 217.7 MiB, for 1,024 tokens"


def test_a_dry_run_shows_the_formats_and_the_sampling_defaults(vattn, wordy):
    flags = ["--device", "cpu", "--tool-call-parser", "hermes", "--override-generation-config.top_p=0.5"]
    rows = dry_run(vattn, wordy, *flags)
    assert (rows["--dtype"], rows["reasoning"], rows["sampling defaults"]) == ("float32", "none", "top_p=0.5")
    assert rows["tool calls"].startswith("hermes")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-tp", 3], "does not divide"),
        (["--max-model-len", "64K", "--kv-cache-memory", "1GiB"], "65536 tokens needs 8 GiB"),
        (["--api-key", "a", ""], "not empty"),
        (["--allowed-origins", '["a"'], "must be a JSON list"),
        (["--root-path", "llm"], "begins with a slash"),
        (["--hf-overrides", "[1]"], "must be a JSON object"),
        (["--ssl-keyfile", "key.pem"], "TLS needs both"),
    ],
)
def test_a_dry_run_fails_where_a_start_would(vattn, flags, cause):
    status, out, err = vattn("serve", LLAMA, *flags, "--dry-run")
    assert (status, out) == (2, "")
    assert cause in err
