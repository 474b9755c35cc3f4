"""A real model in float32 on a CPU, token for token against transformers' `generate`."""

import functools

import pytest
import torch
from transformers import AutoTokenizer

from tests.support import SMOLLM2, greedy, reference
from vattn import LLM, SamplingParams

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n",
    "Once upon a time, in a village at the foot of a tall mountain, there lived a baker who could not sleep. " * 2,
    "1, 2, 3,",
]
TOKENS = 20
TOKEN_BYTES = 30 * 2 * 3 * 64 * 4


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOLLM2)


@functools.cache
def transformers_output(*prompt, **options):
    ids = torch.tensor([prompt])
    output = reference(SMOLLM2).generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **options)
    return output[0, len(prompt) :].tolist()


@pytest.fixture(scope="module")
def expected(tokenizer):
    return [transformers_output(*tokenizer.encode(each), max_new_tokens=TOKENS, eos_token_id=None) for each in PROMPTS]


def outputs(llm, prompts):
    return [result.outputs[0].token_ids for result in llm.generate(prompts, greedy(TOKENS))]


@pytest.mark.parametrize("layout", ["interleaved", "per-layer"])
def test_greedy_output_is_transformers_alone_and_in_a_mixed_batch(expected, layout):
    with LLM(SMOLLM2, device="cpu", max_model_len=256, kv_layout=layout, enable_prefix_caching=False) as llm:
        assert outputs(llm, PROMPTS[0]) == expected[:1]
        assert outputs(llm, PROMPTS) == expected


@pytest.mark.parametrize("layout", ["interleaved", "per-layer"])
def test_greedy_output_is_transformers_with_chunked_prefill_and_preemption(tokenizer, layout):
    # Requests are admitted with room to grow by 32 tokens, so they must outgrow that to be preempted.
    prompts, count = [PROMPTS[2], PROMPTS[0]], 56
    wanted = [transformers_output(*tokenizer.encode(each), max_new_tokens=count, eos_token_id=None) for each in prompts]
    settings = {"max_num_batched_tokens": 13, "kv_cache_memory": 144 * TOKEN_BYTES, "kv_layout": layout}
    with LLM(SMOLLM2, device="cpu", max_model_len=128, page_size="12KiB", **settings) as llm:
        results = llm.generate(prompts, greedy(count))
        assert llm.stats().preemptions
    assert [result.outputs[0].token_ids for result in results] == wanted


def test_a_chat_gives_transformers_answer_and_ends_at_eos(smollm2, tokenizer):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    wanted = transformers_output(*prompt, max_new_tokens=40)
    (result,) = smollm2.chat(messages, SamplingParams(temperature=0, max_tokens=40))
    (output,) = result.outputs
    assert (result.prompt_token_ids, output.token_ids, output.finish_reason) == (prompt, wanted, "stop")
    assert output.text == tokenizer.decode(wanted, skip_special_tokens=True)
    assert "Paris" in output.text
