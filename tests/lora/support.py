"""Random adapters in PEFT's files, and the models that merging them gives."""

import copy
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.support import greedy, reference
from vattn import LoRARequest

ENGINE = {"device": "cpu", "enable_lora": True, "max_model_len": 256, "kv_cache_memory": "64MiB", "page_size": 4096}
SCORED = greedy(6, logprobs=0, prompt_logprobs=0)
NOT_ADAPTED = ("lm_head", "shared_expert", "router", "kv_b_proj")


def save_adapter(folder, base, seed=0, rank=4, targets=None, ranks=None, **config):
    """The request for an adapter of transformers' model `base`, and that model with the adapter merged.

    By default it changes every linear layer that can take one. `ranks` has other ranks, by the ends of names.
    """
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 6, "bias": "none", "use_dora": False} | config
    merged, tensors, generator = copy.deepcopy(base), {}, torch.Generator().manual_seed(seed)
    for name, module in merged.named_modules():
        is_target = name.endswith(targets or "") and not any(
            each in name for each in set(NOT_ADAPTED) - {*(targets or ())}
        )
        if not (isinstance(module, torch.nn.Linear) and is_target):
            continue
        kind = name.rpartition(".")[2]
        own_rank, alpha = (ranks or {}).get(kind, rank), config.get("alpha_pattern", {}).get(kind, config["lora_alpha"])
        shapes = (own_rank, module.in_features), (module.out_features, own_rank)
        a, b = (0.1 * torch.randn(shape, generator=generator) for shape in shapes)
        module.weight.data += alpha / own_rank ** (0.5 if config.get("use_rslora") else 1) * (b @ a).to(module.weight)
        tensors |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
    Path(folder).mkdir(exist_ok=True)
    save_file(tensors, f"{folder}/adapter_model.safetensors")
    Path(folder, "adapter_config.json").write_text(json.dumps(config))
    return LoRARequest(Path(folder).name, 1 + seed, folder), merged


def save_adapters(folder, model, *options):
    """Two lists, each with the base model first: the requests, and the merged models."""
    base = reference(model)
    saved = [save_adapter(folder / f"adapter{seed}", base, seed, **each) for seed, each in enumerate(options)]
    return [None, *(request for request, _ in saved)], [base, *(merged for _, merged in saved)]


@torch.inference_mode()
def logprob_errors(model, result):
    """Against transformers' `model`, for each token of the output, and of the prompt if that was scored."""
    token_ids = result.prompt_token_ids + result.outputs[0].token_ids
    expected = model(torch.tensor([token_ids], device=model.device)).logits[0].float().log_softmax(-1).cpu()
    rows = [*(result.prompt_logprobs or [None])[1:], *result.outputs[0].logprobs]
    scored = enumerate(zip(token_ids[-len(rows) :], rows, strict=True), len(token_ids) - len(rows) - 1)
    return torch.tensor([row[token].logprob - expected[at, token].item() for at, (token, row) in scored]).abs()


def assert_are_from(models, results, tolerance=1e-3):
    for model, result in zip(models, results, strict=True):
        assert logprob_errors(model, result).max() == pytest.approx(0, abs=tolerance)
