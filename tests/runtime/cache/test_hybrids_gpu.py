import pytest

from tests.runtime.cache.hybrids import check_every_kind_of_hit, save_hybrid
from vattn import LLM


@pytest.mark.gpu
def test_every_kind_of_hit_in_cuda_graphs(tmp_path):
    model = save_hybrid(tmp_path, "qwen3_5_text")
    with LLM(model, dtype="float32", max_num_batched_tokens=48, max_num_seqs=4) as llm:
        check_every_kind_of_hit(llm, model)
