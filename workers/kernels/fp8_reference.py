"""What each FP8 kernel computes, in plain torch. A CPU runs these functions, and the tests hold the GPU's to them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vattn.workers.kernels import reference
from vattn.workers.kernels.expert_mlp import PLAIN_MLP, ExpertMlp
from vattn.workers.kernels.fp8 import FP8, FP8_MAX, MAX_UNQUANTIZED_ROWS, MIN_AMAX, Fp8Activations, Fp8Weight


def quantize(x: Tensor, dtype: torch.dtype | None = None) -> Fp8Activations:
    """Scales each row so that its largest magnitude becomes FP8_MAX."""
    scales = x.abs().amax(-1, keepdim=True).float().clamp(min=MIN_AMAX) / FP8_MAX
    return Fp8Activations((x / scales).to(FP8), scales, dtype or x.dtype)


def rms_norm_quantize(x: Tensor, weight: Tensor, eps: float) -> Fp8Activations:
    return quantize(reference.rms_norm(x.float(), weight, eps), x.dtype)


def gated_matmul_quantize(x: Fp8Activations, weight: Fp8Weight, bias: Tensor | None) -> Fp8Activations:
    return quantize(matmul(x, weight, bias, gated=True))


def matmul(
    x: Tensor | Fp8Activations,
    weight: Fp8Weight,
    bias: Tensor | None,
    gated: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """x @ weight.T + bias, put through `silu_mul` if `gated`, and added in place to `residual` if that is given."""
    inputs = x.values.float() * x.scales if isinstance(x, Fp8Activations) else x.float()
    result = F.linear(inputs, weight.dequantize(), None if bias is None else bias.float())
    if gated:
        result = reference.silu_mul(result)
    return result.to(x.dtype) if residual is None else residual.copy_(residual + result)


def fused_moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Fp8Weight,
    down: Fp8Weight,
    residual: Tensor | None = None,
    mlp: ExpertMlp = PLAIN_MLP,
) -> Tensor:
    """The activations are quantised if the average expert has more than MAX_UNQUANTIZED_ROWS tokens."""
    w8a8 = topk_ids.numel() > MAX_UNQUANTIZED_ROWS * mlp.total_experts(len(down.values))
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert, tokens, rank in reference.pairs_by_expert(topk_ids, mlp.held):
        (gate_up_bias, down_bias), is_silu = mlp.biases_of(expert), mlp.activation == "silu"
        inner = matmul(quantize(x[tokens]) if w8a8 else x[tokens], gate_up[expert], gate_up_bias, gated=is_silu)
        inner = inner if is_silu else reference.activate(inner, mlp)
        outputs = matmul(quantize(inner) if w8a8 else inner, down[expert], down_bias)
        out[tokens] += outputs * topk_weights[tokens, rank, None]
    return out.to(x.dtype) if residual is None else residual.copy_(residual + out)


def dequantize_cache(keys: Tensor, values: Tensor, sources: Tensor, out_keys: Tensor, out_values: Tensor) -> None:
    """Copies tokens to the start of each slot of the outputs. sources[slot] is (reqId, first token, count)."""
    for slot, (req_id, first, count) in enumerate(sources.tolist()):
        out_keys[slot, :count] = keys[req_id, first : first + count]
        out_values[slot, :count] = values[req_id, first : first + count]
