"""The kernels' interfaces, and the choice of their implementation for a device. Only a GPU's loads Triton."""

import functools
from typing import Protocol

import torch
from torch import Tensor

from vattn.workers.kernels import fp8_reference, reference
from vattn.workers.kernels.expert_mlp import PLAIN_MLP, ExpertMlp
from vattn.workers.kernels.fp8 import Fp8Activations, Fp8Weight
from vattn.workers.kernels.norm_operands import NormedQkv, SumOfNorms
from vattn.workers.spec.model_shape import MoeShape


class Kernels(Protocol):
    """`reference` documents each function."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, partial_sums: Tensor | None = None) -> Tensor: ...

    def add_norm(
        self,
        x: Tensor,
        update: Tensor | SumOfNorms,
        weight: Tensor,
        eps: float,
        scale: Tensor | None = None,
        next_weights: Tensor | None = None,
    ) -> Tensor | None: ...

    def sigmoid_mul(self, gate: Tensor, x: Tensor) -> Tensor: ...

    def silu_mul(self, gate_up: Tensor) -> Tensor: ...

    def gelu_mul(self, gate_up: Tensor) -> Tensor: ...

    def cap_logits(self, logits: Tensor, cap: float) -> None: ...

    def router_logits(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor: ...

    def select_experts(
        self, logits: Tensor, top_k: int, renormalize: bool, shared: bool = False, scales: Tensor | None = None
    ) -> tuple[Tensor, Tensor]: ...

    def select_grouped_experts(
        self, logits: Tensor, bias: Tensor, moe: MoeShape, shared: bool
    ) -> tuple[Tensor, Tensor]: ...

    def fused_moe(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        gate_up: Tensor,
        down: Tensor,
        residual: Tensor | None = None,
        mlp: ExpertMlp = PLAIN_MLP,
    ) -> Tensor: ...

    def rope_and_cache(
        self,
        qkv: Tensor | NormedQkv,
        rope: Tensor,
        req_ids: Tensor,
        positions: Tensor,
        keys: Tensor,
        values: Tensor,
        rope_positions: Tensor | None = None,
    ) -> Tensor: ...

    def latent_rope_and_cache(
        self,
        q: Tensor,
        kv: Tensor,
        norm: Tensor,
        eps: float,
        rope: Tensor,
        interleaved: bool,
        req_ids: Tensor,
        positions: Tensor,
        keys: Tensor,
        to_keys: Tensor,
        q_scale: float,
        absorbs: bool,
    ) -> Tensor: ...

    def latent_to_values(self, attended: Tensor, to_values: Tensor, out: Tensor) -> None: ...

    def max_logit(self, logits: Tensor) -> tuple[Tensor, Tensor]: ...

    def sample(
        self, logits: Tensor, min_logit: Tensor, temperature: Tensor, top_p: Tensor, noise_keys: Tensor
    ) -> Tensor: ...


class Fp8Kernels(Protocol):
    """`fp8_reference` documents each function."""

    def quantize(self, x: Tensor) -> Fp8Activations: ...

    def rms_norm_quantize(self, x: Tensor, weight: Tensor, eps: float) -> Fp8Activations: ...

    def gated_matmul_quantize(self, x: Fp8Activations, weight: Fp8Weight, bias: Tensor | None) -> Fp8Activations: ...

    def matmul(
        self,
        x: Tensor | Fp8Activations,
        weight: Fp8Weight,
        bias: Tensor | None,
        gated: bool = False,
        residual: Tensor | None = None,
    ) -> Tensor: ...

    def fused_moe(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        gate_up: Fp8Weight,
        down: Fp8Weight,
        residual: Tensor | None = None,
        mlp: ExpertMlp = PLAIN_MLP,
    ) -> Tensor: ...

    def dequantize_cache(
        self, keys: Tensor, values: Tensor, sources: Tensor, out_keys: Tensor, out_values: Tensor
    ) -> None: ...


@functools.cache
def kernels_for(device: torch.device) -> Kernels:
    if device.type == "cuda":
        from vattn.workers.kernels import gpu

        return gpu
    return reference


@functools.cache
def fp8_kernels_for(device: torch.device) -> Fp8Kernels:
    if device.type == "cuda":
        from vattn.workers.kernels import fp8_gpu

        return fp8_gpu
    return fp8_reference
