"""Picks the attention back end that --attention-backend names."""

import logging
import pkgutil

import torch

from vattn.workers.attention.backend import AttentionBackend
from vattn.workers.attention.cudnn import TorchCudnn
from vattn.workers.attention.flash import FlashAttn, TorchFlash
from vattn.workers.attention.hopper import HopperPrefill
from vattn.workers.attention.sdpa import TorchSdpa
from vattn.workers.attention.triton_prefill import TritonPrefill
from vattn.workers.kernels.capabilities import has_hopper_kernels
from vattn.workers.spec.errors import ConfigError

log = logging.getLogger(__name__)

BUILT_IN: dict[str, type[AttentionBackend]] = {
    "hopper": HopperPrefill,
    "flash-attn": FlashAttn,
    "torch-flash": TorchFlash,
    "torch-cudnn": TorchCudnn,
    "triton": TritonPrefill,
    "torch-sdpa": TorchSdpa,
}
FEATURES = {  # by the flag of a back end that has one
    "slides": "sliding windows",
    "adjusts_scores": "capped scores or attention sinks",
    "reads_latents": "latent attention",
}


def choose_backend(
    name: str,
    device: torch.device,
    dtype: torch.dtype,
    head_dim: int,
    sliding: bool,
    adjusts_scores: bool = False,
    rope_dim: int = 0,
) -> AttentionBackend:
    """With latent attention, `head_dim` is the values', and the keys have `rope_dim` more."""
    needs = [flag for flag, needed in zip(FEATURES, (sliding, adjusts_scores, rope_dim), strict=True) if needed]
    half_on_gpu = device.type == "cuda" and dtype != torch.float32 and head_dim % 8 == 0
    fits = {
        "hopper": half_on_gpu
        and has_hopper_kernels(device)
        and HopperPrefill.supports(head_dim, rope_dim, adjusts_scores),
        "flash-attn": half_on_gpu and head_dim <= 128,
        "torch-flash": half_on_gpu and head_dim <= 256,
        "torch-cudnn": half_on_gpu and head_dim <= 128,
        "triton": half_on_gpu and head_dim <= 512,
        "torch-sdpa": True,
    }
    usable = [each for each in BUILT_IN if fits[each] and all(getattr(BUILT_IN[each], flag) for flag in needs)]
    if name == "auto":
        if "hopper" in usable:
            return HopperPrefill()
        if "flash-attn" in usable and torch.cuda.get_device_capability(device)[0] in (9, 10):
            try:
                return FlashAttn()
            except ImportError as error:
                log.warning("Prefill uses torch's slower kernel, since flash-attn-4 did not load (%s).", error)
        return next(BUILT_IN[each] for each in ("torch-flash", "triton", "torch-sdpa") if each in usable)()
    others = ", ".join(usable)
    if not fits.get(name, True):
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
    if lacking := next((FEATURES[flag] for flag in needs if not getattr(backend, flag)), None):
        raise ConfigError(f"--attention-backend {name} has no {lacking}, which this model needs; use {others}.")
    return backend
