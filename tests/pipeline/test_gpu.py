"""Stages that share one card, over NCCL. This shows nothing of speed, or of transfers between GPUs."""

import pytest

from tests.families import FULL, LINEAR, REAL_HEADS, save_family
from tests.lora.support import assert_are_from, save_adapters
from tests.runtime.engine.replicas import harm_under_load
from tests.runtime.executors.support import rank_process
from tests.support import greedy, random_prompts, reference
from tests.workers.speculation.support import assert_changes_nothing, with_drafter
from vattn import LLM

pytestmark = pytest.mark.gpu
PROMPTS = random_prompts([150, 1, 37, 18, 5])
ENGINE = {"device": "cuda", "dtype": "float32", "max_model_len": 256, "kv_cache_memory": "512MiB"}
STEPS = {"max_num_seqs": 8, "max_num_batched_tokens": 64}
TOLERANCE = 2e-2  # A stale or misplaced residual is off by more than 1.


def on_one_card(model, stages, ranks=1, **settings):
    sizes = {"pipeline_parallel_size": stages, "tensor_parallel_size": ranks, "ranks_per_gpu": stages * ranks}
    return LLM(model, **ENGINE | STEPS | sizes | settings, distributed_executor_backend="mp")


def assert_computes(llm, models, **more):
    for params in greedy(12, logprobs=0), greedy(2, logprobs=0, prompt_logprobs=0):
        assert_are_from(models, llm.generate(PROMPTS[: len(models)], params, **more), TOLERANCE)


@pytest.mark.parametrize(("ranks", "eager"), [(1, True), (1, False), (2, False)])
def test_stages_compute_the_model_with_graphs_and_without(tiny, ranks, eager):
    with on_one_card(tiny, 2, ranks, enforce_eager=eager) as llm:
        assert_computes(llm, [reference(tiny)] * 5)


def test_prefills_run_in_graphs_too(tiny):
    """Only the kernels for 16 bits can do that."""
    with on_one_card(tiny, 2, dtype="float16", attention_backend="triton") as llm:
        assert_are_from([reference(tiny)] * 5, llm.generate(PROMPTS, greedy(12, logprobs=0)), tolerance=0.08)


def test_a_hybrid_is_split_unevenly_over_three_stages(tmp_path):
    layers = {"num_hidden_layers": 4, "layer_types": [LINEAR, FULL, LINEAR, LINEAR], "tie_word_embeddings": False}
    model = save_family(tmp_path, "qwen3_5_text", **layers | REAL_HEADS)
    with on_one_card(model, 3) as llm:
        assert_computes(llm, [reference(model)] * 5)


def test_a_hybrid_with_an_mtp_head_gives_one_ranks_tokens(tmp_path):
    stages = {"pipeline_parallel_size": 2, "ranks_per_gpu": 2, "distributed_executor_backend": "mp"}
    settings = {"device": "cuda", "kv_cache_memory": "1GiB", "distributed_executor_backend": "uni"}
    assert_changes_nothing(*with_drafter(tmp_path, "mtp")[:2], ranks=stages, **settings)


def test_adapters_run_in_graphs_after_a_sleep_and_after_a_stage_is_killed(tiny, tmp_path):
    requests, models = save_adapters(tmp_path, tiny, {})
    with on_one_card(tiny, 2, enable_lora=True) as llm:
        llm.sleep(level=2)
        llm.wake_up()
        harm_under_load(llm, rank_process(llm, 1).kill)
        assert_computes(llm, models, lora_request=requests)
        assert llm.stats().restarts == 1
