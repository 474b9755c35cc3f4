"""An engine's memory, by the operating system's count."""

from concurrent.futures import ThreadPoolExecutor

from tests.kvmem.support import system_count
from tests.support import assert_greedy, greedy, random_prompts, wait_until
from vattn import LLM
from vattn.kvmem.backends.host import HostBackend
from vattn.kvmem.pool import MARGIN
from vattn.workers.execution.worker import Worker

TOKEN_BYTES, PAGE = 512, 4096


def test_the_systems_count_follows_the_live_tokens(tiny, monkeypatch):
    used, launch, counts = system_count("cpu"), Worker.launch, []

    def counting(worker, command):
        result = launch(worker, command)
        counts.extend([used()] if command.step.req_ids else [])
        return result

    monkeypatch.setattr(Worker, "launch", counting)
    switches = {"deferred_reclamation": False, "eager_allocation": False, "background_mapping": False}
    with LLM(tiny, device="cpu", page_size=PAGE, **switches) as llm:
        assert used() == 0
        llm.generate(random_prompts([100, 200]), [greedy(300), greedy(100)])
        # The driver learns one step late that a request has ended.
        live = [100 + step + (200 + min(step, 99) if step <= 100 else 0) for step in range(300)]
        # For each request: the rest of its last page, and one in hand.
        spare = [(count - tokens * TOKEN_BYTES) / PAGE for count, tokens in zip(counts, live, strict=True)]
        assert 0 <= min(spare) <= max(spare) <= 4
        wait_until(lambda: used() == 0)


def test_cached_pages_go_back_after_the_idle_time(tiny):
    used, prompts = system_count("cpu"), random_prompts([200])
    with LLM(tiny, device="cpu", kv_cache_idle_seconds=0.1) as llm:
        for _ in range(2):
            (result,) = llm.generate(prompts, greedy())
            assert result.num_cached_tokens == 0
            assert_greedy(tiny, result)
            wait_until(lambda: used() == 0)


def test_cached_pages_stay_until_the_device_runs_low_or_the_engine_closes(tiny, monkeypatch):
    used, free = system_count("cpu"), [2**40]
    monkeypatch.setattr(HostBackend, "memory", lambda _: (free[0], 2**40))
    with LLM(tiny, device="cpu", kv_cache_idle_seconds=3600) as llm:
        llm.generate(random_prompts([200]), greedy())
        assert llm.generate(random_prompts([200]), greedy())[0].num_cached_tokens == 199
        free[0] = 2 * MARGIN
        wait_until(lambda: used() == 0)
        free[0] = 2**40
        llm.generate(random_prompts([200]), greedy())
    assert used() == 0


def test_requests_wait_while_the_device_refuses_memory_and_then_finish(tiny, monkeypatch):
    used, tokens = system_count("cpu"), [0]
    monkeypatch.setattr(HostBackend, "memory", lambda _: (MARGIN + tokens[0] * TOKEN_BYTES - used(), 2**40))
    with ThreadPoolExecutor() as threads, LLM(tiny, device="cpu", page_size=PAGE) as llm:
        results = threads.submit(llm.generate, random_prompts([60, 60]), greedy(100))
        wait_until(lambda: llm._frontend.engine._scheduler.ledger.grant.refused)
        assert llm.stats().steps == 0
        tokens[0] = 120  # enough to start, and not to finish
        wait_until(lambda: llm.stats().preemptions)
        assert not results.done()
        tokens[0] = 160
        for result in results.result(60):
            assert_greedy(tiny, result)
