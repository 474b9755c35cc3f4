"""An encoder and a decoder on a GPU in 16 bits, against transformers in float32 on a CPU."""

import numpy as np
import pytest

from tests.pooling.models import add_modules, embeddings, reference_embeddings, save_model
from tests.support import random_prompts
from vattn import LLM

pytestmark = pytest.mark.gpu
PROMPTS = random_prompts([1, 500, 40, 2, 300, 17, 1, 90])
CALM = {"initializer_range": 0.05}


def assert_near(results, expected, most):
    """The embeddings are unit vectors."""
    distances = np.linalg.norm(embeddings(results) - expected, axis=1)
    lengths = [len(each.prompt_token_ids) for each in results]
    assert distances.max() < most, f"prompts of {lengths} tokens are {distances.round(4)} from transformers'"


def test_an_encoder_in_float16(tmp_path):
    folder = add_modules(save_model(tmp_path, "bert", num_attention_heads=4, **CALM), "MEAN", "Normalize")
    expected = reference_embeddings(folder, PROMPTS, "MEAN")
    with LLM(folder, device="cuda", max_num_batched_tokens=512) as llm:
        assert_near(llm.embed(PROMPTS), expected, 0.005)
        llm.sleep()
        llm.wake_up()
        assert_near(llm.embed(PROMPTS[:1]), expected[:1], 0.005)


def test_a_decoder_in_bfloat16_with_graphs_chunks_and_a_cached_prefix(tmp_path):
    folder = add_modules(save_model(tmp_path, "qwen3", head_dim=64, **CALM), "LAST", "Normalize")
    expected = reference_embeddings(folder, PROMPTS, "LAST")
    with LLM(folder, device="cuda", max_num_seqs=4, max_num_batched_tokens=256, kv_cache_memory="512MiB") as llm:
        assert_near(llm.embed(PROMPTS), expected, 0.05)
        again = llm.embed(PROMPTS[4])
        assert again[0].num_cached_tokens == 299
        assert_near(again, expected[4:5], 0.05)
