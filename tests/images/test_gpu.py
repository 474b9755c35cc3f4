"""Models that take images, on a GPU in bfloat16 with CUDA graphs, against transformers in float32 on a CPU."""

from dataclasses import replace

import pytest
import torch

from tests.families import REAL_HEADS
from tests.images.models import CHATS, GREEDY, IMAGE_TOKEN, logprob_errors, save_model
from tests.images.test_speculation import assert_images_change_nothing, with_mtp_head
from vattn import LLM

pytestmark = pytest.mark.gpu
PARAMS = replace(GREEDY, logit_bias={IMAGE_TOKEN: -100})  # transformers would take that token for an image's.
SHAPES = {
    "idefics3": {"head_dim": 64},
    "qwen3_vl": {"head_dim": 64},
    "qwen3_5": REAL_HEADS,
    "gemma3": {"head_dim": 128},
    "gemma4": {"head_dim": 256, "global_head_dim": 512},
}


@pytest.mark.parametrize("model_type", SHAPES)
def test_chunks_graphs_a_cached_image_and_sleep(tmp_path, model_type):
    folder = save_model(tmp_path, model_type, initializer_range=0.05, **SHAPES[model_type])
    with LLM(folder, device="cuda", max_num_seqs=4, max_num_batched_tokens=64, kv_cache_memory="1GiB") as llm:
        results = llm.chat(CHATS, PARAMS) + llm.chat(CHATS[1], PARAMS)
        assert results[-1].num_cached_tokens
        llm.sleep()
        llm.wake_up()
        results += llm.chat(CHATS[0], PARAMS)
    chats = [*CHATS, CHATS[1], CHATS[0]]
    errors = torch.cat([logprob_errors(folder, *each)[0] for each in zip(chats, results, strict=True)])
    if (
        model_type == "gemma4"
    ):  # Its attention is not scaled. On a CPU, transformers' own mean error in bfloat16 is 0.12.
        assert errors.mean() < 0.25, errors
    else:
        assert errors.max() < 0.1, errors


def test_gemma_attends_both_ways_inside_an_image(tmp_path):
    """In bfloat16, rounding could hide the difference from causal attention."""
    folder = save_model(tmp_path, "gemma3", head_dim=128)
    with LLM(folder, device="cuda", dtype="float32", max_num_seqs=4, kv_cache_memory="1GiB") as llm:
        results = llm.chat(CHATS, PARAMS)
    errors = torch.cat([logprob_errors(folder, *each)[0] for each in zip(CHATS, results, strict=True)])
    assert errors.max() < 0.03, errors  # cuDNN's convolution, at the tower's start, rounds to TF32.


def test_an_mtp_head_changes_no_token_of_a_chat_with_images(tmp_path):
    folder = with_mtp_head(save_model(tmp_path, "qwen3_5"))
    settings = {"device": "cuda", "dtype": "float32", "kv_cache_memory": "1GiB"}
    assert_images_change_nothing(folder, {"method": "mtp"}, tolerance=0.03, **settings)  # The tower rounds to TF32.
