"""On a GPU, a few rows are sampled in a CUDA graph of their own."""

import pytest

from tests.support import random_prompts
from vattn import LLM, SamplingParams
from vattn.workers.sampling import sampler

pytestmark = pytest.mark.gpu
SETTINGS = [{"temperature": 0}, {}, {"top_k": 3}, {"top_k": 100, "top_p": 0.7}, {"min_p": 0.2}, {"temperature": 0.3}]


def test_a_graph_samples_the_tokens_that_plain_launches_do(tiny, monkeypatch):
    """The requests end one by one, so that the graphs' sizes and settings change from step to step."""
    prompts = random_prompts([5, 9, 2, 30, 7, 11])
    params = [SamplingParams(**each, seed=n, max_tokens=6 + 9 * n, ignore_eos=True) for n, each in enumerate(SETTINGS)]
    with LLM(tiny, device="cuda", dtype="float32", max_model_len=128, enable_prefix_caching=False) as llm:

        def tokens():
            calls = (prompts, params), (prompts[:1], params[:1]), (prompts[:3], params[2:5])
            return [each.outputs[0].token_ids for call in calls for each in llm.generate(*call)]

        launches, least_logits = [], sampler.least_logits
        monkeypatch.setattr(sampler, "least_logits", lambda *given: launches.append(1) or least_logits(*given))
        in_graphs, with_graphs = tokens(), len(launches)
        monkeypatch.setattr(sampler.Sampler, "max_graph_rows", 0)
        assert tokens() == in_graphs
        assert with_graphs < len(launches) / 4
