"""A Gated DeltaNet layer on a GPU. The kernels' constants depend only on the model, so each is compiled once."""

import torch
import triton
from torch import Tensor

from vattn.workers.kernels.capabilities import is_hopper
from vattn.workers.kernels.hopper import delta_decode
from vattn.workers.kernels.triton_ops.pdl import pdl_options
from vattn.workers.recurrent.decode_kernel import delta_decode_kernel
from vattn.workers.recurrent.inputs import RecurrentInputs
from vattn.workers.recurrent.layer import Projections, RecurrentLayer
from vattn.workers.recurrent.prefill_kernels import (
    delta_conv_kernel,
    delta_norm_kernel,
    delta_scan_kernel,
    delta_solve_kernel,
)
from vattn.workers.recurrent.reference import L2_EPS
from vattn.workers.recurrent.weights import GatedDeltaWeights

MIN_DOT_SIZE = 16  # of each dimension of a matmul in Triton
NORM_HEADS = 16  # heads for each program of the norm
# A mixed step's graph has room for far more prefills and decodes than it usually gets, and even a program that finds
# no work takes time. So these kernels get about this many programs, a few for each SM, which take the work in turn.
SCAN_PROGRAMS, MIXED_DECODE_PROGRAMS = 384, 1536


class GpuRecurrentLayer(RecurrentLayer):
    def __init__(self, conv_states: Tensor, states: Tensor, updates: Tensor) -> None:
        """`updates` are the heads' deferred ones. Its slots are as far apart as those of `states`."""
        super().__init__(conv_states, states)
        assert updates.stride(0) == states.stride(0) or len(states) == 1
        self.updates = updates
        slots, v_heads, k_dim, v_dim = states.shape
        _, past_tokens, channels = conv_states.shape
        k_heads = (channels - v_heads * v_dim) // (2 * k_dim)
        self._heads = {"K_HEADS": k_heads, "V_HEADS": v_heads, "K_DIM": k_dim, "V_DIM": v_dim}
        self._conv = {
            "CONV_SLOT_STRIDE": conv_states.stride(0),
            "WIDTH": past_tokens + 1,
            "BLOCK_WIDTH": triton.next_power_of_2(past_tokens + 1),
        }
        self._block_k, self._block_v = (max(triton.next_power_of_2(dim), MIN_DOT_SIZE) for dim in (k_dim, v_dim))
        self._hopper = None
        if delta_decode.supports(conv_states, states):
            self._hopper = delta_decode.DeltaDecode(conv_states, states, updates, L2_EPS, drafts=False)
        # It is this layer's own, since the decode kernel counts in it before it waits for the kernels of other layers.
        self._readers = states.new_zeros(slots, k_heads, dtype=torch.int32)
        if conv_states.dtype == torch.float32:  # it does not use tensor cores, and large tiles would not fit
            self.block_tokens, self._scan_v, self._scan_stages = MIN_DOT_SIZE, MIN_DOT_SIZE, 1
        else:  # Hopper's fast matmuls need 64 rows. Smaller tiles fit the shared memory of all other GPUs.
            self._scan_v, self._scan_stages = (64, 3) if is_hopper(states.device) else (32, 2)

    def __call__(
        self,
        x: Projections,
        weights: GatedDeltaWeights,
        req_ids: Tensor,
        positions: Tensor,
        inputs: RecurrentInputs[Tensor],
    ) -> Tensor:
        out, v_heads = x.z.new_empty(x.z.shape), self._heads["V_HEADS"]
        decode_rows = len(out)
        if inputs.prefills is not None:
            self._prefill(x, weights, inputs, out)
            decode_rows = min(decode_rows, triton.cdiv(MIXED_DECODE_PROGRAMS, v_heads))
        if self._hopper:
            self._hopper(x, weights, (inputs.sizes, req_ids, positions), out, decode_rows)
            return out
        delta_decode_kernel[(v_heads, decode_rows)](
            *x,
            *weights,
            self.conv_states.data_ptr(),
            self.states.data_ptr(),
            self.updates.data_ptr(),
            req_ids,
            positions,
            inputs.sizes,
            self._readers,
            out,
            *(each.stride(0) for each in x),
            SLOT_STRIDE=self.states.stride(0),
            **self._conv,
            **self._heads,
            BLOCK_K=self._block_k,
            BLOCK_V=self._block_v,
            num_warps=4,  # with more threads than a head has dimensions, Triton repeats the convolution in each of them
            **pdl_options(out.device),
        )
        return out

    def _prefill(
        self, x: Projections, weights: GatedDeltaWeights, inputs: RecurrentInputs[Tensor], out: Tensor
    ) -> None:
        sizes, prefills, blocks = inputs
        assert prefills is not None
        assert blocks is not None
        k_heads, v_heads, _, v_dim = self._heads.values()
        pdl = pdl_options(out.device)
        common = {**self._heads, "BLOCK_T": self.block_tokens, **pdl}
        convolved = x.qkv.new_empty(x.qkv.shape)
        matrices = out.new_empty(len(out), v_heads, 2, self.block_tokens)
        decays = out.new_empty(len(blocks), v_heads, 2, self.block_tokens, dtype=torch.float32)
        delta_conv_kernel[(2 * k_heads + v_heads, len(blocks))](
            x.qkv,
            weights.conv,
            self.conv_states.data_ptr(),
            blocks,
            convolved,
            QKV_STRIDE=x.qkv.stride(0),
            BLOCK_DIM=max(self._block_k, self._block_v),
            num_warps=8,
            **self._conv,
            **common,
        )
        delta_solve_kernel[(v_heads, len(blocks))](
            convolved,
            x.b,
            x.a,
            weights.a_log,
            weights.dt_bias,
            self.states.data_ptr(),
            self.updates.data_ptr(),
            blocks,
            matrices,
            decays,
            B_STRIDE=x.b.stride(0),
            A_STRIDE=x.a.stride(0),
            SLOT_STRIDE=self.states.stride(0),
            BLOCK_K=self._block_k,
            BLOCK_V=self._block_v,
            maxnreg=168 if is_hopper(out.device) else None,  # so that three programs fit an SM
            **common,
        )
        slices = triton.cdiv(v_dim, self._scan_v)
        delta_scan_kernel[(slices, v_heads, min(len(prefills), triton.cdiv(SCAN_PROGRAMS, slices * v_heads)))](
            convolved,
            matrices,
            decays,
            self.states.data_ptr(),
            sizes,
            prefills,
            out,
            SLOT_STRIDE=self.states.stride(0),
            BLOCK_K=self._block_k,
            BLOCK_V=min(self._scan_v, self._block_v),
            STAGES=self._scan_stages,
            **common,
        )
        delta_norm_kernel[(len(out), triton.cdiv(v_heads, NORM_HEADS))](
            out, x.z, weights.norm, weights.eps, sizes, x.z.stride(0), v_heads, v_dim, NORM_HEADS, self._block_v, **pdl
        )
