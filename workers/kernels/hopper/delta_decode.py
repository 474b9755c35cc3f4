"""Launches csrc/delta_decode.cu, which does the work of Triton's `delta_decode_kernel` faster on Hopper."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from vattn.workers.kernels.capabilities import has_hopper_kernels
from vattn.workers.kernels.hopper.compiler import Kernel, dtype_macros, num_sms

DIM, PAST_TOKENS = 128, 3
STATE_BYTES, BLOCKS_PER_SM = 4 * DIM * DIM, 3


def supports(conv_states: Tensor, states: Tensor) -> bool:
    has_shape = states.shape[2:] == (DIM, DIM) and conv_states.shape[1] == PAST_TOKENS
    aligned = states.shape[1] % 2 == 0  # then the projections' rows, with b and a, are multiples of 8 bytes
    return has_hopper_kernels(states.device) and has_shape and aligned and conv_states.element_size() == 2


@functools.cache
def _kernel(dtype: torch.dtype, **macros: object) -> Kernel:
    return Kernel("delta_decode", DIM, STATE_BYTES, dtype_macros(dtype, dtype) | macros, STATE_BYTES)


class DeltaDecode:
    def __init__(self, conv_states: Tensor, states: Tensor, updates: Tensor, l2_eps: float, drafts: bool) -> None:
        """With `drafts`, it takes runs of one token more than there are deferred updates."""
        self._states, (slots, self._heads, deferred, update_size) = (conv_states, states, updates), updates.shape
        k_heads = (conv_states.shape[2] // DIM - self._heads) // 2
        self._readers = None if drafts else states.new_zeros(slots, k_heads, 2, dtype=torch.int32)
        self._kernel = _kernel(
            conv_states.dtype,
            DRAFTS=int(drafts),
            K_HEADS=k_heads,
            V_HEADS=self._heads,
            CONV_SLOT_STRIDE=f"{conv_states.stride(0)}ll",
            SLOT_STRIDE=f"{states.stride(0)}ll",
            DEFERRED=deferred,
            UPDATE_SIZE=update_size,
            L2_EPS=f"{l2_eps}f",
        )

    def __call__(
        self,
        x: Sequence[Tensor],
        weights: Sequence[Tensor | float],
        tables: tuple[Tensor, Tensor | None, Tensor | None],
        out: Tensor,
        requests: int,
        saved: Tensor | None = None,
    ) -> None:
        """There are at most this many `requests`. `tables` has the sizes, reqIds and positions, or only the runs."""
        strides = *(each.stride(0) for each in x), 0 if saved is None else saved.stride(0)
        *parameters, eps = weights
        tensors = *x, *parameters, float(eps), *self._states, *tables, self._readers, saved, out
        self._kernel(min(self._heads * requests, BLOCKS_PER_SM * num_sms(out.device)), *tensors, *strides, requests)
