"""One worker in a process of its own, as `vattn serve` has on a GPU. None of this needs Ray."""

import psutil
import pytest

from tests.runtime.executors import faults
from tests.support import assert_greedy, greedy, random_prompts
from vattn import LLM, EngineError
from vattn.runtime.executors import ranks

pytestmark = pytest.mark.unforked_ranks


def in_a_subprocess(model, backend, **settings):
    return LLM(model, distributed_executor_backend="mp", attention_backend=f"{faults.__name__}:{backend}", **settings)


def test_a_device_error_a_frozen_start_and_a_hung_step_lose_no_request(tiny, device, tmp_path, monkeypatch, caplog):
    (script := tmp_path / "script").write_text("error freeze hang")
    monkeypatch.setenv("VATTN_TEST_SCRIPT", str(script))
    monkeypatch.setattr(ranks, "FROZEN_SECONDS", 0.3)
    with in_a_subprocess(tiny, "Scripted", device=device, dtype="float32", max_num_seqs=2, step_timeout=3) as llm:
        results = llm.generate(random_prompts([faults.RAISES, 9]), greedy(4))
        assert llm.stats().restarts == 2
    for result in results:
        assert_greedy(tiny, result)
    error, freeze, hang = (line for line in caplog.messages if "will be replaced" in line)
    assert ("IndexError" if device == "cpu" else "Rank 0") in error
    assert "Rank 0 failed to start: its process has been stopped" in freeze
    assert "Rank 0 did not finish a step in 3 s" in hang


def test_a_first_load_that_hangs_is_given_up(tiny):
    before = set(psutil.Process().children())
    with pytest.raises(EngineError, match="did not load in 1 s; see --load-timeout"):
        in_a_subprocess(tiny, "NeverLoads", device="cpu", load_timeout=1)
    assert set(psutil.Process().children()) <= before
