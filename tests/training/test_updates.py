"""After an update the engine is the trainer's model, and it never runs on a mixture or on older weights."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.families import save_family
from tests.fp8_checkpoints import save_fp8
from tests.lora.support import SCORED, assert_are_from
from tests.runtime.engine.replicas import breakable, replicas
from tests.support import greedy, random_prompts, reference, token_ids, wait_until
from tests.training.support import ENGINE, stop_after_tokens, trained
from vattn import LLM, EngineError, InvalidRequestError
from vattn.runtime.executors import tensor_messages
from vattn.workers.fallback import probe
from vattn.workers.updates import tensors

PROMPT, NORM = random_prompts([40])[0], "model.norm.weight"
CACHED = greedy(6, logprobs=0)  # a prompt that is scored is never taken from the prefix cache


def assert_is(llm, model):
    assert_are_from([model], llm.generate(PROMPT, CACHED))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "gemma3_text", "qwen3_next", "gpt_oss", "deepseek_v3"])
def test_a_trainers_parameters_replace_the_weights_and_the_cache(family, tmp_path):
    model = save_family(tmp_path, family, tie_word_embeddings=family == "qwen3")
    with LLM(model, **ENGINE) as llm:
        assert_is(llm, reference(model))
        llm.update_weights((first := trained(model)).named_parameters())
        assert_is(llm, first)
        llm.update_weights((second := trained(model, 2)).state_dict())
        assert_is(llm, second)


def test_some_tensors_alone_change_only_their_rows_and_are_quantised_as_at_the_start(tiny, tmp_path):
    changed, name = trained(tiny), "model.layers.0.self_attn.k_proj.weight"
    changed.load_state_dict(reference(tiny).state_dict() | {name: changed.state_dict()[name]})
    changed.save_pretrained(tmp_path)
    for settings in {}, {"quantization": "fp8"}:
        with LLM(tiny, **ENGINE | settings) as llm, LLM(tmp_path, **ENGINE | settings) as fresh:
            before = llm.generate(PROMPT, SCORED)[0].prompt_logprobs
            llm.update_weights([(name, changed.state_dict()[name].double())])
            expected = fresh.generate(PROMPT, SCORED)[0].prompt_logprobs
            assert llm.generate(PROMPT, SCORED)[0].prompt_logprobs == expected != before


def test_two_ranks_in_other_processes_take_their_parts_from_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "PIECE_BYTES", 50_001)
    model = save_family(tmp_path, "qwen3_5_moe_text")
    with LLM(model, **ENGINE, tensor_parallel_size=2, distributed_executor_backend="mp") as llm:
        llm.update_weights((changed := trained(model)).state_dict())
        assert_is(llm, changed)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (("model.nrom.weight", torch.ones(128)), f"has no tensor 'model.nrom.weight'. The closest name is {NORM}"),
        ((NORM, torch.ones(127)), r"has the shape \[127\], but the model's has \[128\]"),
        ((NORM, torch.ones(128, dtype=torch.int8)), "is in int8"),
        ((NORM, torch.ones(128, device="meta")), "has no values"),
        ((NORM, [1.0]), "takes pairs of a name and a tensor"),
        ((3, torch.ones(128)), "name must be text"),
    ],
)
def test_a_list_with_a_bad_tensor_changes_nothing(tiny, bad, cause):
    with LLM(tiny, **ENGINE) as llm:
        with pytest.raises(InvalidRequestError, match=cause):
            llm.update_weights([*trained(tiny).named_parameters(), bad])
        assert_is(llm, reference(tiny))


def test_a_quantised_checkpoint_is_refused(tmp_path):
    quantised, _ = save_fp8(save_family(tmp_path / "wide", "qwen3"), "channel")
    with LLM(quantised, **ENGINE) as llm, pytest.raises(InvalidRequestError, match="is a quantised checkpoint"):
        llm.update_weights({})


def test_after_half_an_update_nothing_runs_until_those_tensors_come_again(tiny):
    pairs = list((changed := trained(tiny)).named_parameters())

    def interrupted():
        yield from pairs[:3]
        raise KeyboardInterrupt

    with LLM(tiny, **ENGINE) as llm:
        with pytest.raises(KeyboardInterrupt):
            llm.update_weights(interrupted())
        for some in pairs[3:], pairs[:2]:
            with pytest.raises(EngineError, match=r"A weight update did not finish.* brings 3 tensors"):
                llm.generate(PROMPT)
            llm.update_weights(some)
        with pytest.raises(EngineError, match=f"such as {pairs[2][0]}"):
            llm.generate(PROMPT)
        llm.update_weights(pairs[2:3])
        assert_is(llm, changed)


def test_a_running_request_ends_on_the_old_weights_and_a_later_one_waits_for_the_new(tiny):
    changed = trained(tiny)
    with LLM(tiny, **ENGINE) as llm, ThreadPoolExecutor(3) as threads:
        engine, later = llm._frontend.engine, []

        def pairs():
            for nth, pair in enumerate(changed.named_parameters()):
                if nth == 5:
                    later.append(threads.submit(llm.generate, PROMPT, CACHED))
                    wait_until(lambda: llm.stats().waiting)
                yield pair

        stopped, go_on = stop_after_tokens(engine, 2)
        running = threads.submit(llm.generate, PROMPT, greedy(30, logprobs=0))
        assert stopped.wait(60)
        update = threads.submit(llm.update_weights, pairs())
        wait_until(lambda: not engine._inbox.empty())
        go_on.set()
        update.result()
        assert_are_from([reference(tiny), changed], running.result() + later[0].result())


def test_sleep_keeps_updated_weights_unless_it_is_told_to_drop_them(tiny):
    changed = trained(tiny)
    with LLM(tiny, **ENGINE) as llm:
        llm.update_weights(changed.state_dict())
        for level in None, 1:
            llm.sleep(level)
            assert llm.wake_up()
            assert_is(llm, changed)
        llm.sleep(2)
        with pytest.raises(EngineError, match="wake it up first, if only with the tag weights"):
            llm.update_weights(changed.state_dict())
        llm.wake_up()
        with pytest.raises(EngineError, match="A sleep at level 2 has dropped the updated weights"):
            llm.generate(PROMPT)
        llm.sleep(2)
        assert not llm.wake_up(tags=["weights"])
        llm.update_weights(changed.state_dict())
        with pytest.raises(EngineError, match="asleep"):
            llm.generate(PROMPT)
        assert llm.wake_up(tags=["kv_cache"])
        assert_is(llm, changed)


def test_a_replica_that_lost_updated_weights_takes_no_request_and_the_last_one_fails_them(tiny):
    changed = trained(tiny)
    with breakable(tiny) as llm:
        llm.update_weights(changed.state_dict())
        first, second = replicas(llm)
        first._executor.lose(lambda: first.stats().running)
        prompts = random_prompts([9, 20, 31, 8])
        assert_are_from([changed] * 4, llm.generate(prompts, CACHED))
        wait_until(lambda: first.stats().restarts and not first.recovering)
        assert_are_from([changed] * 4, llm.generate(prompts, CACHED))
        second._executor.lose(lambda: second.stats().running)
        for _ in range(2):
            with pytest.raises(EngineError, match="The updated weights were lost with the workers"):
                llm.generate(prompts, CACHED)
        llm.update_weights(changed.state_dict())
        assert_are_from([changed] * 4, llm.generate(prompts, CACHED))


def test_an_update_during_which_the_workers_are_lost_raises_and_can_be_sent_again(tiny):
    changed = trained(tiny)
    with breakable(tiny) as llm:
        executor, sent = replicas(llm)[1]._executor, []
        executor.send = lambda command, send=executor.send: sent.append(command.HasField("update")) or send(command)
        executor.lose(lambda: sum(sent) == 5)
        with pytest.raises(EngineError, match="unplugged"):
            llm.update_weights(changed.named_parameters())
        with pytest.raises(EngineError, match="takes no requests until an update"):
            llm.generate(PROMPT)
        llm.update_weights(changed.state_dict())
        assert_are_from([changed] * 2, llm.generate([PROMPT, PROMPT[::-1]], CACHED))


def test_a_request_whose_replica_is_lost_before_an_update_does_not_end_on_other_weights(tiny):
    with breakable(tiny) as llm, ThreadPoolExecutor(2) as threads:
        stops = {replica: stop_after_tokens(replica, 5) for replica in replicas(llm)}
        running = threads.submit(llm.generate, PROMPT, greedy(40))
        wait_until(lambda: any(stopped.is_set() for stopped, _ in stops.values()))
        busy, idle = sorted(stops, key=lambda replica: not stops[replica][0].is_set())
        update = threads.submit(llm.update_weights, trained(tiny).state_dict())
        wait_until(lambda: idle.is_paused)
        busy._executor.lose()
        stops[busy][1].set()
        update.result()
        with pytest.raises(EngineError, match="lost just before a weight update"):
            running.result()


def test_workers_that_are_lost_between_two_messages_fail_the_update(tiny, monkeypatch):
    state = trained(tiny).state_dict()
    monkeypatch.setattr(tensors, "PIECE_BYTES", next(iter(state.values())).nbytes)
    with breakable(tiny) as llm:
        lost, by_value = replicas(llm)[1], tensors.by_value

        def interrupted(*arguments):
            messages = by_value(*arguments)
            yield next(messages)
            lost._executor.lose()
            wait_until(lambda: lost.stats().restarts)
            yield from messages

        monkeypatch.setattr(tensor_messages, "by_value", interrupted)
        with pytest.raises(EngineError, match="Workers were lost during the weight update"):
            llm.update_weights(state)
        assert lost.refusal


def test_the_fallback_takes_updates_of_its_own_modules_tensors_too(tmp_path):
    model = save_family(tmp_path, "apertus", pad_token_id=0, bos_token_id=1, eos_token_id=2)  # It has scalar weights.
    with LLM(model, **ENGINE) as llm:
        llm.update_weights((changed := trained(model)).state_dict())
        assert_is(llm, changed)


def test_the_fallback_takes_the_names_of_its_modules_and_wakes_without_running(tmp_path, monkeypatch):
    model = save_family(tmp_path, "granitemoe", num_local_experts=4)  # Its router is stored under another name.
    with LLM(model, **ENGINE) as llm:
        monkeypatch.delattr(probe.Probe, "_hidden")  # It has collectives, in which a rank would wait for a failed one.
        for seed in 1, 2:
            llm.sleep(2)
            llm.wake_up()
            llm.update_weights((changed := trained(model, seed)).named_parameters())
            assert_is(llm, changed)


def test_dummy_weights_come_from_the_seed(tiny):
    def tokens(seed):
        with LLM(tiny, **ENGINE, load_format="dummy", seed=seed) as llm:
            before = token_ids(llm.generate(PROMPT, CACHED))
            llm.sleep()
            llm.wake_up()
            assert token_ids(llm.generate(PROMPT, CACHED)) == before
            return before

    assert tokens(None) == tokens(0) != tokens(1)
