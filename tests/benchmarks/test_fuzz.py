"""The quick, seeded form of benchmarks/fuzz.py, which fails at a 5xx, a crash or a hang."""

import pytest

from benchmarks import fuzz
from benchmarks.fuzz_servers import save_server
from tests.runtime.api.grpc.serving import serve
from tests.runtime.api.http.serving import KEY, in_thread
from vattn import LLM

CASES = 60


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    return save_server(None, tmp_path_factory.mktemp("fuzz"))


@pytest.fixture(scope="module")
def llm(served):
    with LLM(served.generating["first"].model, device="cpu") as llm:
        yield llm


def test_http(llm, served):
    with in_thread(llm) as site:
        tally = fuzz.fuzz_http(site.url, served.names, CASES, 0, KEY)
    assert all(tally[kind] for kind in ("generated", "400", "from the schema alone")), tally


def test_controls(llm, served):
    with in_thread(llm) as site:
        tally = fuzz.fuzz_control_routes(site.url, served.names, {}, CASES // 10, 0, KEY)
    assert all(tally[kind] for kind in ("200", "whole streams")), tally


def test_grpc(llm, served):
    with serve(llm) as site:
        tally = fuzz.fuzz_grpc(site.address, served.names, CASES, 0)
    assert all(tally[kind] for kind in ("generated", "INVALID_ARGUMENT")), tally


def test_batch(served, tmp_path):
    tally = fuzz.fuzz_batch(served, tmp_path, CASES, 0)
    assert all(tally[kind] for kind in ("generated", "rows of 400")), tally
