"""--keep-memory-on-restart, with worker processes that are really killed."""

import contextlib
import copy
import random
import shutil
from pathlib import Path

import pytest

from tests.families import save_family
from tests.lora.support import assert_are_from, save_adapter
from tests.runtime.executors.faults import RAISES
from tests.runtime.executors.support import FAULTS, rank_process, rank_processes, split
from tests.support import greedy, random_prompts, reference, token_ids, wait_until
from tests.training.support import trained
from vattn import LLM, EngineError

ENGINE = {"max_model_len": 512, "kv_cache_memory": "16MiB", "page_size": 4096, "max_num_batched_tokens": 32}
PROMPT = random_prompts([300])[0]


def keeping(model, ranks=1, **settings):
    return split(model, ranks, "mp", keep_memory_on_restart=True, **ENGINE | settings)


def kill_after(llm, *steps, rank=0, before_the_kill=lambda: None):
    """Kill a rank once each of these numbers of further steps has been scheduled. Two steps are then in flight."""
    executor, due = llm._frontend.engine._executor, sorted((llm.stats().steps + each for each in steps), reverse=True)

    def receive():
        if due and llm.stats().steps >= due[-1] and not llm._frontend.engine.recovering:
            due.pop()
            before_the_kill()
            rank_process(llm, rank).kill()
        return type(executor).receive(executor)

    executor.receive = receive


def kept_files():
    """The pages that the driver holds, as their sizes and paths."""
    files = []
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # the pool may have released it meanwhile
            files += [(link.stat().st_size, link)] * ("vattn-page" in str(link.readlink()))
    return files


def spoil_values(model):
    """Only the checkpoint's header stays as it was."""
    data = (path := Path(model, "model.safetensors")).read_bytes()
    header = 8 + int.from_bytes(data[:8], "little")
    path.write_bytes(data[:header] + bytes(len(data) - header))


def computed_tokens(llm):
    return llm.stats().step_tokens.total


@pytest.mark.parametrize(("family", "ranks"), [("llama", 2), ("qwen3_5_text", 1), ("mistral", 1)])
def test_a_request_goes_on_with_neither_its_prompt_computed_nor_the_weights_read(family, ranks, tmp_path):
    model = save_family(tmp_path, family, tie_word_embeddings=False)
    expected = copy.deepcopy(reference(model))  # transformers' own tensors map the file
    with keeping(model, ranks) as llm:
        spoil_values(model)
        kill_after(llm, 32, rank=ranks - 1)
        assert_are_from([expected], llm.generate(PROMPT, greedy(40, logprobs=0)))
        assert llm.stats().restarts == 1
        assert computed_tokens(llm) < 300 + 2 * 40  # a hybrid goes back to the snapshot at its prompt's end
    assert not kept_files()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"kv_cache_memory": "192KiB", "max_model_len": 256, "kv_layout": "per-layer"}),
        ("qwen3_5_text", {}),
        ("gemma3_text", {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2, "adaptive": False}}),
    ],
)
def test_kills_at_random_moments_change_no_text_and_leak_no_memory(family, settings, tmp_path):
    model, rng = save_family(tmp_path, family, tie_word_embeddings=False), random.Random(0)
    prompts = [PROMPT[: rng.choice([0, 50, 90])] + each for each in random_prompts(rng.choices(range(1, 60), k=10))]
    params = [greedy(rng.randint(20, 70)) for _ in prompts]
    with LLM(model, device="cpu", **ENGINE) as plain:
        expected = token_ids(plain.generate(prompts, params))
    with keeping(model, **settings, max_num_seqs=4, max_worker_restarts=9) as llm:
        kill_after(llm, *(15 * nth + rng.randrange(3, 12) for nth in range(4)))
        assert token_ids(llm.generate(prompts, params)) == expected
        assert token_ids(llm.generate(prompts, params)) == expected  # from the cache that has survived
        assert llm.stats().restarts == 4
        llm.sleep()
        assert not kept_files()


@pytest.mark.parametrize("harm", [None, "kill", "suspend"])
def test_a_standby_process_takes_over_unless_it_has_died_or_frozen(tiny, harm):
    others = set(rank_processes())
    with keeping(tiny) as llm:
        [standby] = set(rank_processes()) - others - {rank_process(llm, 0)}
        if harm:
            getattr(standby, harm)()
        kill_after(llm, 15)
        assert_are_from([reference(tiny)], llm.generate(PROMPT, greedy(20, logprobs=0)))
        assert (llm.stats().restarts, rank_process(llm, 0) == standby) == (1, not harm)
        assert len(set(rank_processes()) - others) == 2
    assert set(rank_processes()) <= others


def test_updated_weights_and_the_cache_of_an_adapter_survive(tiny, tmp_path):
    request, merged = save_adapter(tmp_path / "adapter", changed := trained(tiny))
    with keeping(tiny, enable_lora=True) as llm:
        llm.update_weights(changed.state_dict())
        kill_after(llm, 15)
        assert_are_from([merged], llm.generate(PROMPT, greedy(20, logprobs=0), lora_request=request))
        assert (llm.stats().restarts, computed_tokens(llm) < 330) == (1, True)


def overwrite_weights():
    with max(kept_files())[1].open("r+b") as page:
        page.write(bytes(512))  # the embedding of token 0, which running requests have already read


def test_weights_that_something_has_overwritten_are_read_again_and_an_update_is_reported_lost(tiny):
    with keeping(tiny) as llm:
        kill_after(llm, 15, before_the_kill=overwrite_weights)
        assert_are_from([reference(tiny)], llm.generate([0, 201] * 150, greedy(20, logprobs=0)))
        assert computed_tokens(llm) > 600
        llm.update_weights(trained(tiny).state_dict())
        kill_after(llm, 5, before_the_kill=overwrite_weights)
        with pytest.raises(EngineError, match="The updated weights were lost with the workers"):
            llm.generate(PROMPT, greedy())


def test_workers_that_die_as_they_start_do_not_pass_the_checkpoint_off_as_the_update(tiny):
    with keeping(tiny) as llm:
        executor = llm._frontend.engine._executor

        def start_and_die(check):
            del executor.start
            executor.start(check)
            executor.stop()
            raise EngineError("Its process died.")

        llm.update_weights(trained(tiny).state_dict())
        executor.start = start_and_die
        kill_after(llm, 5, before_the_kill=overwrite_weights)
        for _ in range(2):
            with pytest.raises(EngineError, match="The updated weights were lost with the workers"):
                llm.generate(PROMPT, greedy())
            wait_until(lambda: llm.stats().restarts)


def test_after_a_fault_the_weights_are_kept_and_the_cache_is_not(tiny, tmp_path, monkeypatch):
    model = shutil.copytree(tiny, tmp_path / "model")
    (script := tmp_path / "script").write_text("error")
    monkeypatch.setenv("VATTN_TEST_SCRIPT", str(script))
    with keeping(model, attention_backend=f"{FAULTS}:Scripted", max_num_batched_tokens=256) as llm:
        llm.generate(PROMPT, greedy())
        spoil_values(model)
        results = llm.generate(random_prompts([RAISES], seed=1), greedy(logprobs=0))
        results += llm.generate(PROMPT, greedy(logprobs=0))
        assert_are_from([reference(tiny)] * 2, results)
        assert (llm.stats().restarts, results[1].num_cached_tokens) == (1, 0)


def test_an_idle_engines_prefix_cache_survives(tiny):
    with keeping(tiny) as llm:
        before = token_ids(llm.generate(PROMPT, greedy()))
        llm.generate([1], greedy(3))  # so that no step of the first request is still in flight
        rank_process(llm, 0).kill()
        wait_until(lambda: llm.stats().restarts)
        assert token_ids(results := llm.generate(PROMPT, greedy())) == before
        assert results[0].num_cached_tokens == 299


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_gpus_memory_outlives_its_worker_too(family, tmp_path):
    model = save_family(tmp_path, family, tie_word_embeddings=False)
    expected = copy.deepcopy(reference(model))
    with keeping(model, device="cuda", dtype="float32", kv_cache_memory="1GiB", page_size=None) as llm:
        spoil_values(model)
        kill_after(llm, 32)
        assert_are_from([expected], llm.generate(PROMPT, greedy(40, logprobs=0)), tolerance=2e-2)
        assert llm.stats().restarts == 1
        assert computed_tokens(llm) < 300 + 2 * 40
