import gc
import random
import signal
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from tests.forked_ranks import FORKING_SUBPROCESS
from tests.support import SMOLLM2, save_random_llama, wait_until
from tests.text_models import save_text_model
from vattn import LLM
from vattn.runtime.executors import spawning
from vattn.runtime.frontend import processor

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.register_profile("long", max_examples=3000, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

# `make quick` leaves these out. They start Ray, servers or worker processes, run real weights, or compile kernels.
SLOW = (
    "benchmarks/",
    "deploy/batch/",
    "deploy/serve/test_c",
    "deploy/serve/test_serve_run",
    "deploy/test_packaging",
    "images/test_engine",
    "images/test_servers",
    "images/test_smolvlm",
    "images/test_speculation",
    "lora/test_engine",
    "pipeline/test_engine",
    "pipeline/test_speculation",
    "pooling/test_engine",
    "pooling/test_minilm",
    "runtime/api/anthropic/test_clients",
    "runtime/api/grpc/test_client",
    "runtime/api/grpc/test_smollm2",
    "runtime/api/http/",
    "runtime/api/responses/test_clients",
    "runtime/cache/test_hybrids",
    "runtime/cache/test_offload",
    "runtime/cache/test_sharing",
    "runtime/disaggregation/",
    "runtime/engine/test_data_parallel",
    "runtime/engine/test_kept_memory",
    "runtime/engine/test_recovery",
    "runtime/engine/test_replica_processes",
    "runtime/engine/test_windows",
    "runtime/engine/test_worker_faults",
    "runtime/executors/test_endings",
    "runtime/executors/test_failures",
    "runtime/executors/test_output",
    "runtime/executors/test_placement",
    "runtime/executors/test_replicas",
    "runtime/executors/test_stages",
    "runtime/frontend/test_sampling",
    "runtime/frontend/test_smollm2",
    "runtime/frontend/test_text",
    "runtime/multimodel/test_server",
    "runtime/text/chat/test_tool_calls",
    "training/",
    "vattn/test_bench",
    "vattn/test_cli",
    "vattn/test_conversations",
    "vattn/test_load",
    "vattn/test_offline_example",
    "vattn/test_serve_flags",
    "workers/fallback/",
    "workers/kernels/",
    "workers/layers/test_expert_parallel",
    "workers/layers/test_four_bit",
    "workers/models/test_families",
    "workers/speculation/test_catching_up",
    "workers/speculation/test_drafters",
    "workers/speculation/test_same_tokens",
)
# xdist's workers take the files in this order, then the other slow ones, so that neither is left with a long one while
# the other idles. One worker compiles kernels for as long as the other needs for the executors, which share a cluster.
LONGEST = (
    "workers/kernels/test_architectures",
    "runtime/executors/",
    "deploy/serve/test_cluster",
    "workers/kernels/test_interpreter",
    "workers/models/test_families",
    "deploy/batch/test_ray",
    "deploy/serve/test_serve_run",
)
FROZEN_MODULES = pytest.StashKey[int]()
_engine_seeds = random.Random(0)


def pytest_sessionstart():
    if settings().derandomize:
        # Hypothesis also draws the constants of whichever of our modules are imported. Its examples would then change
        # with the files that a worker has run before, and with any edit of the source.
        providers._get_local_constants = lambda: providers._local_constants


def pytest_collection_modifyitems(config, items):
    def turn(item):
        path = item.nodeid.removeprefix("tests/")
        return [not path.startswith(prefixes) for prefixes in (*LONGEST, SLOW)]

    if hasattr(config, "workerinput"):
        items.sort(key=turn)


def pytest_unconfigure():
    gc.unfreeze()  # frozen objects are never freed, and Triton's extension would report them as leaks at exit


def pytest_itemcollected(item):
    if item.nodeid.removeprefix("tests/").startswith(SLOW):
        item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    torch.manual_seed(0)
    _engine_seeds.seed(0)


@pytest.fixture(scope="session", autouse=True)
def _engines_are_seeded():
    """An engine that is given no seed draws the same in every run. Two of them in one test still differ."""

    def seeded(seed):
        return random.Random(_engine_seeds.random() if seed is None else seed)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(processor, "random", SimpleNamespace(Random=seeded))
        yield


@pytest.fixture(scope="module", autouse=True)
def _imports_frozen(request):
    """An engine collects as it starts and closes. Walking all that is imported would take most of a small test."""
    stash = request.config.stash
    if len(sys.modules) > stash.get(FROZEN_MODULES, 0) + 50 or not gc.get_freeze_count():
        gc.unfreeze()
        gc.collect()
        gc.freeze()
        stash[FROZEN_MODULES] = len(sys.modules)


@pytest.fixture(scope="module", autouse=True)
def _no_engine_outlives_its_module():
    """An idle engine opens files and sends steps at every heartbeat, which other tests would take for their own."""
    yield

    def none_runs():
        return all(thread.name != "vattn-engine" for thread in threading.enumerate())

    if not none_runs():
        gc.collect()
        wait_until(none_runs)


@pytest.fixture(scope="module", autouse=True)
def _ranks_are_forked(request):
    """With a GPU they are not, since a process that has touched CUDA cannot be forked."""
    with pytest.MonkeyPatch.context() as patch:
        if not (request.node.get_closest_marker("unforked_ranks") or torch.cuda.is_available()):
            patch.setattr(spawning, "subprocess", FORKING_SUBPROCESS)
        yield


@pytest.fixture(autouse=True)
def _no_gpu_test_falls_back(request, caplog):
    """If a Hopper kernel did not build, an engine would pass its test on the portable kernels."""
    yield
    if request.node.get_closest_marker("gpu"):
        messages = [record.getMessage() for phase in ("setup", "call") for record in caplog.get_records(phase)]
        assert not [message for message in messages if "kernels for Hopper cannot be built" in message]


@pytest.fixture
def monkeypatch(monkeypatch):
    """Python 3.11 frees a class's old method before it tells its caches, and an engine's thread may call it between."""
    yield monkeypatch
    patches = [vars(owner).get(name) for owner, name, _ in monkeypatch._setattr if isinstance(owner, type)]
    monkeypatch.undo()
    patches.clear()


@pytest.fixture
def ctrl_c():
    """A function with which any thread interrupts the test's."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    signal.signal(signal.SIGINT, handler)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small random Llama with no tokenizer: 256 tokens, 8 heads, 2 KV heads, 512 positions."""
    return save_random_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def smollm2():
    with LLM(SMOLLM2, device="cpu", max_model_len=2048) as llm:
        yield llm


@pytest.fixture(scope="session")
def wordy(tmp_path_factory):
    """The folder of a small random Llama with a tokenizer, a chat template and a very long context."""
    return save_text_model(tmp_path_factory.mktemp("wordy"))
