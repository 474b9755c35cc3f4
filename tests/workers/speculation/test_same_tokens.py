"""Speculation never changes the tokens or their log-probabilities."""

import itertools
from dataclasses import replace

import pytest
import torch

from tests.runtime.engine.replicas import harm_under_load
from tests.runtime.executors.support import rank_process
from tests.support import greedy, random_prompts, token_ids
from tests.workers.speculation.support import (
    CONTEXT,
    ENGINE,
    VOCAB,
    assert_changes_nothing,
    assert_same,
    random_call,
    small_model,
    speculating,
    with_drafter,
)
from vattn import LLM, SamplingParams, StructuredOutputsParams
from vattn.runtime.scheduling.draft_policy import DraftPolicy
from vattn.workers.attention.sdpa import TorchSdpa
from vattn.workers.kernels import reference
from vattn.workers.speculation import target, worker
from vattn.workers.speculation.warmup import warm_up_speculation
from vattn.workers.transfer import structure_of, upload_nested


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("draft_model-gemma3_text", {"page_size": 4096}),  # sliding windows, whose pages are unmapped
        ("draft_model", {"kv_cache_dtype": "fp8", "quantization": "fp8", "max_num_batched_tokens": 16}),
        ("mtp-qwen3_next", {}),
        *((f"draft_model-{family}", {}) for family in ("gpt_oss", "gemma4_text")),
        ("eagle3", {}),
    ],
)
def test_the_output_is_that_of_plain_decoding(case, settings, tmp_path):
    model, method, _ = with_drafter(tmp_path, case)
    stats = assert_changes_nothing(model, method, **settings)
    assert stats.accepted_by_position[-1], "no run of drafts was accepted whole"


def test_a_model_on_transformers_code_may_end_in_a_narrower_hidden_state(tmp_path):
    model = small_model(tmp_path, "opt", num_key_value_heads=None, word_embed_proj_dim=32, ffn_dim=64)
    with LLM(model, **ENGINE) as plain, speculating(model, {"method": "ngram"}) as llm:
        assert_same(llm.generate(*random_call(0, count=2)), plain.generate(*random_call(0, count=2)))
        assert llm.stats().drafts


def test_preemption_and_a_changing_number_of_drafts_change_nothing(tmp_path, monkeypatch):
    """The adaptive policy goes by measured times, so a fixed sequence with every change of number stands in for it."""
    numbers = itertools.cycle([0, 0, 1, 0, 2, 0, 3, 1, 1, 2, 1, 3, 2, 2, 3, 3])
    monkeypatch.setattr(DraftPolicy, "choose", lambda _, requests: next(numbers) if requests else 0)
    model, method, _ = with_drafter(tmp_path, "draft_model")
    method, memory = method | {"adaptive": True}, {"page_size": 4096, "kv_cache_memory": "128KiB"}
    assert_changes_nothing(model, method, [1], **memory)

    # The prompts are so short that they start together, and no two of the finished sequences fit the pool.
    prompts = random_prompts([3, 4, 5], vocab_size=VOCAB)
    sampling = {"seed": 1, "logprobs": 1, "frequency_penalty": 0.4, "repetition_penalty": 1.3}
    params = [greedy(CONTEXT - 5, temperature=temperature, **sampling) for temperature in (0, 1, 6)]
    with LLM(model, **ENGINE) as plain, speculating(model, method, **memory) as llm:
        assert_same(llm.generate(prompts, params), plain.generate(prompts, params))
        stats = llm.stats()
    assert stats.ceiling_bytes < 2 * (CONTEXT - 3) * stats.token_bytes
    assert stats.preemptions
    assert stats.drafts < stats.draft_tokens < 2.5 * stats.drafts  # A constant 3 comes to about 2.9.


class ReplayedPhases:
    """Stands in for CUDA graphs: a phase keeps the function that it first ran, and only its inputs' values change."""

    captures = replays = samples = 0

    def __init__(self, shapes, like):
        self._phases, self._device = {}, like.device

    def replay(self, name, inputs, work):
        first = self._phases.setdefault((name, structure_of(inputs)), work)
        if name[0] == "sample":  # As without speculation, these are captured when they are first used.
            ReplayedPhases.samples += first is not work
        else:
            ReplayedPhases.captures += first is work
            ReplayedPhases.replays += first is not work
        first(upload_nested(self._device, inputs))


class ReplayableSdpa(TorchSdpa):
    """With this, steps that have prefills run in graphs too."""

    replays = True

    def attend(self, q, keys, values, spans):
        count, starts = int((spans.seqused_k > 0).sum()), spans.cu_seqlens_q.tolist()
        req_ids, lengths = (spans.cu_seqlens_k // keys.shape[1]).tolist(), spans.seqused_k.tolist()
        listed = replace(spans, req_ids=req_ids[:count], query_starts=starts[: count + 1], lengths=lengths[:count])
        return super().attend(q, keys, values, listed)


def skipping_padding(qkv, rope, req_ids, positions, keys, values, rope_positions=None, plain=reference.rope_and_cache):
    real = req_ids >= 0
    rope_rows = (positions if rope_positions is None else rope_positions)[real]
    rows = qkv[real] if isinstance(qkv, torch.Tensor) else qkv._replace(qkv=qkv.qkv[real])
    return plain(rows, rope, req_ids[real], positions[real], keys, values, rope_rows)[real.cumsum(0) - 1]


def use_replayed_phases(monkeypatch):
    """A worker then warms up and pads its steps as on a GPU. `ReplayedPhases` counts from the warm-up's end."""

    def build(self, backends, plain=worker.SpeculativeWorker._build_decoder):
        self._use_graphs = True
        parts = plain(self, backends)
        warm_up_speculation(self._config, self._mapper, self._speculator)
        ReplayedPhases.captures = ReplayedPhases.replays = ReplayedPhases.samples = 0
        return parts

    monkeypatch.setattr(reference, "rope_and_cache", skipping_padding)
    monkeypatch.setattr(target, "Graphs", ReplayedPhases)
    monkeypatch.setattr(worker.SpeculativeWorker, "_build_decoder", build)


@pytest.mark.parametrize("case", ["ngram", "mtp", "draft_model"])
def test_steps_padded_for_graphs_change_nothing_after_the_gpus_warm_up(case, tmp_path, monkeypatch):
    use_replayed_phases(monkeypatch)
    assert_changes_nothing(*with_drafter(tmp_path, case)[:2], seeds=[3], attention_backend=f"{__name__}:ReplayableSdpa")
    assert ReplayedPhases.replays > 30
    assert not ReplayedPhases.captures


def test_a_graph_samples_each_request_with_its_own_settings(tmp_path, monkeypatch):
    """The calls have the same number of rows, so only their settings tell their graphs apart."""
    use_replayed_phases(monkeypatch)
    model, method, _ = with_drafter(tmp_path, "eagle3-speculators")
    settings = {"temperature": 0}, {}, {"top_k": 2}, {"top_k": 9}, {"min_p": 0.5}, {"top_p": 0.5}
    small = {"max_num_seqs": 1, "max_num_batched_tokens": 8}
    with LLM(model, **ENGINE) as plain, speculating(model, method, **small) as llm:
        for seed, each in enumerate(settings):
            call = [[1, 2, seed]], SamplingParams(**{"temperature": 6} | each, seed=seed, max_tokens=7)
            assert_same(llm.generate(*call), plain.generate(*call))
    assert ReplayedPhases.samples > 10


def test_the_warm_up_of_a_hybrid_for_one_request_saves_no_more_rows_than_it_has_room_for(tmp_path, monkeypatch):
    """Its largest graph has four rows, though no step has more than three."""
    use_replayed_phases(monkeypatch)
    model, speculation = with_drafter(tmp_path, "mtp")[:2]
    settings = {"max_num_seqs": 1, "max_model_len": 128, "attention_backend": f"{__name__}:ReplayableSdpa"}
    with LLM(model, device="cpu", speculative_config=speculation | {"num_speculative_tokens": 2}, **settings) as llm:
        llm.generate([[1, 2, 3, 4, 5]], greedy(8))
        assert llm.stats().draft_tokens


def test_grammars_and_stop_strings_work_beside_drafts(wordy):
    prompts, likely = random_prompts([9, 20, 5]), {263: 30.0, 264: 30.0}  # the tokens d and e
    params = [
        SamplingParams(seed=1, max_tokens=30, structured_outputs=StructuredOutputsParams(regex=r"([a-f]{3}-\d;){9}")),
        SamplingParams(seed=2, max_tokens=60, logit_bias=likely, temperature=3, stop=["ddd", "eee"], logprobs=1),
        greedy(30, logit_bias={263: 100.0}, stop="d" * 7),
    ]
    with LLM(wordy, **ENGINE) as plain, speculating(wordy, {"method": "ngram"}) as llm:
        results, expected = llm.generate(prompts, params), plain.generate(prompts, params)
        assert llm.stats().accepted_tokens
    assert_same(results, expected)
    assert [each.outputs[0].text for each in results] == [each.outputs[0].text for each in expected]
    assert expected[2].outputs[0].finish_reason == "stop"


def test_two_ranks_draft_alike_after_sleep_and_after_one_is_killed(tmp_path):
    model, method, _ = with_drafter(tmp_path, "eagle3-speculators")
    prompts, params = random_call(4, count=6)
    with speculating(model, method) as one_rank:
        expected = one_rank.generate(prompts, params)
        accepted = one_rank.stats().accepted_tokens
    with speculating(model, method, tensor_parallel_size=2, distributed_executor_backend="mp") as llm:
        llm.sleep()
        llm.wake_up()
        assert_same(llm.generate(prompts, params), expected)
        assert llm.stats().accepted_tokens == pytest.approx(accepted, rel=0.25)  # the steps may be cut differently
        harm_under_load(llm, rank_process(llm, 1).kill, tokens=20)
        assert_same(llm.generate(prompts, params), expected)
        assert llm.stats().restarts == 1


def test_synthetic_acceptance_has_its_mean_length_and_says_that_the_text_is_meaningless(tmp_path, caplog):
    model, method, _ = with_drafter(tmp_path, "ngram")
    synthetic = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2.9}
    with speculating(model, method | synthetic) as llm:
        results, stats = llm.generate(random_prompts([3] * 8, vocab_size=VOCAB), greedy(90)), llm.stats()
    assert [len(tokens) for (tokens,) in token_ids(results)] == [90] * 8
    assert 1 + stats.accepted_tokens / stats.drafts == pytest.approx(2.9, abs=0.1)
    assert stats.accepted_by_position[0] == stats.drafts
    assert "meaningless" in caplog.text
