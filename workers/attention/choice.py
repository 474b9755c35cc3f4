"""Picks the attention back end that --attention-backend names."""

import logging
import pkgutil

import torch

from vattn.workers.attention.backend import AttentionBackend
from vattn.workers.attention.cudnn import TorchCudnn
from vattn.workers.attention.flash import FlashAttn, TorchFlash
from vattn.workers.attention.hopper import HopperPrefill
from vattn.workers.attention.sdpa import TorchSdpa
from vattn.workers.kernels.capabilities import is_hopper
from vattn.workers.spec.errors import ConfigError

log = logging.getLogger(__name__)

BUILT_IN: dict[str, type[AttentionBackend]] = {
    "hopper": HopperPrefill,
    "flash-attn": FlashAttn,
    "torch-flash": TorchFlash,
    "torch-cudnn": TorchCudnn,
    "torch-sdpa": TorchSdpa,
}


def choose_backend(
    name: str, device: torch.device, dtype: torch.dtype, head_dim: int, sliding: bool
) -> AttentionBackend:
    half_on_gpu = device.type == "cuda" and dtype != torch.float32 and head_dim % 8 == 0
    usable = {
        "hopper": half_on_gpu and head_dim in (64, 128, 256) and is_hopper(device),
        "flash-attn": half_on_gpu and head_dim <= 128,
        "torch-flash": half_on_gpu and head_dim <= 256,
        "torch-cudnn": half_on_gpu and head_dim <= 128,
        "torch-sdpa": True,
    }
    if name == "auto":
        if usable["hopper"]:
            return HopperPrefill()
        if usable["flash-attn"] and torch.cuda.get_device_capability(device)[0] in (9, 10):
            try:
                return FlashAttn()
            except ImportError as error:
                log.warning("Prefill uses torch's slower kernel, since flash-attn-4 did not load (%s).", error)
        return TorchFlash() if usable["torch-flash"] else TorchSdpa()
    if not usable.get(name, True):
        others = ", ".join(other for other in usable if usable[other])
        raise ConfigError(
            f"--attention-backend {name} cannot run {dtype} heads of {head_dim} on {device}; use {others}."
        )
    try:
        backend = (BUILT_IN.get(name) or pkgutil.resolve_name(name))()
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise ConfigError(
            f"--attention-backend {name} did not load: {error}. It takes auto, {', '.join(BUILT_IN)}, "
            "or module:Class for a subclass of AttentionBackend."
        ) from error
    if not isinstance(backend, AttentionBackend):
        raise ConfigError(f"--attention-backend {name} is not a subclass of vattn.workers.attention.AttentionBackend.")
    if sliding and not backend.slides:
        others = ", ".join(other for other in usable if usable[other] and BUILT_IN[other].slides)
        raise ConfigError(f"--attention-backend {name} has no sliding windows, which this model needs; use {others}.")
    return backend
