"""Transfers that fail or are cut short. The request must end as it would have without them."""

import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from tests.families import save_family
from tests.lora.support import assert_are_from, save_adapters
from tests.runtime.cache.hybrids import checked
from tests.runtime.disaggregation.pair import Pair
from tests.runtime.engine.replicas import Breakable
from tests.runtime.engine.test_windows import LONG
from tests.runtime.executors.support import rank_process
from tests.support import greedy, random_prompts, wait_until
from vattn import EngineError
from vattn.runtime.executors.base import WorkersLostError
from vattn.runtime.executors.settings import worker_config
from vattn.runtime.frontend import processor

SCORED = greedy(6, logprobs=3)
(PROMPT,) = random_prompts([200])


def after_96_tokens(pair, harm):
    """The prefill engine stops at its fourth chunk. Once the first three have arrived, its thread calls `harm`."""
    executor, steps = pair.prefill.engine._executor, []

    def send(command):
        steps.extend(command.step.counts)
        if len(steps) == 4:
            del executor.send
            wait_until(lambda: pair.decode.stats().transferred_tokens == 96)
            harm()
        type(executor).send(executor, command)

    executor.send = send


def lose_workers():
    raise WorkersLostError("It was unplugged.")


def threads_of_streams():
    return [each for each in threading.enumerate() if each.name in ("vattn-kv-sender", "vattn-kv-in")]


@pytest.mark.parametrize(
    ("family", "changes", "drafter", "kept"),
    [
        ("llama", {}, None, 96),
        ("gemma3_text", LONG, None, 96),
        ("qwen3_5_text", {}, None, 0),
        ("qwen3_5_text", {}, "mistral", 0),
    ],
)
def test_after_a_loss_in_mid_transfer_only_the_rest_is_computed_but_a_state_starts_again(
    tmp_path, family, changes, drafter, kept, caplog
):
    model, settings = save_family(tmp_path / "model", family, **changes), {"page_size": 4096}
    if drafter:  # so that a cache has both a state and a sliding window
        settings["speculative_config"] = {"method": "draft_model", "num_speculative_tokens": 1}
        settings["speculative_config"]["model"] = save_family(tmp_path / "drafter", drafter)
    with Pair(model, **settings) as pair:
        after_96_tokens(pair, lose_workers)
        checked(model, pair.decode.generate([PROMPT], greedy(1, logprobs=3)))
        assert (pair.outcome, pair.computed_by_decode) == ((0, 96, 1), 200 - kept)
        assert "transfer has failed" in caplog.text
        wait_until(lambda: pair.prefill.stats().restarts and not pair.prefill.engine.recovering)
        checked(model, pair.decode.generate([PROMPT[::-1]], SCORED))
        assert pair.outcome == (1, 96 + 199, 1)


def test_a_decode_engine_that_loses_its_workers_asks_for_the_prompt_again(tiny, monkeypatch):
    monkeypatch.setattr(
        processor, "start_executors", lambda config, model, **_: [Breakable(worker_config(config, model, "cpu"))]
    )
    with Pair(tiny) as pair:

        def harm():
            pair.decode.engine._executor.lose()
            wait_until(lambda: len(pair.jobs) == 2)

        after_96_tokens(pair, harm)
        checked(tiny, pair.decode.generate([PROMPT], SCORED))
        assert (pair.outcome, pair.decode.stats().restarts) == ((1, 96 + 199, 0), 1)
        wait_until(lambda: pair.prefill.stats().finished == {"abort": 1, "length": 1})


def test_a_worker_that_inherits_its_cache_does_not_trust_tokens_that_were_still_to_be_copied(tiny):
    with Pair(tiny, keep_memory_on_restart=True, prefill_settings={"keep_memory_on_restart": False}) as pair:
        executor, rank = pair.decode.engine._executor, rank_process(pair.decode, 0)

        def send(command):
            if command.step.kv_transfers.copies:
                del executor.send
                rank.kill()
            type(executor).send(executor, command)

        executor.send = send
        checked(tiny, pair.decode.generate([PROMPT], SCORED))
        assert pair.decode.stats().restarts == 1


def test_an_abort_in_mid_transfer_frees_both_sides_while_other_requests_go_on(tiny):
    with Pair(tiny) as pair:
        generation, aborted = pair.decode._frontend.prepare(PROMPT, SCORED), threading.Event()
        after_96_tokens(pair, aborted.wait)
        try:
            pair.decode._frontend.submit([generation])
            wait_until(lambda: pair.decode.stats().transferred_tokens == 96)
            checked(tiny, pair.decode.generate([[1, 2, 3]], SCORED))
            generation.abort()
            wait_until(lambda: not pair.decode.stats().running)
        finally:
            aborted.set()
        wait_until(lambda: pair.prefill.stats().finished == {"abort": 1} and not threads_of_streams())
        assert checked(tiny, pair.decode.generate([PROMPT], SCORED)) == [96]
        assert pair.outcome == (1, 199, 0)


def test_a_job_that_nobody_runs_is_cancelled_at_the_timeout(tiny, caplog):
    with Pair(tiny, timeout=0.05) as pair:
        jobs = []
        pair.submit = lambda job: jobs.append(Future()) or jobs[-1]
        checked(tiny, pair.decode.generate([PROMPT], SCORED))
        assert pair.outcome == (0, 0, 1)
        assert all(each.cancelled() for each in jobs)
        assert "kv_transfer_timeout" in caplog.text


def test_no_prompt_waits_once_the_last_prefill_engine_has_gone(tiny):
    def lose_all(job):
        jobs.append(Future())
        pair.is_available = False
        return jobs[-1]

    with Pair(tiny) as pair:
        pair.submit, jobs = lose_all, []
        for prompt in PROMPT, PROMPT[::-1]:
            checked(tiny, pair.decode.generate([prompt], SCORED))
        assert (pair.outcome, [each.cancelled() for each in jobs]) == ((0, 0, 2), [True])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"dtype": "bfloat16"}, "differ in dtype"), ({"max_model_len": 128}, "room for only 128"), (None, "is paused")],
)
def test_a_prefill_engine_refuses_a_job_that_it_cannot_run(tiny, settings, cause, caplog):
    with Pair(tiny, prefill_settings=settings) as pair, ThreadPoolExecutor() as threads:
        if not settings:
            pair.prefill.pause_generation(mode="keep")
        pair.submit = lambda job: threads.submit(Pair.submit, pair, job)  # whose future has the error
        checked(tiny, pair.decode.generate([PROMPT], SCORED))
        assert pair.outcome == (0, 0, 1)
        assert cause in caplog.text
        with pytest.raises(EngineError, match=cause):
            pair.prefill.engine.run(pair.jobs[0])


def test_a_prefill_engine_refuses_a_job_whose_adapter_has_other_weights_there(tiny, tmp_path, caplog):
    """Its files may have changed between the starts of two replicas."""
    (_, ours, theirs), (_, merged, _) = save_adapters(tmp_path, tiny, {}, {})
    decode, prefill = ({"lora_modules": [f"{ours.lora_name}={each.lora_path}"]} for each in (ours, theirs))
    with Pair(tiny, enable_lora=True, prefill_settings=prefill, **decode) as pair, ThreadPoolExecutor() as threads:
        pair.submit = lambda job: threads.submit(Pair.submit, pair, job)  # whose future has the error
        assert_are_from([merged], pair.decode.generate([PROMPT], SCORED, lora_request=ours))
        assert pair.outcome == (0, 0, 1)
        assert "other weights for the adapter" in caplog.text


def test_a_rank_takes_nothing_without_the_key_and_no_piece_beyond_the_prompt(tiny, caplog):
    replies = []

    def connect(job):
        host, port = job.receivers[0].split(":")
        for message in bytes(len(job.key)), job.key + (201).to_bytes(4):
            with socket.create_connection((host, int(port)), 60) as connection:
                connection.sendall(message)
                replies.append(connection.recv(1))
        return Future()

    with Pair(tiny) as pair:
        pair.submit = connect
        checked(tiny, pair.decode.generate([PROMPT], SCORED))
        assert (pair.outcome, replies) == ((0, 0, 1), [b"", b""])
        assert "A piece from 0 to 201" in caplog.text


def test_a_rank_goes_on_listening_after_it_could_not_start_a_thread(tiny, monkeypatch):
    def fail_once(thread, start=threading.Thread.start):
        if thread.name == "vattn-kv-in" and not failed:
            failed.append(thread)
            raise RuntimeError("can't start new thread")
        start(thread)

    def connect_first(job):
        host, port = job.receivers[0].split(":")
        with socket.create_connection((host, int(port)), 60) as connection:
            connection.recv(1)  # until the rank closes it
        return Pair.submit(pair, job)

    monkeypatch.setattr(threading.Thread, "start", fail_once)
    with Pair(tiny) as pair:
        pair.submit, failed = connect_first, []
        checked(tiny, pair.decode.generate([PROMPT], SCORED))
        assert (pair.outcome, len(failed)) == ((1, 199, 0), 1)


def test_a_job_that_is_preempted_goes_on_where_its_transfer_was(tmp_path):
    model, urgent = save_family(tmp_path, "gemma3_text", **LONG), []

    def overtake():
        urgent.append(threads.submit(pair.prefill.generate, [[1, 2, 3]], greedy(6, logprobs=3, priority=-1)))
        wait_until(lambda: pair.prefill.engine._inbox.qsize())

    with Pair(model, page_size=4096, prefill_settings={"max_num_seqs": 1}) as pair, ThreadPoolExecutor() as threads:
        after_96_tokens(pair, overtake)
        checked(model, pair.decode.generate([PROMPT], SCORED) + urgent[0].result())
        assert (pair.outcome, pair.prefill.stats().preemptions) == ((1, 199, 0), 1)
