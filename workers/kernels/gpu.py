"""The kernels of `reference`, for a GPU. All are in Triton."""

from vattn.workers.kernels.triton_ops.activation import cap_logits, gelu_mul, sigmoid_mul, silu_mul
from vattn.workers.kernels.triton_ops.latent import latent_rope_and_cache, latent_to_values
from vattn.workers.kernels.triton_ops.max_logit import max_logit
from vattn.workers.kernels.triton_ops.moe.experts import fused_moe
from vattn.workers.kernels.triton_ops.moe.grouped_routing import select_grouped_experts
from vattn.workers.kernels.triton_ops.moe.router import router_logits
from vattn.workers.kernels.triton_ops.moe.routing import select_experts
from vattn.workers.kernels.triton_ops.norm import add_norm, rms_norm
from vattn.workers.kernels.triton_ops.rope import rope_and_cache
from vattn.workers.kernels.triton_ops.sample import sample

__all__ = [
    "add_norm",
    "cap_logits",
    "fused_moe",
    "gelu_mul",
    "latent_rope_and_cache",
    "latent_to_values",
    "max_logit",
    "rms_norm",
    "rope_and_cache",
    "router_logits",
    "sample",
    "select_experts",
    "select_grouped_experts",
    "sigmoid_mul",
    "silu_mul",
]
