"""The quick, seeded form of benchmarks/fuzz.py, which fails at a 5xx, a crash or a hang."""

import pytest

from benchmarks import fuzz
from tests.runtime.api.grpc.serving import serve
from tests.runtime.api.http.serving import KEY, in_thread
from vattn import LLM

CASES = 60


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return fuzz.save_model(tmp_path_factory.mktemp("fuzz"))


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, device="cpu") as llm:
        yield llm


def test_http(llm):
    with in_thread(llm) as site:
        tally = fuzz.fuzz_http(site.url, CASES, 0, KEY)
    assert all(tally[kind] for kind in ("generated", "400", "from the schema alone")), tally


def test_grpc(llm):
    with serve(llm) as served:
        tally = fuzz.fuzz_grpc(served.address, CASES, 0)
    assert all(tally[kind] for kind in ("generated", "INVALID_ARGUMENT")), tally


def test_batch(model, tmp_path):
    tally = fuzz.fuzz_batch(model, tmp_path, CASES, 0)
    assert all(tally[kind] for kind in ("generated", "rows of 400")), tally
