"""Counts of HTTP requests, and the access log."""

import logging
from collections import Counter
from dataclasses import replace

import pytest
from starlette.testclient import TestClient

from tests.runtime.api.http.serving import ENDLESS
from tests.support import wait_until
from vattn.runtime.api.common.gate import Gate
from vattn.runtime.api.http import access
from vattn.runtime.api.http.app import build_app
from vattn.runtime.api.http.service import LocalService
from vattn.runtime.config import HttpSettings, ServerLimits

COMPLETIONS = "/v1/completions"


def counts(site, name, route_label):
    samples = [each for each in site.samples() if each.name == name]
    return Counter({(s.labels["method"], s.labels[route_label], s.labels["status"]): s.value for s in samples})


def test_every_request_is_counted_and_logged_by_its_route_and_status(site, caplog, monkeypatch):
    caplog.set_level(logging.INFO, access.__name__)
    site.ok(COMPLETIONS + "?key=secret", {"prompt": "secret", "max_tokens": 2, "stream": True})
    site.refusal(COMPLETIONS, {"prompt": "secret", "n": 0})
    replace(site, key="secret").refusal(COMPLETIONS, {}, status=401)
    site.refusal(COMPLETIONS, method="PROPFIND", status=405)
    site.refusal("/secret", status=404)
    site.ok("/health")
    with site.open(COMPLETIONS, ENDLESS):
        wait_until(lambda: site.gate.frontend.engine.stats().running)
    monkeypatch.setattr(LocalService, "status", None)
    site.refusal("/status", status=500)

    expected = [("POST", COMPLETIONS, status) for status in ("200", "400", "401", "499")]
    expected += [("other", COMPLETIONS, "405"), ("GET", "none", "404"), ("GET", "/status", "500")]

    def lines():
        return [each.getMessage() for each in caplog.records if each.name == access.__name__]

    exact = Counter([*expected, ("GET", "/health", "200")])
    wait_until(lambda: len(lines()) == exact.total())
    assert Counter(tuple(line.split()[1:4]) for line in lines()) == exact
    assert "secret" not in "".join(lines())
    assert counts(site, "vattn:http_requests_total", "route") == exact
    grouped = Counter((method, route, status[0] + "xx") for method, route, status in expected)
    assert counts(site, "http_requests_total", "handler") == grouped


@pytest.mark.parametrize(
    ("settings", "logged"),
    [
        ({"uvicorn_log_level": "debug"}, ["/health/live", "/version"]),
        ({"disable_access_log_for_endpoints": "/health,/version"}, ["/health/live"]),
        ({"disable_uvicorn_access_log": True}, []),
        ({"uvicorn_log_level": "warning"}, []),
    ],
)
def test_vllms_flags_turn_off_the_log_and_not_the_counts(settings, logged, caplog):
    caplog.set_level(logging.INFO, access.__name__)
    service = LocalService(["m"], Gate(ServerLimits()))
    with TestClient(build_app(service, "m", (), ServerLimits(), HttpSettings(**settings))) as client:
        client.get("/health/live")
        client.get("/version")
        assert [each.getMessage().split()[2] for each in caplog.records if each.name == access.__name__] == logged
        assert client.get("/metrics").text.count("vattn:http_requests_total{") == 2
