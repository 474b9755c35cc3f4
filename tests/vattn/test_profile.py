"""`vattn profile`."""

import json
import math

import pytest

from tests.runtime.api.http.serving import ROOT
from tests.support import wait_until
from vattn.bench.profile import GrowingBatch
from vattn.kvmem.geometry import Geometry
from vattn.kvmem.spec import CacheSpec
from vattn.runtime.scheduling.scheduler import Scheduler
from vattn.workers.spec.model_config import read_model_config

SMALL = ["--device", "cpu", "--page-size", "4KiB", "--context", 128, "--steps", 16]


@pytest.fixture
def lockstep(monkeypatch):
    """The engine records a step only when the profile has asked for one. A tiny model would run away from it."""
    step, close, record = GrowingBatch.step, GrowingBatch.aclose, Scheduler.record
    tokens_read = tokens_allowed = 0

    async def ask_for_a_step(batch):
        nonlocal tokens_read, tokens_allowed
        tokens_allowed = tokens_read
        tokens_read += (count := await step(batch))
        return count

    async def let_go(batch):
        nonlocal tokens_allowed
        tokens_allowed = math.inf
        await close(batch)

    def record_when_asked(scheduler, scheduled, result):
        for first in scheduled.requests[:1]:
            wait_until(lambda first=first: len(first.tokens) - first.prompt_length <= tokens_allowed)
        record(scheduler, scheduled, result)

    monkeypatch.setattr(GrowingBatch, "step", ask_for_a_step)
    monkeypatch.setattr(GrowingBatch, "aclose", let_go)
    monkeypatch.setattr(Scheduler, "record", record_when_asked)


def test_the_batch_grows_at_a_steady_context_until_memory_ends(vattn, tiny, tmp_path, lockstep):
    sizes = [word for size in (1, 4, 16, 32) for word in ("--batch", size)]
    flags = ["--kv-cache-memory", "1MiB", "-o", tmp_path / "p.jsonl"]
    status, out, err = vattn("profile", tiny, *SMALL, *sizes, *flags)
    fit, *lines, end = map(json.loads, out.splitlines())
    assert (status, fit["token_bytes"], fit["pool_tokens"], fit["requests"]) == (0, 512, 2048, 16)
    assert ([line["batch"] for line in lines], end["stopped_by"]) == ([1, 4, 10], "memory")
    assert "stops at 10 requests, for memory" in err
    for line in lines[1:]:
        assert line["mean_context"] == pytest.approx(128, rel=0.25)
        assert line["allocated_bytes_per_second"] / line["tokens_per_second"] == pytest.approx(512, rel=0.4)
    assert end["peak_bytes_per_second"] == max(line["allocated_bytes_per_second"] for line in lines)
    assert end["kvmem_bytes_per_second"] > 0
    assert (tmp_path / "p.png").exists()


@pytest.mark.parametrize(("limit", "cause"), [(130, "has reached"), (100, "--context must be below")])
def test_a_context_that_leaves_no_room_to_decode_is_refused(vattn, tiny, limit, cause):
    status, _, err = vattn("profile", tiny, *SMALL, "--max-model-len", limit, "--batch", 1)
    assert status == 2
    assert f"{cause} the context limit of {limit} tokens" in err


@pytest.mark.parametrize(("name", "kib"), [("yi-6b", 64), ("llama-3-8b", 128), ("yi-34b", 240)])
def test_the_papers_models_have_its_bytes_a_token(name, kib):
    model = read_model_config(str(ROOT / "benchmarks" / name))
    assert model.dtype == "bfloat16"
    assert Geometry((CacheSpec(model.kv_heads, model.head_dim, 2),) * model.layers, 1, 1, 1).token_bytes == kib << 10
