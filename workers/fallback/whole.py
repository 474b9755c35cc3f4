"""For a model that cannot take our layers: transformers loads it, and every rank holds all of its weights."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from vattn.workers.checkpoint.unused import report_unused
from vattn.workers.fallback.building import move_to_weights, read_config
from vattn.workers.layers.context import LayerContext
from vattn.workers.spec.errors import ConfigError


def load_whole(folder: Path, context: LayerContext) -> PreTrainedModel:
    config, weights, trusted = read_config(folder, context.config), context.weights, context.config.remote_code
    options = {"dtype": weights.dtype, "attn_implementation": "eager", "trust_remote_code": trusted}
    if weights.checkpoint:
        model, report = AutoModelForCausalLM.from_pretrained(
            folder, config=config, use_safetensors=True, output_loading_info=True, **options
        )
        if report["missing_keys"]:
            raise ConfigError(f"The checkpoint lacks the weight {min(report['missing_keys'])}.")
        weights.checkpoint.excuse("")  # only transformers knows which tensors it has read
        if context.shard.rank == 0:
            report_unused(context.config, report["unexpected_keys"])
    else:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # every rank must get the same weights
            model = AutoModelForCausalLM.from_config(config, **options)
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    move_to_weights(model, dict(tensors), weights)
    return model.eval()
