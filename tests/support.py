"""Models to test with, and transformers as the reference."""

import contextlib
import functools
import itertools
import os
import random
import socket
import time

import torch

from vattn import SamplingParams

SMOLLM2 = os.environ.get("VATTN_TEST_SMOLLM2", "HuggingFaceTB/SmolLM2-135M-Instruct")  # a folder, where no Hub is
TINY = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,  # large, so that the output depends on the whole context
}

# Below those that the kernel hands out for port 0, and a range for each of pytest's workers.
_ports = itertools.count(20000 + 100 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]))


def save_random_llama(folder, max_shard_size="1GB", **changes):
    from transformers import LlamaConfig

    return save_random(folder, LlamaConfig(**TINY | changes), max_shard_size)


def perturb_vectors(tensors):
    """Norms start as ones and biases as zeros, which would hide mistakes."""
    for tensor in tensors:
        if tensor.dim() == 1:
            tensor.data += 0.2 * torch.randn_like(tensor)


def save_random(folder, config, max_shard_size="1GB"):
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    stored_buffers = [buffer for name, buffer in model.named_buffers() if name in model.state_dict()]
    perturb_vectors([*model.parameters(), *stored_buffers])
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return str(folder)


@functools.lru_cache(maxsize=2)
def reference(model, dtype=torch.float32, device="cpu"):
    from transformers import AutoModelForCausalLM

    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device).eval()
    if getattr(loaded.config, "attn_logit_softcapping", None):
        loaded.set_attn_implementation("eager")  # its default leaves the cap out
    return loaded


@torch.inference_mode()
def reference_logprobs(model, token_ids, dtype=torch.float32, device="cpu"):
    """[len(token_ids), vocabulary]: row i predicts token i + 1."""
    logits = reference(model, dtype, device)(torch.tensor([token_ids], device=device)).logits[0]
    return logits.float().log_softmax(-1).cpu()


def assert_greedy(model, result):
    """Each output token is transformers' likeliest after the ones before it."""
    prompt, output = result.prompt_token_ids, result.outputs[0].token_ids
    assert output
    assert output == reference_logprobs(model, prompt + output)[len(prompt) - 1 : -1].argmax(-1).tolist()


def greedy(max_tokens=16, **more):
    return SamplingParams(**{"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True} | more)


def random_prompts(lengths, seed=0, vocab_size=256):
    rng = random.Random(seed)
    return [rng.choices(range(vocab_size), k=length) for length in lengths]


def token_ids(results):
    return [[output.token_ids for output in result.outputs] for result in results]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.02)


def spare_port():
    """One that is free, and that no other listener will get by chance before a slow server takes it."""
    while True:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", next(_ports))) as listener:
            return listener.getsockname()[1]
