"""FP8 models on a GPU, with CUDA graphs."""

import pytest
import torch

from tests.families import REAL_HEADS, save_family
from tests.fp8_checkpoints import QWEN_UNQUANTIZED, save_fp8
from tests.support import greedy, random_prompts, reference_logprobs
from vattn import LLM
from vattn.workers.execution.graphs import Graphs

pytestmark = pytest.mark.gpu
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 256, "kv_cache_memory": "512MiB"}
ON_GPU = SMALL | {"device": "cuda", "dtype": "bfloat16"}
SHAPE = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64, "initializer_range": 0.05}


def answers(llm, prompts):
    return llm.generate(prompts, greedy(40, logprobs=0, prompt_logprobs=0))


def errors(wide, results):
    """The mean distance from transformers in float32, over the prompts' tokens and over the outputs'."""
    prompts, outputs = [], []
    for result in results:
        tokens, first = result.prompt_token_ids + result.outputs[0].token_ids, len(result.prompt_token_ids) - 1
        entries = result.prompt_logprobs[1:] + result.outputs[0].logprobs
        ours = torch.tensor([entry[token].logprob for token, entry in zip(tokens[1:], entries, strict=True)])
        distance = (ours - reference_logprobs(wide, tokens)[range(len(ours)), tokens[1:]]).abs()
        prompts.append(distance[:first])
        outputs.append(distance[first:])
    return torch.stack([torch.cat(prompts).mean(), torch.cat(outputs).mean()])


@pytest.mark.parametrize(
    ("family", "form", "cache"),
    [
        ("qwen2", None, "fp8"),
        ("qwen3_moe", "qwen", "auto"),
        ("gemma3_text", "tensor", "fp8"),
        ("mistral", None, "fp8"),
        ("qwen3_5_moe_text", "qwen", "auto"),
        ("qwen3_5_text", None, "fp8"),
    ],
)
def test_a_gpu_is_about_as_close_to_float32_as_the_emulation_is(tmp_path, family, form, cache, monkeypatch):
    large_heads = {"head_dim": 128, "num_attention_heads": 16, "num_key_value_heads": 8} if family == "mistral" else {}
    experts = {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256} if "5_moe" in family else {}
    shape = SHAPE | experts | (REAL_HEADS if family.startswith("qwen3_5") else large_heads)
    folder = save_family(tmp_path / "model", family, **shape)
    folder, wide = save_fp8(folder, form, QWEN_UNQUANTIZED) if form else (folder, folder)
    prompts, sizes, run = random_prompts([300, 5, 77]), [], Graphs.run
    with LLM(folder, quantization="fp8", kv_cache_dtype=cache, device="cpu", dtype="bfloat16", **SMALL) as llm:
        allowed = errors(wide, answers(llm, prompts))
    monkeypatch.setattr(
        Graphs, "run", lambda self, shape, *more: sizes.append(shape.requests) or run(self, shape, *more)
    )
    with LLM(folder, quantization=None if form else "fp8", kv_cache_dtype=cache, **ON_GPU) as llm:
        ours = errors(wide, answers(llm, prompts))
    print(f"errors {ours.tolist()}, the emulation's {allowed.tolist()}")
    assert (ours <= 1.5 * allowed).all()
    assert sizes.count(4) > 30


def test_graphs_of_quantised_activations_survive_sleep(tmp_path, monkeypatch):
    folder, prompts = save_family(tmp_path, "qwen2", **SHAPE), random_prompts([9] * 20)
    with LLM(folder, quantization="fp8", kv_cache_dtype="fp8", **ON_GPU | {"max_num_seqs": 24}) as llm:
        before = errors(folder, answers(llm, prompts))
        monkeypatch.delattr(Graphs, "_capture")
        llm.sleep()
        llm.wake_up()
        after = errors(folder, answers(llm, prompts))
    torch.testing.assert_close(after, before, rtol=0.1, atol=0)
    assert after[1] < 1.5 * after[0]  # steps in graphs are no worse than the prompts' step
