"""`vattn serve` as a process: starting, TLS and stopping."""

import json
import os
import shutil
import signal
import socket
import ssl
import subprocess
import urllib.request

import psutil
import pytest
from typer.testing import CliRunner

from tests.runtime.api.grpc.serving import self_signed
from tests.runtime.api.http.serving import ENDLESS, KEY, Site, events, serve_command, vattn_serve
from tests.support import SMOLLM2, greedy, wait_until
from vattn import Client, ConfigError
from vattn.cli.main import app
from vattn.runtime.api.common.listening import check_api_key, find_api_key, hold_port, read_tls


@pytest.fixture
def pair(tmp_path):
    files = tmp_path / "key.pem", tmp_path / "certificate.pem"
    for file, data in zip(files, self_signed(), strict=True):
        file.write_bytes(data)
    return files


def test_a_taken_port_is_reported_before_the_model_is_looked_at():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = serve_command("/no/such/model", "--grpc-port", str(taken.getsockname()[1]))
        result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert "Address already in use. See --host and --grpc-port." in result.stderr


def test_a_port_that_a_loading_server_holds_is_taken():
    with hold_port("127.0.0.1", 0, "--port") as held, pytest.raises(ConfigError, match="already in use"):
        hold_port(*held.getsockname(), "--port")


@pytest.mark.parametrize("key", ["", " ", "two words", "line\n", "é"])
def test_a_key_that_no_header_could_carry_is_refused(key):
    with pytest.raises(ConfigError, match="API key"):
        check_api_key(key)


def test_the_key_is_the_flags_then_vattns_variables_then_vllms(monkeypatch):
    monkeypatch.delenv("VATTN_API_KEY", raising=False)
    monkeypatch.setenv("VLLM_API_KEY", "old")
    assert find_api_key(None) == "old"
    monkeypatch.setenv("VATTN_API_KEY", "new")
    assert (find_api_key(None), find_api_key("flag")) == ("new", "flag")
    monkeypatch.setenv("VATTN_API_KEY", "")
    with pytest.raises(ConfigError, match=r"\$VATTN_API_KEY must be"):
        find_api_key(None)


def test_an_empty_host_is_not_taken_for_every_interface():
    with pytest.raises(ConfigError, match="--host is empty"):
        CliRunner().invoke(app, ["serve", "/no/such/model", "--host", ""], catch_exceptions=False)


def test_bad_tls_files_are_named(pair, tmp_path):
    key, certificate = pair
    (other := tmp_path / "other.pem").write_bytes(self_signed()[0])
    for files, cause in [
        ((key, None), "both"),
        ((key, tmp_path / "gone"), "gone cannot"),
        ((other, certificate), "its"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            read_tls(*files)


def test_tls_and_the_environments_key_cover_both_ports(tiny, pair, tmp_path):
    flags = [
        "--ssl-keyfile",
        pair[0],
        "--ssl-certfile",
        pair[1],
        "--served-model-name",
        "a",
        "--served-model-name",
        "b",
    ]
    with vattn_serve(tmp_path / "log", tiny, *flags, env=os.environ | {"VATTN_API_KEY": KEY}) as (_, port, grpc_port):
        url, context = f"https://127.0.0.1:{port}/v1/models", ssl.create_default_context(cafile=pair[1])
        request = urllib.request.Request(url, headers={"authorization": f"Bearer {KEY}"})
        assert [model["id"] for model in json.load(urllib.request.urlopen(request, context=context))["data"]] == [
            "a",
            "b",
        ]
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen(url, context=context)
        with Client(f"127.0.0.1:{grpc_port}", api_key=KEY, tls=pair[1]) as client:
            assert len(client.generate([1, 2], greedy(3))[0].outputs[0].token_ids) == 3


def test_sigterm_lets_a_running_stream_finish(wordy_model, tmp_path):
    flags = "--tokenizer", SMOLLM2, "--shutdown-timeout", "600"  # however slow the machine is
    with vattn_serve(tmp_path / "log", wordy_model, *flags) as (process, port, _):
        body = ENDLESS | {"max_tokens": 500, "stream": True, "stream_options": {"include_usage": True}}
        with Site(port).open("/v1/completions", body) as connection:
            response = connection.getresponse()
            process.send_signal(signal.SIGTERM)
            assert events(response.read())[-1]["usage"]["completion_tokens"] == 500
        assert process.wait(60) == 0
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_tensor_parallel_serving_ends_with_an_error_when_workers_cannot_be_replaced(wordy_model, llm, tmp_path):
    model = shutil.copytree(wordy_model, tmp_path / "model")
    flags = ["--tokenizer", SMOLLM2, "--tensor-parallel-size", "2", "--distributed-executor-backend", "mp"]
    with vattn_serve(tmp_path / "log", model, *flags, "--max-worker-restarts", "1") as (process, port, _):
        reply = Site(port).ok("/v1/completions", ENDLESS | {"max_tokens": 8, "temperature": 0})
        assert reply["choices"][0]["text"] == llm.generate("Hi", greedy(8))[0].outputs[0].text
        workers = psutil.Process(process.pid).children()
        with Site(port).open("/v1/completions", ENDLESS | {"stream": True}) as connection:
            response = connection.getresponse()
            (model / "model.safetensors").unlink()
            workers[-1].kill()
            assert "see --max-worker-restarts" in events(response.read())[-1]["error"]["message"]
        assert process.wait(60) == 1
        wait_until(lambda: not any(each.is_running() and each.status() != "zombie" for each in workers))
