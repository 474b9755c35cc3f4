"""Workers are killed, frozen and poisoned, and callers see only a pause."""

import math
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.runtime.executors.faults import RAISES
from tests.runtime.executors.support import FAULTS, is_alive, rank_process, rank_processes, split
from tests.support import assert_greedy, greedy, random_prompts, token_ids, wait_until
from vattn import LLM, EngineError, SamplingParams, StructuredOutputsParams
from vattn.runtime.executors import ranks
from vattn.runtime.outputs import RequestOutput

SMALL = {"max_model_len": 512, "kv_cache_memory": "64MiB", "max_num_batched_tokens": 128}


def streamed_until(enough, llm, prompt, params):
    """The same request again and again, so that no fault comes too late to meet it."""
    results = []
    while not (results and enough.is_set()):
        results.append(RequestOutput("", None, prompt))
        for piece in llm.stream(prompt, params):
            results[-1].add(piece)
    return results


def scores(result):
    rows = [*(result.prompt_logprobs or [None])[1:], *(result.outputs[0].logprobs or ())]
    return [max(each.logprob for each in row.values()) for row in rows]


def test_kills_and_a_freeze_change_no_stream(wordy):
    pattern = StructuredOutputsParams(regex=r"([a-f]{3}-\d{2};){90}")
    params = [
        greedy(300),
        greedy(300, logprobs=2, prompt_logprobs=1),
        SamplingParams(seed=1, max_tokens=300, ignore_eos=True, frequency_penalty=0.5, logprobs=0),
        SamplingParams(seed=2, max_tokens=300, structured_outputs=pattern, logprobs=1),
    ] * 2
    params[-1] = greedy(300, allowed_token_ids=[263, 264, 288], bad_words=["cd", "cee"])  # the tokens d, e and ▁c
    prompts, rng = random_prompts([5, 200, 40, 9, 150, 30, 70, 3]), random.Random(0)
    with LLM(wordy, device="cpu", **SMALL) as llm:
        expected, enough = llm.generate(prompts, params), threading.Event()
    with ThreadPoolExecutor(8) as threads, split(wordy, backend="mp", max_worker_restarts=1, **SMALL) as llm:
        streams = [threads.submit(streamed_until, enough, llm, *each) for each in zip(prompts, params, strict=True)]
        for nth, harm in enumerate(["kill", "suspend", "kill"]):
            wait_until(lambda nth=nth: llm.stats().restarts == nth)
            lost, tokens = rank_process(llm, rng.randrange(2)), llm.stats().generation_tokens + rng.randrange(1, 200)
            wait_until(lambda tokens=tokens: llm.stats().generation_tokens >= tokens)
            getattr(lost, harm)()
            wait_until(lambda lost=lost: not is_alive(lost))
        wait_until(lambda: llm.stats().restarts == 3)
        enough.set()
        pairs = [(each, wanted) for stream, wanted in zip(streams, expected, strict=True) for each in stream.result()]
        stats = llm.stats()
    for result, wanted in pairs:
        assert token_ids([result]) == token_ids([wanted])
        assert result.outputs[0].text == wanted.outputs[0].text
        assert scores(result) == pytest.approx(scores(wanted), abs=1e-3)
    assert stats.prompt_tokens == sum(len(result.prompt_token_ids) for result, _ in pairs)
    assert stats.generation_tokens == sum(len(result.outputs[0].token_ids) for result, _ in pairs)
    assert stats.finished == {"length": len(pairs)}
    assert not rank_processes()


def test_a_request_that_keeps_killing_the_workers_fails_alone(tiny):
    with split(tiny, backend="mp", attention_backend=f"{FAULTS}:Faulty", max_worker_restarts=2) as llm:
        first, poison, last = llm.generate(random_prompts([7, RAISES, 20]), greedy(8))
        assert (poison.outputs[0].finish_reason, poison.outputs[0].token_ids) == ("error", [])
        assert "while it ran alone. Rank 1 failed: ArithmeticError: a bad kernel" in poison.outputs[0].stop_reason
        assert_greedy(tiny, first)
        assert_greedy(tiny, last)
        assert llm.stats().finished == {"length": 2, "error": 1}
        assert llm.stats().restarts == 3


def test_a_sleeping_engine_starts_workers_when_woken_and_gives_up_if_they_never_load(tiny, tmp_path, caplog):
    model = shutil.copytree(tiny, tmp_path / "model")
    with split(model, 1, "mp", max_worker_restarts=1) as llm:
        llm.sleep()
        rank_process(llm, 0).kill()
        wait_until(lambda: "will be replaced" in caplog.text)
        llm.reset_prefix_cache()
        assert not rank_processes()
        llm.wake_up()
        assert_greedy(tiny, *llm.generate([[1, 2, 3]], greedy(2)))
        (model / "model.safetensors").unlink()
        rank_process(llm, 0).kill()
        with pytest.raises(EngineError, match=r"Rank 0 failed to start.*no progress: 1; see --max-worker-restarts"):
            llm.generate([[1, 2, 3]])
        assert llm._frontend.engine.error


def test_requests_queue_behind_a_start_that_hangs_and_close_ends_it(tiny, tmp_path, monkeypatch):
    (script := tmp_path / "script").write_text("none freeze")
    monkeypatch.setenv("VATTN_TEST_SCRIPT", str(script))
    monkeypatch.setattr(ranks, "FROZEN_SECONDS", math.inf)
    with ThreadPoolExecutor(1) as threads, split(tiny, 1, "mp", attention_backend=f"{FAULTS}:Scripted") as llm:
        rank_process(llm, 0).kill()
        wait_until(lambda: not script.read_text())  # The new worker has taken its word, so it never ends its loading.
        queued = threads.submit(llm.generate, [[1, 2, 3]])
        wait_until(lambda: llm.stats().waiting == 1)
        llm.reset_prefix_cache()
        assert llm._frontend.engine.recovering
        llm.close()
        with pytest.raises(EngineError, match="closed"):
            queued.result()
    assert not rank_processes()
