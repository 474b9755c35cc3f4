"""Routing, and moving requests between replicas. The workers are in this process, so that losing one costs little."""

import asyncio
import functools
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.runtime.engine.replicas import SMALL, breakable, harm_under_load, replicas
from tests.support import assert_greedy, greedy, random_prompts, token_ids, wait_until
from vattn import LLM, AsyncLLM, ConfigError, EngineError, SamplingParams, StructuredOutputsParams
from vattn.runtime.config import EngineConfig
from vattn.runtime.executors.ranks import local_placements
from vattn.runtime.frontend.streaming import stream_outputs

LONG = {"max_model_len": 30_000}
ENDLESS_TOKENS = 29_000  # A request of this length runs until the test ends it.


@pytest.fixture(scope="module")
def single(wordy):
    with LLM(wordy, device="cpu", **SMALL) as llm:
        yield llm


@pytest.fixture
def llm(wordy):
    with breakable(wordy, **LONG) as llm:
        yield llm


def each(llm, name):
    return [getattr(replica.stats(), name) for replica in replicas(llm)]


def whole(stream):
    result = next(stream)
    for piece in stream:
        result.add(piece)
    return result


def scores(result):
    rows = [*(result.prompt_logprobs or [None])[1:], *(result.outputs[0].logprobs or ())]
    return [max(entry.logprob for entry in row.values()) for row in rows]


def test_a_call_is_shared_and_gets_one_engines_tokens_and_statistics(wordy, single):
    """A second choice waits for the first only to save 16 tokens, so no prompt is shorter, or split between steps."""
    lengths = [20, 200, 40, 24, 150, 30]
    prompts, params = random_prompts(lengths), SamplingParams(n=2, seed=3, max_tokens=9)
    before = single.stats()
    with breakable(wordy, max_num_batched_tokens=512) as llm:
        assert token_ids(llm.generate(prompts, params)) == token_ids(single.generate(prompts, params))
        total, one = llm.stats(), single.stats()
        assert [finished.total() for finished in each(llm, "finished")] == [6, 6]
        assert llm._frontend.engine.limits.max_num_seqs == 2 * single._frontend.engine.limits.max_num_seqs
    assert total.generation_tokens == one.generation_tokens - before.generation_tokens
    assert total.cached_tokens == sum(length - 1 for length in lengths)  # a prompt's choices stay together
    assert (total.finished.total(), sum(total.request_time.counts), total.request_prompt_tokens.total) == (12, 12, 928)
    assert (total.token_bytes, total.ceiling_bytes) == (one.token_bytes, 2 * one.ceiling_bytes)


def test_a_conversations_next_turn_lands_where_its_prefix_is(wordy):
    with breakable(wordy, 3) as llm:
        firsts = llm.generate(random_prompts([70] * 12), greedy(5))
        assert each(llm, "prompt_tokens") == [4 * 70] * 3
        for first in firsts:
            [second] = llm.generate([[*first.prompt_token_ids, *first.outputs[0].token_ids, 1, 2]], greedy(1))
            assert second.num_cached_tokens == 74


@pytest.mark.parametrize(("max_num_seqs", "expected"), [(64, [1, 8]), (3, [3, 3])])
def test_a_popular_prefix_spills_over_from_a_replica_that_is_overloaded_or_full(wordy, max_num_seqs, expected):
    [prefix] = random_prompts([64])
    with breakable(wordy, max_num_seqs=max_num_seqs) as llm:
        llm.generate([[*prefix, number] for number in range(sum(expected))], greedy(1))
        assert sorted(finished.total() for finished in each(llm, "finished")) == expected


@pytest.mark.parametrize("restarts", [0, 5])
def test_streams_go_on_at_another_replica_without_waiting_for_new_workers(wordy, single, restarts):
    params = [
        greedy(40, logprobs=2, prompt_logprobs=1),
        SamplingParams(seed=1, max_tokens=40, ignore_eos=True, frequency_penalty=0.5, logprobs=0, n=2),
        SamplingParams(seed=2, max_tokens=40, structured_outputs=StructuredOutputsParams(regex=r"([a-f]{3}-\d;){90}")),
    ]
    pairs = [(prompt, each) for each in params for prompt in random_prompts([5, 90], seed=each.seed)]
    expected = single.generate(*map(list, zip(*pairs, strict=True)))

    async def run(llm):
        generations = llm._frontend.prepare_all(pairs)
        results = [generation.empty_output() for generation in generations]
        async for index, piece in stream_outputs(llm._frontend, generations):
            results[index].add(piece)
        return results

    with breakable(wordy, kind=AsyncLLM, max_worker_restarts=restarts) as llm:
        (lost, _), engine = replicas(llm), llm._frontend.engine
        lost._executor.may_start.clear()
        harm_under_load(llm, lost._executor.lose, tokens=20)
        results = asyncio.run(run(llm))
        assert each(llm, "finished") == [{}, {"length": 8}]
        assert llm.stats().generation_tokens == 8 * 40
        assert (bool(lost.error), lost.recovering) == (not restarts, bool(restarts))
        assert (engine.error, engine.recovering) == (None, False)
        asyncio.run(llm.reset_prefix_cache())
        if restarts:
            lost._executor.may_start.set()
            wait_until(lambda: lost.is_ready)
            asyncio.run(llm.generate(random_prompts([3, 4]), greedy(2)))
            assert lost.stats().finished == {"length": 1}
    assert token_ids(results) == token_ids(expected)
    for result, wanted in zip(results, expected, strict=True):
        assert result.outputs[0].text == wanted.outputs[0].text
        assert scores(result) == pytest.approx(scores(wanted), abs=1e-3)


def test_with_all_replicas_lost_the_first_one_back_takes_every_request(llm, wordy):
    executors, engine = [replica._executor for replica in replicas(llm)], llm._frontend.engine
    for executor in executors:
        executor.may_start.clear()
        executor.lose()
    wait_until(lambda: engine.recovering)
    with ThreadPoolExecutor(1) as threads:
        call = threads.submit(llm.generate, random_prompts([4] * 4), greedy(4))
        wait_until(lambda: each(llm, "waiting") == [2, 2])
        executors[1].may_start.set()
        for result in call.result():
            assert_greedy(wordy, result)
    assert each(llm, "finished") == [{}, {"length": 4}]


def poison(llm, length):
    for replica in replicas(llm):
        steps = replica._in_flight
        replica._executor.is_lost = lambda steps=steps: any(
            request.prompt_length == length for step in steps for request in step.requests
        )


def test_requests_that_kill_workers_fail_alone_and_stop_no_replica(wordy):
    with breakable(wordy, 3, max_worker_restarts=2) as llm:
        poison(llm, 33)
        for number in range(1, 6):
            [result] = llm.generate(random_prompts([33]), greedy(2))
            assert "while it ran alone" in result.outputs[0].stop_reason
            wait_until(lambda: all(replica.is_ready for replica in replicas(llm)))
            assert llm.stats().restarts == 3 * number


def test_without_restarts_such_a_request_costs_two_replicas_and_the_last_loss_fails_the_engine(wordy):
    with breakable(wordy, 3, max_worker_restarts=0) as llm:
        poison(llm, 33)
        with pytest.raises(EngineError, match="unplugged"):
            llm.generate(random_prompts([33]), greedy(2))
        assert sorted(bool(replica.error) for replica in replicas(llm)) == [False, True, True]
        llm.sleep()
        llm.wake_up()
        assert_greedy(wordy, *llm.generate(random_prompts([5]), greedy(2)))
        for call in [lambda: llm.generate(random_prompts([33]))] * 2 + [llm.reset_prefix_cache]:
            with pytest.raises(EngineError, match="The engine has failed: It was unplugged"):
                call()


def test_under_random_losses_and_aborts_each_request_ends_once_with_the_right_tokens(wordy, single):
    prompts = random_prompts(range(3, 90, 11))
    expected, enough = single.generate(prompts, greedy(24)), threading.Event()

    def client(seed):
        rng, calls = random.Random(seed), []
        while not enough.is_set():
            index = rng.randrange(len(prompts))
            calls.append(rng.choice(["length", "abort"]))
            if calls[-1] == "length":
                assert token_ids([whole(llm.stream(prompts[index], greedy(24)))]) == token_ids([expected[index]])
            else:
                stream = llm.stream(prompts[index], greedy(ENDLESS_TOKENS))
                next(stream)
                enough.wait(rng.random() / 30)
                stream.close()
        return calls

    with breakable(wordy, 3, max_worker_restarts=1000, **LONG) as llm, ThreadPoolExecutor(6) as threads:
        clients, rng = [threads.submit(client, seed) for seed in range(6)], random.Random(0)
        try:
            for number in range(1, 11):
                due = llm.stats().generation_tokens + rng.randrange(10, 60)
                wait_until(lambda due=due: llm.stats().generation_tokens >= due)
                rng.choice([replica for replica in replicas(llm) if replica.load] or replicas(llm))._executor.lose()
                wait_until(lambda number=number: llm.stats().restarts == number)
                wait_until(lambda: all(replica.is_ready for replica in replicas(llm)))
        finally:
            enough.set()
        calls = Counter(ending for client in clients for ending in client.result())
        wait_until(lambda: llm.stats().finished.total() >= calls.total())
        assert llm.stats().finished == calls
        assert [replica.load for replica in replicas(llm)] == [0, 0, 0]


def test_an_abort_that_comes_while_a_request_has_no_replica_takes_effect(llm):
    engine, routing = llm._frontend.engine, threading.Event()
    generation = llm._frontend.prepare([1, 2, 3], greedy(400))
    engine._router.submit(routing.wait)
    engine.submit(generation.requests)
    generation.abort()
    routing.set()
    wait_until(lambda: generation.requests[0].finish_reason)
    assert (llm.stats().finished, llm.stats().generation_tokens) == ({"abort": 1}, 0)


def test_sleep_waits_for_a_request_that_has_yet_to_move(wordy):
    def is_due(replica):
        """Only the request's first replica gets this far, and it goes no further until `sleep` has been called."""
        if due := replica.stats().generation_tokens > 150:
            wait_until(lambda: llm.is_sleeping)
        return due

    with breakable(wordy, max_worker_restarts=0) as llm, ThreadPoolExecutor(1) as threads:
        for replica in replicas(llm):
            replica._executor.lose(functools.partial(is_due, replica))
        stream = llm.stream([1, 2, 3], greedy(200))
        result = next(stream)
        [busy] = (replica for replica in replicas(llm) if replica.load)
        asleep = threads.submit(llm.sleep)
        for piece in stream:
            result.add(piece)
        asleep.result()
        assert (bool(busy.error), len(result.outputs[0].token_ids), llm.is_sleeping) == (True, 200, True)


def test_reset_sleep_wake_and_close_reach_every_replica(llm, wordy):
    prompts = random_prompts([70, 71])
    llm.generate(prompts, greedy(2))
    llm.reset_prefix_cache()
    assert [result.num_cached_tokens for result in llm.generate(prompts, greedy(2))] == [0, 0]
    llm.sleep()
    assert (llm.is_sleeping, each(llm, "pool_bytes")) == (True, [0, 0])
    with pytest.raises(EngineError, match="asleep"):
        llm.generate(prompts)
    llm.wake_up()
    streams = [llm.stream(prompt, greedy(ENDLESS_TOKENS, n=4)) for prompt in prompts]
    for stream in streams:
        next(stream)
    wait_until(lambda: [replica.load for replica in replicas(llm)] == [4, 4])
    llm.close()
    for stream in streams:
        with pytest.raises(EngineError, match="closed"):
            list(stream)
    assert not [thread for thread in threading.enumerate() if thread.name == "vattn-router"]


def test_a_replica_that_cannot_wake_leaves_the_others_serving_and_is_tried_again(llm, wordy, monkeypatch):
    llm.sleep()
    with monkeypatch.context() as patch:
        patch.setattr(replicas(llm)[1]._executor._worker, "_wake_up", lambda skipped: "There is no room.")
        with pytest.raises(EngineError, match="On replica 1: There is no room"):
            llm.wake_up()
    llm.generate(random_prompts([3, 4]), greedy(2))
    llm.wake_up()
    llm.generate(random_prompts([3, 4]), greedy(2))
    assert each(llm, "finished") == [{"length": 3}, {"length": 1}]


@pytest.mark.parametrize(
    ("device", "tp", "dp", "each", "expected"),
    [
        ("cuda", 1, 3, 1, [[0], [1], [2]]),
        ("cuda:1", 2, 2, 1, [[1, 2], [3, 4]]),
        ("cuda", 1, 4, 2, [[0], [0], [1], [1]]),
        ("cuda", 2, 3, 1, "need 6 GPUs from cuda:0 on, but this machine has 5. Lower --data-parallel-size to 2,"),
        ("cuda:2", 1, 8, 2, "Lower --data-parallel-size to 6,"),
        ("cuda", 8, 2, 1, "Lower --tensor-parallel-size and --data-parallel-size,"),
    ],
)
def test_subprocess_replicas_get_gpus_of_their_own_or_a_count_that_fits(monkeypatch, device, tp, dp, each, expected):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 5)
    sizes = {"tensor_parallel_size": tp, "data_parallel_size": dp, "ranks_per_gpu": each}
    config = EngineConfig("m", distributed_executor_backend="mp", **sizes)
    if isinstance(expected, str):
        with pytest.raises(ConfigError, match=expected):
            local_placements(config, device, 0)
    else:
        assert [[rank.gpu for rank in local_placements(config, device, n)] for n in range(dp)] == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data_parallel_size": 0}, r"data_parallel_size \(--data-parallel-size\) must be"),
        ({"data_parallel_size": 2, "distributed_executor_backend": "uni"}, "uni runs one worker"),
        ({"data_parallel_size": 2, "ranks_per_gpu": 2}, "with --distributed-executor-backend mp"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        LLM("/no/such/model", **settings)
