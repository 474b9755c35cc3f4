"""A Gated DeltaNet layer's parameters, apart from its projections."""

from typing import NamedTuple

from torch import Tensor


class GatedDeltaWeights(NamedTuple):
    """One rank's. All are contiguous, and no kernel writes them during a step."""

    conv: Tensor  # [channels, width]; the last column multiplies the newest token
    a_log: Tensor  # [v_heads], in float32
    dt_bias: Tensor  # [v_heads], in float32
    norm: Tensor  # [v_dim], in float32
    eps: float  # of the gated RMS norm
