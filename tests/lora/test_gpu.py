"""Adapters in CUDA graphs, in 16 bits."""

import pytest
import torch

from tests.families import REAL_HEADS, save_family
from tests.lora.support import logprob_errors, save_adapters
from tests.lora.test_engine import PROMPTS, VARIED
from tests.support import greedy
from tests.workers.execution.spy import spy_on_graphs
from vattn import LLM

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("family", "shape"), [("llama", {"head_dim": 64}), ("qwen3_5_text", REAL_HEADS)])
@torch.inference_mode()
def test_adapters_share_graphs_and_stay_as_close_as_the_base_model(family, shape, tmp_path, monkeypatch):
    model = save_family(tmp_path / "model", family, initializer_range=0.05, **shape)
    requests, models = save_adapters(tmp_path, model, *VARIED)
    with LLM(model, device="cuda", dtype="bfloat16", enable_lora=True, max_num_seqs=8, max_model_len=256) as llm:
        graph_runs = spy_on_graphs(monkeypatch)
        for level in 1, 2, None:
            results = llm.generate(PROMPTS, greedy(32, logprobs=0), lora_request=requests)
            base, *adapted = (logprob_errors(*pair).mean() for pair in zip(models, results, strict=True))
            assert max(adapted) < 0.02 + 4 * base < logprob_errors(models[0], results[1]).mean()
            llm.sleep(level)
            llm.wake_up()
    assert len(graph_runs) >= 3 * 31
