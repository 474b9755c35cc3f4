"""Readiness and liveness, over HTTP and gRPC."""

import signal

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from tests.grpc_api.serving import serve
from tests.http_api.serving import Site, in_thread, vattn_serve
from tests.support import wait_until
from vattn import LLM, Client, UnavailableError

ENDLESS = {"prompt": [5], "max_tokens": 30_000, "ignore_eos": True, "stream": True}


def ready_and_live(port, address):
    """Both protocols must agree, and ask for no key."""
    over_http = [Site(port, key=None).send(path)[0] for path in ("/health", "/health/live")]
    with grpc.insecure_channel(address) as channel:
        checks = [HealthStub(channel).Check(HealthCheckRequest(service=name)) for name in ("", "liveness")]
    over_grpc = [each.status == HealthCheckResponse.SERVING for each in checks]
    assert over_http == [200 if good else 503 for good in over_grpc]
    return over_grpc


def test_a_recovering_engine_is_live_but_not_ready_and_a_stopped_one_is_neither(tiny):
    with LLM(tiny, device="cpu") as llm, in_thread(llm) as site, serve(llm, api_key="secret") as served:
        for recovering in (False, True, False):
            llm._frontend.engine.recovering = recovering
            assert ready_and_live(site.port, served.address) == [not recovering, True]
        llm.close()
        assert ready_and_live(site.port, served.address) == [False, False]


def test_a_draining_server_is_live_and_takes_nothing_new(wordy_model, tmp_path):
    with vattn_serve(tmp_path / "log", wordy_model) as (process, port, grpc_port):
        site, address = Site(port), f"127.0.0.1:{grpc_port}"
        with site.open("/v1/completions", ENDLESS) as connection, connection.getresponse():
            process.send_signal(signal.SIGTERM)
            wait_until(lambda: site.send("/health")[0] == 503)
            assert ready_and_live(port, address) == [False, True]
            assert "stopping" in site.refusal("/v1/completions", ENDLESS, status=503)
            with Client(address, retries=0) as client, pytest.raises(UnavailableError, match="stopping"):
                client.generate([5])
        assert process.wait(60) == 0
