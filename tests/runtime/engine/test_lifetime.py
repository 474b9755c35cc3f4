"""Aborting, threads, sleep, and what an engine leaves behind."""

import gc
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.kvmem.support import open_files
from tests.support import greedy, random_prompts, token_ids, wait_until
from vattn import LLM, ConfigError, EngineError
from vattn.workers.execution.worker import Worker
from vattn.workers.models.llama import Llama

ENDLESS = greedy(None)
PROMPTS = random_prompts([3, 50, 17, 80, 9, 33])


@pytest.fixture
def llm(wordy):
    with LLM(wordy, device="cpu") as llm:
        yield llm


def assert_ends(llm, **finished):
    wait_until(lambda: llm.stats().finished == finished and not llm.stats().running_bytes)


def holdings():
    """Threads, descriptors and mappings of pools, and models."""
    threads = {thread for thread in threading.enumerate() if thread.name.startswith("vattn")}
    descriptors = {f"{number}: {name}" for number, name, _ in open_files()}
    pools = {line.split()[4] for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:" in line}
    return threads | descriptors | pools | {id(each) for each in gc.get_objects() if type(each) is Llama}


def test_closing_or_dropping_a_stream_aborts_its_choices(llm):
    closed, dropped = llm.stream("a", greedy(None, n=2)), llm.stream("b", ENDLESS)
    next(closed), next(dropped)
    closed.close()
    del dropped
    assert_ends(llm, abort=3)


def test_a_stop_string_ends_the_request_in_the_engine(llm):
    llm.generate("a", greedy(None, stop="aa", logit_bias={260: 100}))
    assert_ends(llm, stop=1)


def test_ctrl_c_aborts_the_call_and_leaves_the_engine_working(llm, ctrl_c):
    def interrupt():
        wait_until(lambda: llm.stats().running == 2)
        ctrl_c()

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a", "b"], ENDLESS)
    llm.generate("a", greedy(2))
    assert_ends(llm, abort=2, length=1)


def test_threads_each_get_their_own_results(llm):
    with ThreadPoolExecutor(6) as threads:
        results = list(threads.map(lambda prompt: llm.generate([prompt], greedy())[0], PROMPTS))
    assert token_ids(results) == token_ids(llm.generate(PROMPTS, greedy()))


def test_closing_fails_running_and_later_calls(llm):
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(llm.generate, "a", ENDLESS)
        wait_until(lambda: llm.stats().running)
        llm.close()
    for call in (running.result, lambda: llm.generate("a"), llm.reset_prefix_cache):
        with pytest.raises(EngineError, match="closed"):
            call()


@pytest.mark.parametrize("dropped", [False, True])
def test_a_closed_or_dropped_engine_leaves_nothing(tiny, dropped):
    before = holdings()
    llm = LLM(tiny, device="cpu")
    llm.generate(PROMPTS, greedy(2))
    assert len(holdings() - before) >= 5
    if dropped:
        del llm
    else:
        llm.close()
    assert holdings() - before == set()


def test_an_engine_that_is_collected_on_its_own_thread_still_closes(tiny, monkeypatch):
    before, launch = holdings(), Worker.launch
    owner = [LLM(tiny, device="cpu")]
    worker = owner[0]._frontend.engine._executor._worker

    def drop_and_launch(command):
        owner.clear()
        return launch(worker, command)

    monkeypatch.setattr(worker, "launch", drop_and_launch)  # its next heartbeat calls this
    wait_until(lambda: not owner and not holdings() - before)


def test_an_engine_that_does_not_start_leaves_nothing(tiny):
    before = holdings()
    with pytest.raises(ConfigError):
        LLM(tiny, device="cpu", kv_cache_memory="64KiB", max_model_len=512)
    wait_until(lambda: not holdings() - before)


def test_a_sleeping_engine_holds_nothing_refuses_requests_and_wakes_the_same(llm):
    expected, awake = token_ids(llm.generate(PROMPTS, greedy())), holdings()
    llm.sleep()
    llm.sleep()
    assert (llm.is_sleeping, llm.stats().pool_bytes) == (True, 0)
    assert any(isinstance(each, int) for each in awake - holdings()), "the weights are still there"
    with pytest.raises(EngineError, match="asleep"):
        llm.generate("a")
    llm.wake_up()
    llm.wake_up()
    assert token_ids(llm.generate(PROMPTS, greedy())) == expected


def test_sleep_lets_running_requests_finish(llm):
    pieces = llm.stream("a", greedy(100))
    first = next(pieces)
    llm.sleep()
    assert sum(len(piece.outputs[0].token_ids) for piece in [first, *pieces]) == 100


def test_an_engine_that_cannot_wake_sleeps_on_and_can_try_again(tiny, tmp_path):
    weights = shutil.copytree(tiny, tmp_path / "model") / "model.safetensors"
    with LLM(weights.parent, device="cpu") as llm:
        expected = token_ids(llm.generate(PROMPTS, greedy(4)))
        llm.sleep()
        away = weights.rename(tmp_path / "away")
        with pytest.raises(EngineError, match="could not be loaded"):
            llm.wake_up()
        assert llm.is_sleeping
        away.rename(weights)
        llm.wake_up()
        assert token_ids(llm.generate(PROMPTS, greedy(4))) == expected
