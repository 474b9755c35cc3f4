"""The whole engine on a GPU, against transformers."""

import functools
import json
import subprocess
import sys

import pytest
import torch

from tests.runtime.engine.replicas import replicas
from tests.support import (
    SMOLLM2,
    TINY,
    assert_greedy,
    greedy,
    random_prompts,
    reference_logprobs,
    save_random_llama,
    token_ids,
)
from tests.workers.execution.spy import spy_on_graphs
from vattn import LLM, SamplingParams
from vattn.workers.execution.graphs import Graphs
from vattn.workers.kernels.capabilities import is_hopper
from vattn.workers.kernels.hopper import compiler, decode, narrow_matmul, prefill, skinny_matmul, tiled_matmul

pytestmark = pytest.mark.gpu
SMALL = {"device": "cuda", "max_num_seqs": 16, "max_num_batched_tokens": 256}
QUESTIONS = [
    "What is the capital of France?",
    "Explain how a bicycle's gears work.",
    "Write a short story about a lighthouse keeper. " * 40,
    "List the planets of the solar system.",
]


def logprob_error(model, results, dtype=None):
    """The mean distance from transformers in float32, over the prompts' tokens and the outputs' likeliest.

    Of the results themselves, or with a dtype, of transformers in that dtype on the same tokens.
    """
    errors = []
    for result in results:
        tokens = result.prompt_token_ids + result.outputs[0].token_ids
        exact = reference_logprobs(model, tokens, device="cuda")
        peer = reference_logprobs(model, tokens, dtype, "cuda") if dtype else None
        entries = (result.prompt_logprobs or [])[1:] + result.outputs[0].logprobs
        for position, entry in enumerate(entries, len(tokens) - 1 - len(entries)):
            for token, ours in entry.items():
                errors.append(
                    abs(float(peer[position, token] if dtype else ours.logprob) - exact[position, token].item())
                )
    return sum(errors) / len(errors)


def scored_answers(llm):
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    return llm.chat(chats, greedy(128, logprobs=5, prompt_logprobs=0))


@pytest.mark.parametrize("backend", ["auto", "flash-attn", "torch-flash"])
def test_smollm2_in_bfloat16_is_as_close_to_float32_as_transformers_is(backend):
    if backend == "flash-attn":
        pytest.importorskip("flash_attn.cute")
    with LLM(SMOLLM2, dtype="bfloat16", attention_backend=backend, **SMALL) as llm:
        results = scored_answers(llm)
    assert "Paris" in results[0].outputs[0].text
    ours, theirs = logprob_error(SMOLLM2, results), logprob_error(SMOLLM2, results, torch.bfloat16)
    print(f"{backend}: error {ours:.4f}, transformers' {theirs:.4f}; {results[1].outputs[0].text[:150]!r}")
    assert ours <= theirs


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """16 KiB a token in float32, so that requests cross a GPU's pages."""
    shape = {"num_hidden_layers": 4, "num_key_value_heads": 4, "head_dim": 128, "max_position_embeddings": 4096}
    return save_random_llama(tmp_path_factory.mktemp("roomy"), initializer_range=0.08, **shape)


@pytest.mark.parametrize(("layout", "memory"), [("interleaved", "16MiB"), ("per-layer", "48MiB")])
def test_float32_is_exact_under_memory_pressure(roomy, layout, memory):
    prompts = random_prompts([1, 100, 120, 250, 3, 500, 90])
    prompts += [prompts[5][:300], prompts[5] + [1, 2]]
    with LLM(roomy, dtype="float32", kv_layout=layout, kv_cache_memory=memory, **SMALL) as llm:
        results = llm.generate(prompts, greedy(200))
        assert llm.stats().preemptions or layout == "per-layer"
    for result in results:
        assert_greedy(roomy, result)


def test_groups_that_read_their_prefix_once_get_the_same_tokens(roomy, monkeypatch):
    steps = spy_on_graphs(monkeypatch)
    first, second, alone, *tails = random_prompts([2500, 1301, 50, *range(1, 15)])
    prompts = [first + tail for tail in tails[:8]] + [second + tail for tail in tails[8:]] + [alone]
    with LLM(roomy, dtype="float32", **SMALL) as llm:
        results = llm.generate(prompts, greedy(24))
        assert llm.stats().peak_running_bytes < 0.4 * sum(map(len, prompts)) * llm.stats().token_bytes
    assert any(groups[0].decode.shared_prefixes for _, groups in steps)
    for result in results:
        assert_greedy(roomy, result)


@pytest.mark.parametrize("backend", ["auto", "flash-attn"])
def test_steps_with_prompts_run_in_graphs_and_are_as_close_to_float32_as_transformers_is(roomy, backend, monkeypatch):
    pytest.importorskip("flash_attn.cute")
    shared, *prompts = random_prompts([2500, 1, 2, 700, 130, 17, 300, 900, *range(3, 12)])
    prompts[7:] = [shared + tail for tail in prompts[7:]]
    with LLM(roomy, dtype="bfloat16", attention_backend=backend, **SMALL) as llm:
        steps = spy_on_graphs(monkeypatch)
        results = llm.generate([*prompts, *random_prompts([600])], [greedy(40 - n, logprobs=5) for n in range(17)])
        assert len(steps) == llm.stats().steps
    mixed = [groups[0].decode for shape, groups in steps if shape.prefills]
    assert {bool(decode.shared_prefixes) for decode in mixed} == {False, True}
    overlapped = {decode.reserve_sms is not None for decode in mixed if not decode.shared_prefixes}
    assert overlapped == {backend == "auto" and is_hopper(torch.device("cuda"))}
    assert logprob_error(roomy, results) <= logprob_error(roomy, results, torch.bfloat16)


@pytest.mark.parametrize("broken", ["prefill", "decode", "skinny_matmul", "narrow_matmul", "tiled_matmul"])
def test_if_a_hopper_kernel_does_not_compile_the_portable_ones_are_as_accurate(roomy, broken, monkeypatch, caplog):
    if not is_hopper(torch.device("cuda")):
        pytest.skip("needs a Hopper GPU")
    compile_kernel = compiler.compile_kernel
    monkeypatch.setattr(
        compiler, "compile_kernel", lambda name, macros: compile_kernel(name, {} if name == broken else macros)
    )
    monkeypatch.setattr(compiler, "_all_kernels", [])
    # The launchers cache their kernels. Empty caches hide those of other tests, and keep the broken ones from them.
    for module in (prefill, decode, skinny_matmul, narrow_matmul, tiled_matmul):
        name = "_kernel" if hasattr(module, "_kernel") else "_kernels"
        monkeypatch.setattr(module, name, functools.cache(getattr(module, name).__wrapped__))
    with LLM(roomy, dtype="bfloat16", **SMALL) as llm:
        monkeypatch.setattr(compiler.Kernel, "__call__", lambda *_: pytest.fail("a Hopper kernel was launched"))
        results = llm.generate(random_prompts([300, 1, 20, 130]), greedy(30, logprobs=5))
    assert f"{broken}.cu did not compile" in caplog.text
    caplog.clear()  # conftest.py fails any other test that has this notice
    assert logprob_error(roomy, results) <= logprob_error(roomy, results, torch.bfloat16)


def test_one_request_at_a_time_runs_in_graphs_too(roomy):
    with LLM(roomy, dtype="bfloat16", **SMALL | {"max_num_seqs": 1}) as llm:
        results = llm.generate(random_prompts([300, 1, 20, 130]), greedy(60, logprobs=5))
    assert logprob_error(roomy, results) <= logprob_error(roomy, results, torch.bfloat16)


def test_every_sampling_setting_gives_what_it_gives_on_a_cpu(roomy):
    settings = [
        {},
        {"top_k": 5, "temperature": 2.0},
        {"top_p": 0.7, "min_p": 0.05, "logprobs": 3},
        {"presence_penalty": 1.0, "frequency_penalty": 0.5, "repetition_penalty": 1.3},
        {"logit_bias": {9: 100}, "stop_token_ids": [9], "min_tokens": 5},
        {"temperature": 0},
    ]
    params = [SamplingParams(seed=seed, max_tokens=20, **each) for seed, each in enumerate(settings)]
    outputs = []
    for device in ("cpu", "cuda"):
        with LLM(roomy, dtype="float32", **SMALL | {"device": device}) as llm:
            outputs.append(token_ids(llm.generate(random_prompts([9] * len(params)), params)))
    assert outputs[0] == outputs[1]


def test_sleep_and_close_give_the_memory_back_and_the_graphs_survive(tmp_path, monkeypatch):
    def free():
        return torch.cuda.mem_get_info()[0]

    def answers(llm):
        results = llm.generate(random_prompts([3, 50]), greedy(8, logprobs=2))
        return [result.outputs[0].logprobs for result in results]

    wide = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps(TINY | wide | {"model_type": "llama"}))  # 832 MiB of weights
    settings = SMALL | {"load_format": "dummy", "attention_backend": "torch-flash"}
    with LLM(tmp_path, **settings):
        pass  # what CUDA and its libraries keep for good is now taken
    before = free()
    with LLM(tmp_path, **settings) as llm:
        expected, awake = answers(llm), free()
        monkeypatch.delattr(Graphs, "_capture")
        llm.sleep()
        assert free() - awake > 832 << 20
        llm.wake_up()
        assert answers(llm) == expected
    assert before - free() < 128 << 20


def test_two_ranks_on_one_card_match_one_rank_within_bfloat16_error(roomy):
    pytest.importorskip("ray")
    errors, prompts = [], random_prompts([5, 300, 77])
    for ranks in ({}, {"tensor_parallel_size": 2, "ranks_per_gpu": 2}):
        with LLM(roomy, dtype="bfloat16", attention_backend="torch-flash", **SMALL, **ranks) as llm:
            results = llm.generate(prompts, greedy(40, logprobs=5, prompt_logprobs=0))
        errors.append(logprob_error(roomy, results))
    allowed = logprob_error(roomy, results, torch.bfloat16)
    print(f"errors at one rank and at two: {errors}; transformers' in bfloat16: {allowed}")
    assert max(errors) <= 1.1 * allowed  # the ranks' partial sums are rounded once more


def test_two_replicas_on_one_card_prefill_and_decode_in_graphs(roomy):
    settings = {"data_parallel_size": 2, "ranks_per_gpu": 2, "distributed_executor_backend": "mp"}
    with LLM(roomy, dtype="bfloat16", kv_cache_memory="512MiB", **SMALL | settings) as llm:
        results = llm.generate(random_prompts([5, 300, 77, 130]), greedy(40, logprobs=5))
        assert [replica.stats().generation_tokens for replica in replicas(llm)] == [80, 80]
    assert logprob_error(roomy, results) <= 1.5 * logprob_error(roomy, results, torch.bfloat16)


def test_a_program_that_never_closes_its_engine_exits_cleanly(roomy, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")  # many users set it
    code = f"import vattn; llm = vattn.LLM({roomy!r}, dtype='float32', **{SMALL}); print(len(llm.generate([1, 2])))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "1\n"), done.stderr
