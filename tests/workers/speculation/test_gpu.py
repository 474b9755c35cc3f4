"""Speculation on a GPU, in CUDA graphs."""

import pytest
import torch

from tests.families import FULL, LINEAR
from tests.support import greedy, random_prompts, reference, reference_logprobs
from tests.workers.speculation.heads import Eagle3, Mtp
from tests.workers.speculation.support import (
    VOCAB,
    assert_changes_nothing,
    random_call,
    small_model,
    speculating,
    with_drafter,
)
from vattn.workers.execution.graphs import Graphs
from vattn.workers.speculation.worker import SpeculativeWorker

pytestmark = pytest.mark.gpu

GPU = {"device": "cuda", "distributed_executor_backend": "uni", "kv_cache_memory": "1GiB"}


@pytest.fixture(autouse=True)
def _every_phase_is_replayed(monkeypatch):
    phases, replay = set(), Graphs.replay

    def spy(self, name, *more):
        before = len(self._graphs)
        replay(self, name, *more)
        if len(self._graphs) == before:
            phases.add(str(name[0]).split()[0])

    monkeypatch.setattr(Graphs, "replay", spy)
    yield
    assert phases >= {"draft", "forward", "accept"}


@pytest.mark.parametrize("case", ["ngram", "draft_model-gemma3_text", "mtp", "eagle3-speculators"])
def test_float32_tokens_are_those_of_plain_decoding(case, tmp_path):
    assert_changes_nothing(*with_drafter(tmp_path, case)[:2], **GPU)


def test_launching_a_step_never_waits_for_the_device(tmp_path, monkeypatch):
    def launch(self, command, plain=SpeculativeWorker.launch):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return plain(self, command)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    with speculating(*with_drafter(tmp_path, "mtp")[:2], **GPU) as llm, monkeypatch.context() as patch:
        patch.setattr(SpeculativeWorker, "launch", launch)
        llm.generate(*random_call(0))
        assert not llm.stats().restarts


@pytest.mark.parametrize("method", ["draft_model", "mtp", "eagle3"])
def test_bfloat16_agrees_with_transformers_and_drafts_alike_after_sleep(method, tmp_path):
    """On Hopper, layers of this size run our own kernels, and steps with prefills run in graphs too."""
    sizes = {"hidden_size": 512, "intermediate_size": 512, "initializer_range": 0.02, "num_hidden_layers": 3}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 128}
    if method == "mtp":
        model = small_model(tmp_path, "qwen3_5_text", layer_types=[LINEAR, FULL, LINEAR], **sizes)
        config = Mtp(reference(model), model).save()
    else:
        model = small_model(tmp_path, "llama", **sizes)
        config = Eagle3(reference(model), tmp_path / "head", True).save() if method == "eagle3" else {"model": model}
    prompts, params = random_prompts([5, 50, 14, 31], vocab_size=VOCAB), greedy(40, logprobs=0)
    with speculating(model, config, **GPU, dtype="bfloat16") as llm:
        results, before = llm.generate(prompts, params), llm.stats()
        llm.sleep()
        llm.wake_up()
        results, after = results + llm.generate(prompts, params), llm.stats()
    for result in results:
        output = result.outputs[0]
        expected = reference_logprobs(model, result.prompt_token_ids + output.token_ids)[-41:-1]
        found = torch.tensor([row[token].logprob for row, token in zip(output.logprobs, output.token_ids, strict=True)])
        torch.testing.assert_close(found, expected[range(40), output.token_ids], atol=0.05, rtol=0)
    assert after.accepted_tokens == pytest.approx(2 * before.accepted_tokens, abs=10)
    if method == "draft_model":  # the model drafts for itself, so only rounding can make a draft wrong
        assert after.accepted_tokens > 0.8 * after.draft_tokens
