"""What a Gated DeltaNet layer computes for one request, between its projections (Yang et al., ICLR 2025)."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from vattn.workers.recurrent.weights import GatedDeltaWeights

L2_EPS = 1e-6  # of the L2 norms of Q and K
BLOCK_TOKENS = 64

DeltaRule = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


def delta_rule_by_token(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor) -> Tensor:
    """The gated delta rule. It updates `state`, which is [heads, k_dim, v_dim], in place.

    q, k, v and the result are [heads, tokens, dim]. `log_decay` and `beta` are [heads, tokens, 1].
    """
    out = torch.empty_like(v)
    for token in range(v.shape[1]):
        t = slice(token, token + 1)
        state *= log_decay[:, t].exp()
        state.addcmul_(k[:, t].mT, beta[:, t] * (v[:, t] - k[:, t] @ state))
        out[:, t] = q[:, t] @ state
    return out


def delta_rule_by_block(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor) -> Tensor:
    """The same in matmuls, which the paper calls the chunkwise form.

    What a token adds to the state depends linearly on what the tokens before it added. So one triangular system gives
    the updates of a whole block.
    """
    out = torch.empty_like(v)
    for start in range(0, v.shape[1], BLOCK_TOKENS):
        t = slice(start, start + BLOCK_TOKENS)
        total = log_decay[:, t].cumsum(1)
        from_start, to_end = total.exp(), (total[:, -1:] - total).exp()
        between = (total - total.mT).tril().exp().tril()  # [heads, i, j]: the decay from token j to token i
        system = beta[:, t] * (k[:, t] @ k[:, t].mT) * between
        errors = beta[:, t] * (v[:, t] - from_start * (k[:, t] @ state))
        updates = torch.linalg.solve_triangular(system, errors, upper=False, unitriangular=True)
        out[:, t] = from_start * (q[:, t] @ state) + (q[:, t] @ k[:, t].mT * between) @ updates
        state.mul_(from_start[:, -1:]).baddbmm_(k[:, t].mT, to_end * updates)
    return out


def gated_delta(
    qkv: Tensor,
    z: Tensor,
    b: Tensor,
    a: Tensor,
    weights: GatedDeltaWeights,
    conv_state: Tensor,
    state: Tensor,
    rule: DeltaRule = delta_rule_by_token,
) -> Tensor:
    """The output for a request's next tokens, in float32. `StepAttention.gated_delta` gives the arguments' shapes.

    Both states are updated in place. `conv_state` has the last width - 1 rows of qkv, the oldest first.
    """
    tokens, (heads, k_dim, v_dim) = len(qkv), state.shape
    window = torch.cat([conv_state, qkv]).float()
    conv_state.copy_(window[tokens:])
    x = torch.zeros_like(window[:tokens])
    for n, tap in enumerate(weights.conv.float().T):
        x.addcmul_(window[n : n + tokens], tap.contiguous())
    F.silu(x, inplace=True)

    qk, v = x[:, : -heads * v_dim].unflatten(1, (2, -1, k_dim)), x[:, -heads * v_dim :].unflatten(1, (heads, v_dim))
    qk = qk * torch.rsqrt(qk.square().sum(-1, keepdim=True) + L2_EPS)
    q, k = qk.repeat_interleave(heads // qk.shape[2], 2).unbind(1)  # neighbouring value heads share a key head
    log_decay = -weights.a_log.exp() * F.softplus(a.float() + weights.dt_bias)
    per_token = q * k_dim**-0.5, k, v, log_decay[..., None], b.float().sigmoid()[..., None]
    q, k, v, log_decay, beta = (each.transpose(0, 1) for each in per_token)
    out = rule(q, k, v, log_decay, beta, state).transpose(0, 1)
    return F.rms_norm(out, [v_dim], weights.norm.float(), weights.eps).flatten(1) * F.silu(z.float())
