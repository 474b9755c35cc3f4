"""Updates and level 1 of sleep, with the CUDA graphs that were captured before them."""

import pytest
import torch

from tests.lora.support import logprob_errors
from tests.support import greedy, random_prompts, reference, save_random_llama
from tests.training.support import trained
from vattn import LLM

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("backend", ["uni", "mp"])
def test_graphs_follow_updates_from_the_gpu_across_sleeps(tmp_path, backend):
    model, prompt = save_random_llama(tmp_path, head_dim=64, initializer_range=0.05), random_prompts([40])[0]
    with LLM(model, device="cuda", max_num_seqs=8, distributed_executor_backend=backend) as llm:

        def error(against):
            return logprob_errors(against, *llm.generate(prompt, greedy(32, logprobs=0))).mean()

        bound = 0.02 + 4 * error(reference(model))
        for seed in 1, 2:
            llm.update_weights((changed := trained(model, seed).cuda()).named_parameters())
            assert error(changed) < bound < error(reference(model))
            llm.reset_prefix_cache()
            free = torch.cuda.mem_get_info()[0]
            llm.sleep(1)
            assert torch.cuda.mem_get_info()[0] >= free + llm.stats().weight_bytes
            llm.wake_up()
            assert error(changed) < bound
