"""Data-parallel replicas whose workers are subprocesses. On a GPU they share the card. None of this needs Ray."""

import psutil
import pytest

from tests.runtime.engine.replicas import harm_under_load, replicas
from tests.support import greedy, random_prompts, reference_logprobs
from vattn import LLM

pytestmark = pytest.mark.unforked_ranks


def test_two_replicas_on_one_device_share_a_call_and_one_finishes_it_when_the_other_is_killed(tiny, device, caplog):
    settings = {"data_parallel_size": 2, "ranks_per_gpu": 2, "distributed_executor_backend": "mp"}
    settings |= {"device": device, "dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 128}
    before = set(psutil.Process().children())
    with LLM(tiny, **settings, kv_cache_memory="256MiB", max_worker_restarts=0) as llm:
        workers = [each for each in set(psutil.Process().children()) - before if "rank_process" in str(each.cmdline())]
        assert len(workers) == 2
        harm_under_load(llm, workers[0].kill)
        results = llm.generate(random_prompts([5, 70, 9, 30]), greedy(24))
        survivor, lost = sorted(replicas(llm), key=lambda replica: bool(replica.error))
        assert f"Replica {replicas(llm).index(lost)}: Rank 0 died" in str(lost.error)
        assert (lost.stats().finished, survivor.stats().finished) == ({}, {"length": 4})
        assert lost.stats().generation_tokens >= 8
        assert llm.stats().generation_tokens == 4 * 24
    assert not any(each.is_running() for each in workers)
    assert caplog.text.count("Replicas that go on: 1") == 1
    for result in results:
        prompt, output = result.prompt_token_ids, result.outputs[0].token_ids
        rows = reference_logprobs(tiny, prompt + output)[len(prompt) - 1 : -1]
        # A GPU rounds otherwise than the CPU's reference does, which may decide between two nearly equal tokens.
        gaps = rows.max(-1).values - rows[range(len(output)), output]
        assert gaps.max() <= 1e-3, f"these tokens are not transformers' likeliest: {gaps.nonzero().flatten().tolist()}"
