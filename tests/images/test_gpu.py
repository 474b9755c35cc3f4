"""Models that take images, on a GPU in bfloat16 with CUDA graphs, against transformers in float32 on a CPU."""

import pytest
import torch

from tests.families import REAL_HEADS
from tests.images.models import CHATS, GREEDY, logprob_errors, save_model
from vattn import LLM

pytestmark = pytest.mark.gpu
SHAPES = {"idefics3": {"head_dim": 64}, "qwen3_vl": {"head_dim": 64}, "qwen3_5": REAL_HEADS}


@pytest.mark.parametrize("model_type", SHAPES)
def test_chunks_graphs_a_cached_image_and_sleep(tmp_path, model_type):
    folder = save_model(tmp_path, model_type, initializer_range=0.05, **SHAPES[model_type])
    with LLM(folder, device="cuda", max_num_seqs=4, max_num_batched_tokens=64, kv_cache_memory="1GiB") as llm:
        results = llm.chat(CHATS, GREEDY) + llm.chat(CHATS[1], GREEDY)
        assert results[-1].num_cached_tokens
        llm.sleep()
        llm.wake_up()
        results += llm.chat(CHATS[0], GREEDY)
    chats = [*CHATS, CHATS[1], CHATS[0]]
    errors = torch.cat([logprob_errors(folder, *each)[0] for each in zip(chats, results, strict=True)])
    assert errors.max() < 0.1, errors
