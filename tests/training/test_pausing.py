"""vLLM's pause modes and sleep levels."""

import asyncio
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.lora.support import assert_are_from, logprob_errors
from tests.runtime.engine.replicas import breakable
from tests.support import greedy, random_prompts, reference, token_ids, wait_until
from tests.training.support import ENGINE, stop_after_tokens, trained
from vattn import LLM, AsyncLLM, EngineError, InvalidRequestError
from vattn.kvmem.arena import Arena
from vattn.kvmem.backends.devices import open_backend
from vattn.runtime.engine.factory import replicas_of
from vattn.workers.execution.host_weights import HostWeights

PROMPT, LONG = random_prompts([40])[0], greedy(60, logprobs=0)


@pytest.fixture(params=[1, 2], ids=["alone", "replicas"])
def llm(request, tiny):
    with LLM(tiny, **ENGINE) if request.param == 1 else breakable(tiny) as llm:
        yield llm


@pytest.fixture
def threads():
    with ThreadPoolExecutor(3) as threads:
        yield threads


def interrupt(llm, threads, control):
    """The future of a request, during which `control` has been called and has returned."""
    engines = replicas_of(llm._frontend.engine)
    stops = [stop_after_tokens(engine, 5) for engine in engines]
    running = threads.submit(llm.generate, PROMPT, LONG)
    wait_until(lambda: any(stopped.is_set() for stopped, _ in stops))
    busy = next(engine for engine, (stopped, _) in zip(engines, stops, strict=True) if stopped.is_set())
    controlling = threads.submit(control)
    wait_until(lambda: not busy._inbox.empty())
    for _, go_on in stops:
        go_on.set()
    controlling.result()
    return running


@pytest.mark.parametrize(("mode", "reason"), [("abort", "abort"), ("wait", "length")])
def test_a_pause_ends_the_requests_and_refuses_new_ones(llm, threads, tiny, mode, reason):
    running = interrupt(llm, threads, lambda: llm.pause_generation(mode=mode))
    assert running.result()[0].outputs[0].finish_reason == reason
    assert llm.is_paused
    with pytest.raises(EngineError, match="paused; resume it first"):
        llm.generate(PROMPT)
    llm.resume_generation()
    assert_are_from([reference(tiny)], results := llm.generate(PROMPT, LONG))
    assert results[0].num_cached_tokens == 0


def test_kept_requests_go_on_with_the_new_weights_and_none_of_the_old_cache(llm, threads, tiny):
    running = interrupt(llm, threads, lambda: llm.pause_generation(mode="keep", clear_cache=False))
    tokens = llm.stats().generation_tokens
    later = threads.submit(llm.generate, PROMPT[::-1], LONG)
    wait_until(lambda: llm.stats().waiting == 2)
    llm.update_weights((changed := trained(tiny)).state_dict())
    assert 5 <= llm.stats().generation_tokens == tokens < 60
    llm.resume_generation()
    [result] = running.result()
    assert logprob_errors(reference(tiny), result)[:tokens].max() < 1e-3
    assert logprob_errors(changed, result)[tokens:].max() < 1e-3
    assert_are_from([changed], later.result())


@pytest.mark.parametrize("level", [0, 1, 2])
def test_requests_can_be_kept_through_a_sleep(llm, threads, tiny, level):
    running = interrupt(llm, threads, lambda: llm.sleep(level, mode="keep"))
    assert llm.is_sleeping
    assert not running.done()
    assert bool(llm.stats().pool_bytes) == (level == 0)
    assert llm.wake_up()
    assert_are_from([reference(tiny)], running.result())


def test_kept_requests_wait_for_the_weights_if_the_pause_ends_during_a_sleep(llm, threads, tiny):
    running = interrupt(llm, threads, lambda: llm.pause_generation(mode="keep"))
    llm.sleep()
    llm.resume_generation()
    llm.wake_up(tags=["weights"])
    llm.update_weights({})
    assert llm.stats().waiting == 1
    llm.wake_up()
    assert_are_from([reference(tiny)], running.result())


def test_closing_a_paused_engine_fails_the_requests_that_it_holds(llm, threads):
    running = interrupt(llm, threads, lambda: llm.pause_generation(mode="keep"))
    llm.close()
    with pytest.raises(EngineError, match="closed"):
        running.result()


def test_level_1_reads_no_checkpoint_and_level_2_frees_its_copy(tiny, tmp_path):
    async def main():
        async with AsyncLLM(model := shutil.copytree(tiny, tmp_path / "model"), **ENGINE) as llm:
            before = token_ids(await llm.generate(PROMPT, greedy()))
            (model / "model.safetensors").unlink()
            await llm.sleep(1)
            assert await llm.wake_up()
            assert token_ids(await llm.generate(PROMPT, greedy())) == before
            size = 4 * sum(each.numel() for each in reference(tiny).parameters())
            assert llm.stats().host_weight_bytes == llm.stats().weight_bytes == size
            await llm.sleep(1)
            await llm.sleep(2)
            await llm.sleep(1)
            assert not llm.stats().host_weight_bytes
            with pytest.raises(EngineError, match="has no weights"):
                await llm.wake_up()

    asyncio.run(main())


def test_unknown_levels_modes_and_tags_are_refused(tiny):
    with LLM(tiny, **ENGINE) as llm:
        for call, cause in [
            (lambda: llm.sleep(3), "level must be 0, 1 or 2"),
            (lambda: llm.pause_generation(mode="stop"), "mode must be abort, wait or keep"),
            (lambda: llm.wake_up("weights"), "tags must be a list"),
        ]:
            with pytest.raises(InvalidRequestError, match=cause):
                call()
        assert (llm.is_sleeping, llm.is_paused) == (False, False)


def test_weights_leave_the_device_and_return_to_the_same_addresses(device):
    arena = Arena(open_backend(torch.device(device)))
    weight = arena.empty((3000, 3000), torch.float32).normal_()
    host = HostWeights(arena)
    for change in 0, 0, 1:
        weight += change
        expected, host.is_stale = weight.clone(), host.is_stale or bool(change)
        host.leave_device()
        assert arena.size == 0
        host.return_to_device()
        assert torch.equal(weight, expected)
    host.close()
    arena.clear()
