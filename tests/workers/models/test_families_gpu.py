"""Each family on a GPU, with CUDA graphs, against transformers."""

import pytest
import torch

from tests.families import FAMILIES, GEMMA4_MOE, REAL_HEADS, save_family, save_mxfp4_gpt_oss
from tests.runtime.engine.test_gpu import logprob_error
from tests.support import assert_greedy, greedy, random_prompts
from tests.workers.execution.spy import spy_on_graphs
from vattn import LLM
from vattn.workers.execution.graphs import Graphs

pytestmark = pytest.mark.gpu
SMALL = {
    "device": "cuda",
    "max_num_seqs": 4,
    "max_num_batched_tokens": 256,
    "kv_cache_memory": "512MiB",
    "attention_backend": "torch-flash",
}
# With 8 KiB a token in each layer, a page holds 256 tokens at most, and the windows leave some behind.
ROOMY = {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 128, "max_position_embeddings": 2048}
CALM = {"initializer_range": 0.05}  # or rounding alone would send many tokens to other experts


def assert_within_bfloat16_error(folder, lengths=(300, 5, 77), model=None, **settings):
    """`model` is the folder that vattn loads, if that is another."""
    with LLM(model or folder, dtype="bfloat16", **SMALL | settings) as llm:
        results = llm.generate(random_prompts(lengths), greedy(60, logprobs=5, prompt_logprobs=0))
    ours, theirs = logprob_error(folder, results), logprob_error(folder, results, torch.bfloat16)
    print(f"error {ours:.4f}, transformers' {theirs:.4f}")
    assert ours <= 1.5 * theirs


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_about_as_close_to_float32_as_transformers_is(tmp_path, family, monkeypatch):
    sizes, run = [], Graphs.run
    monkeypatch.setattr(Graphs, "run", lambda *given: sizes.append(given[1].requests) or run(*given))
    backend = "auto" if family in ("gemma2", "gpt_oss", "deepseek_v3") else "torch-flash"
    assert_within_bfloat16_error(save_family(tmp_path, family, **CALM), attention_backend=backend)
    assert sizes.count(4) > 50  # three requests, and a row of padding


@pytest.mark.parametrize("backend", ["auto", "flash-attn", "torch-flash"])
def test_prefill_reads_nothing_that_a_window_has_given_back(tmp_path, backend):
    if backend == "flash-attn":
        pytest.importorskip("flash_attn.cute")
    folder = save_family(tmp_path, "mistral", **ROOMY | CALM, sliding_window=150)
    assert_within_bfloat16_error(folder, (1500, 400), attention_backend=backend, max_num_batched_tokens=200)


def test_gemma_with_its_real_heads_of_256(tmp_path):
    shape = {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256, "query_pre_attn_scalar": 256}
    assert_within_bfloat16_error(save_family(tmp_path, "gemma3_text", **shape | CALM))


@pytest.mark.parametrize(
    ("family", "shape"),
    [  # the heads of Qwen3.5-27B, and of Qwen3.5-35B-A3B
        ("qwen3_5_text", {"num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48}),
        ("qwen3_5_moe_text", {"num_attention_heads": 16, "num_key_value_heads": 2, "linear_num_value_heads": 32}),
    ],
)
def test_qwen3_5_with_its_real_heads_on_the_default_kernels(tmp_path, family, shape):
    folder = save_family(tmp_path, family, **REAL_HEADS | CALM | shape, linear_num_key_heads=16, hidden_size=256)
    assert_within_bfloat16_error(folder, attention_backend="auto")


def test_qwen3_5_resumes_from_its_snapshots(tmp_path):
    """The tests above ask for the prompts' logprobs, so they never start from a state that was copied."""
    heads = {"num_attention_heads": 16, "num_key_value_heads": 2, "linear_num_key_heads": 16}
    folder = save_family(tmp_path, "qwen3_5_text", **REAL_HEADS | CALM | heads, linear_num_value_heads=32)
    (prompt,), scored = random_prompts([300]), greedy(20, logprobs=5)
    with LLM(folder, dtype="bfloat16", **SMALL | {"attention_backend": "auto"}) as llm:
        (first,) = llm.generate([prompt], scored)
        next_turn = [*prompt, *first.outputs[0].token_ids, 1, 2]
        results = llm.generate([prompt, [*prompt[:-1], 3, 4, 5], next_turn], scored)
    assert [result.num_cached_tokens for result in results] == [299, 299, 319]
    assert logprob_error(folder, results) <= 1.5 * logprob_error(folder, results, torch.bfloat16)


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("gemma2", {"num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256}),
        ("gemma4_text", {"head_dim": 256, "global_head_dim": 512}),
        ("gemma4_text", GEMMA4_MOE | {"head_dim": 256, "global_head_dim": 512, "num_key_value_heads": 4}),
        ("gpt_oss", {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64}),
        (
            "deepseek_v3",
            {"num_attention_heads": 20, "num_key_value_heads": 20, "kv_lora_rank": 512, "qk_rope_head_dim": 64},
        ),
    ],
)
def test_real_heads_that_are_wide_or_latent_or_adjust_their_scores(tmp_path, family, shape):
    assert_within_bfloat16_error(save_family(tmp_path, family, **CALM | shape), attention_backend="auto")


def test_gpt_oss_in_mxfp4(tmp_path):
    model, twin = save_mxfp4_gpt_oss(tmp_path, **CALM, head_dim=64)
    assert_within_bfloat16_error(twin, model=model, attention_backend="auto")


def test_float32_is_exact_where_global_layers_share_a_prefix_and_windows_slide(tmp_path, monkeypatch):
    monkeypatch.setattr("vattn.workers.batch.MIN_SHARED_PREFIX_GAIN", 1)
    steps = spy_on_graphs(monkeypatch)
    folder, (prompt,) = save_family(tmp_path, "gemma3_text", **ROOMY | CALM), random_prompts([600])
    with LLM(folder, dtype="float32", **SMALL | {"attention_backend": "torch-sdpa"}) as llm:
        results = llm.generate([[*prompt, token] for token in range(3)], greedy(80))
    assert {
        (bool(sliding.decode.shared_prefixes), bool(full.decode.shared_prefixes)) for _, (sliding, full) in steps
    } == {(False, False), (False, True)}
    for result in results:
        assert_greedy(folder, result)


def test_another_decoder_runs_on_transformers_code_in_graphs(tmp_path, monkeypatch):
    graph_runs = spy_on_graphs(monkeypatch)
    assert_within_bfloat16_error(save_family(tmp_path, "starcoder2", **CALM, sliding_window=30))
    assert graph_runs


def test_a_wide_model_whose_matmuls_run_in_parts(tmp_path):
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    folder = save_family(tmp_path, "mistral", **shape, head_dim=128, num_hidden_layers=1, initializer_range=0.02)
    with LLM(folder, dtype="bfloat16", **SMALL | {"max_num_seqs": 250, "kv_cache_memory": "2GiB"}) as llm:
        results = llm.generate(random_prompts([1] * 250), greedy(30, logprobs=5, prompt_logprobs=0))[-2:]
    assert logprob_error(folder, results) <= 1.5 * logprob_error(folder, results, torch.bfloat16)
