"""Builds one of transformers' models without its weights, and gives it the buffers that no checkpoint holds."""

import re
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from vattn.workers.checkpoint.weights import Weights
from vattn.workers.spec.model_config import ModelConfig


def read_config(folder: Path, model: ModelConfig) -> PreTrainedConfig:
    # trust_remote_code is never None, with which transformers would ask on the terminal.
    config = AutoConfig.from_pretrained(folder, trust_remote_code=model.remote_code)
    config.transformers_weights = None  # it may name a pickle, which transformers would then load
    return config


def build_on_meta(folder: Path, config: ModelConfig, dtype: torch.dtype, attention: str) -> PreTrainedModel:
    """Its tensors have no memory, but they have the dtypes that transformers would load them in."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            read_config(folder, config),
            dtype=dtype,
            attn_implementation=attention,
            trust_remote_code=config.remote_code,
        )
    for pattern, kept in model._get_dtype_plan(dtype).items():  # such as a router's weight, which stays in float32
        for name, tensor in model.state_dict(keep_vars=True).items():
            if re.search(pattern.replace("*", ".*"), name):
                tensor.data = tensor.data.to(kept)
    return model.eval()


def compute_buffers(model: PreTrainedModel) -> None:
    """Fill the buffers that are never stored, such as RoPE's frequencies, in the way that `from_pretrained` does."""
    stored = model.state_dict(keep_vars=True)
    for tensor in stored.values():
        tensor._is_hf_initialized = True  # so transformers leaves it alone
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if name not in stored:
            set_tensor(model, name, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()


def move_to_weights(model: nn.Module, tensors: dict[str, Tensor], weights: Weights) -> None:
    """Copy these of the model's tensors into the weights' memory, whose addresses are the same after sleep."""
    moved: dict[Tensor, Tensor] = {}  # so that a tied weight stays one tensor
    for name, old in tensors.items():
        if old not in moved:
            moved[old] = weights.empty(old.shape, old.dtype).copy_(old)
        set_tensor(model, name, moved[old])


def set_tensor(model: nn.Module, name: str, tensor: Tensor) -> None:
    """Replace a parameter or a buffer."""
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    is_parameter = isinstance(getattr(module, attribute), nn.Parameter)
    setattr(module, attribute, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)
