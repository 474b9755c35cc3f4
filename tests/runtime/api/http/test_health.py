"""Readiness and liveness, over HTTP and gRPC."""

import os
import signal
import subprocess
import sys

import grpc
import psutil
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from tests.runtime.api.grpc.serving import serve
from tests.runtime.api.http.serving import ROOT, Site, events, in_thread, vattn_serve
from tests.runtime.executors.support import FAULTS, is_alive
from tests.support import wait_until
from vattn import LLM, Client, UnavailableError

ENDLESS = {"prompt": [5], "max_tokens": 100_000, "ignore_eos": True, "stream": True}


def ready_and_live(port, address):
    """Both protocols must agree, and ask for no key."""
    over_http = [Site(port, key=None).send(path)[0] for path in ("/health", "/health/live")]
    with grpc.insecure_channel(address) as channel:
        checks = [HealthStub(channel).Check(HealthCheckRequest(service=name)) for name in ("", "liveness")]
    over_grpc = [each.status == HealthCheckResponse.SERVING for each in checks]
    assert over_http == [200 if good else 503 for good in over_grpc]
    return over_grpc


def test_a_recovering_engine_is_live_but_not_ready_and_a_stopped_one_is_neither(tiny):
    with LLM(tiny, device="cpu") as llm, in_thread(llm) as site, serve(llm, api_keys=("secret",)) as served:
        for recovering in (False, True, False):
            llm._frontend.engine.recovering = recovering
            assert ready_and_live(site.port, served.address) == [not recovering, True]
        llm.close()
        assert ready_and_live(site.port, served.address) == [False, False]


def test_a_server_tells_the_truth_from_loading_to_the_end_of_its_time_to_drain(wordy, tmp_path):
    os.mkfifo(template := tmp_path / "template")  # loading waits for it
    flags = ["--chat-template", template, "--shutdown-timeout", "8"]
    with vattn_serve(tmp_path / "log", wordy, *flags, loaded=False) as (process, port, grpc_port):
        site, address = Site(port), f"127.0.0.1:{grpc_port}"

        def assert_refusing(cause):
            assert ready_and_live(port, address) == [False, True]
            assert cause in site.refusal("/v1/completions", ENDLESS, status=503)
            with Client(address, retries=0) as client, pytest.raises(UnavailableError, match=cause):
                client.generate([5])

        assert_refusing("loading")
        assert "loading" in site.refusal("/v1/models", status=503)
        assert not [sample for sample in site.samples() if "engine" in sample.labels]
        template.write_text("{{ messages }}")
        wait_until(lambda: site.send("/health")[0] == 200)
        assert ready_and_live(port, address) == [True, True]

        label = {"request_id": "\nvattn: %s {{ 6 * 7 }}"}
        with site.open("/v1/completions", ENDLESS | label) as connection, connection.getresponse() as response:
            process.send_signal(signal.SIGTERM)
            wait_until(lambda: site.send("/health")[0] == 503)
            assert_refusing("stopping")
            assert b"6 * 7" not in site.send("/metrics")[1] + str(response.headers).encode()
            first, *_, last = events(response.read())
        assert (first["id"], last["error"]["type"]) == ("cmpl-" + label["request_id"], "server_error")
        assert process.wait(60) == 0
    log = (tmp_path / "log").read_text()
    assert "did not finish in time: 1" in log
    assert "Traceback" not in log
    assert "6 * 7" not in log


def test_sigterm_while_loading_ends_the_server_cleanly_and_its_worker_too(wordy, tmp_path):
    log, flags = tmp_path / "log", ["--distributed-executor-backend=mp", f"--attention-backend={FAULTS}:NeverLoads"]
    with vattn_serve(log, wordy, *flags, loaded=False, cwd=ROOT) as (process, *_):
        wait_until(lambda: "loading\n" in log.read_text(), 300)
        (worker,) = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
    wait_until(lambda: not is_alive(worker))
    assert log.read_text().endswith("Stopped while loading.\n")


SWALLOWING_LOAD = """
import contextlib, signal, sys
from vattn.runtime.api.server import Server
from vattn.runtime.config import HttpSettings, ServerLimits

def load():
    with contextlib.suppress(BaseException):  # as the callbacks of an import's locks do
        signal.raise_signal(int(sys.argv[1]))
    raise RuntimeError("It went on loading.")

Server("127.0.0.1", 0, 0, (), None, None, HttpSettings()).run(load, ["model"], ServerLimits())
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_cannot_be_lost_in_loading(number):
    done = subprocess.run([sys.executable, "-c", SWALLOWING_LOAD, f"{number:d}"], capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr
