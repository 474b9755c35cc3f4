"""The kernels of `fp8_reference`, for a GPU. They use Triton, and cuBLAS for the matmuls that it supports."""

import torch
from torch import Tensor

from vattn.workers.kernels.capabilities import is_hopper
from vattn.workers.kernels.fp8 import Fp8Activations, Fp8Weight
from vattn.workers.kernels.triton_ops.fp8_cache import dequantize_cache
from vattn.workers.kernels.triton_ops.fp8_matmul import triton_matmul
from vattn.workers.kernels.triton_ops.fp8_quantize import quantize, rms_norm_quantize, silu_mul_quantize
from vattn.workers.kernels.triton_ops.moe.experts import fused_moe

__all__ = ["dequantize_cache", "fused_moe", "gated_matmul_quantize", "matmul", "quantize", "rms_norm_quantize"]


def _cublas_supports(weight: Fp8Weight) -> bool:
    """cuBLAS takes a scale for each row and each output channel only on Hopper, and no scales for groups."""
    outputs, inputs = weight.values.shape
    return not (weight.group_size or outputs % 16 or inputs % 16) and is_hopper(weight.values.device)


def _cublas_matmul(x: Fp8Activations, weight: Fp8Weight, bias: Tensor | None) -> Tensor:
    return torch._scaled_mm(x.values, weight.values.T, x.scales, weight.scales, bias, None, x.dtype, True)


def matmul(
    x: Tensor | Fp8Activations,
    weight: Fp8Weight,
    bias: Tensor | None,
    gated: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    if isinstance(x, Fp8Activations) and not gated and _cublas_supports(weight):
        result = _cublas_matmul(x, weight, bias)
        return result if residual is None else residual.add_(result)
    return triton_matmul(x, weight, bias, gated, residual)


def gated_matmul_quantize(x: Fp8Activations, weight: Fp8Weight, bias: Tensor | None) -> Fp8Activations:
    if _cublas_supports(weight):
        return silu_mul_quantize(_cublas_matmul(x, weight, bias))
    return quantize(matmul(x, weight, bias, gated=True))
