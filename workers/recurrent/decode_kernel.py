"""A Gated DeltaNet layer for requests that compute one token each, in one kernel.

Its time goes to reading the states. A program holds one value head's whole state in registers, so it can apply the
gated norm too. Only earlier steps have written the states, so it loads them while the projection still runs.
"""

import triton
import triton.language as tl

from vattn.workers.kernels.triton_ops.cache_pointer import cache_pointer
from vattn.workers.kernels.triton_ops.pdl import pdl_launch_dependents, pdl_wait
from vattn.workers.recurrent.deferred_updates import (
    DEFERRED_TOKENS,
    clear_updates,
    count_updates,
    defer_update,
    head_pointers,
    read_state,
)
from vattn.workers.recurrent.triton_math import L2_EPS, log_decay, sigmoid, silu


@triton.jit
def _read_conv_state(
    conv_state: tl.tensor,
    conv: tl.tensor,
    resumes: tl.tensor,
    CHANNELS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For one head: the past tokens' part of the convolution, the new token's weights, and the rows that will stay."""
    n, d = tl.arange(0, BLOCK_WIDTH)[:, None], tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for tap in tl.static_range(WIDTH - 1):
        past = tl.load(conv_state + tap * CHANNELS + d, resumes & (d < DIM), 0.0).to(tl.float32)
        total += past * tl.load(conv + d * WIDTH + tap, d < DIM, 0.0).to(tl.float32)
    kept = tl.load(conv_state + (n + 1) * CHANNELS + d[None, :], resumes & (n < WIDTH - 2) & (d < DIM)[None, :], 0.0)
    return total, tl.load(conv + d * WIDTH + WIDTH - 1, d < DIM, 0.0).to(tl.float32), kept


@triton.jit
def _write_conv_state(
    conv_state: tl.tensor, kept: tl.tensor, x: tl.tensor, CHANNELS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    n, d = tl.arange(0, kept.shape[0])[:, None], tl.arange(0, kept.shape[1])
    tl.store(conv_state + n * CHANNELS + d[None, :], kept, (n < WIDTH - 2) & (d < DIM)[None, :])
    tl.store(conv_state + (WIDTH - 2) * CHANNELS + d, x, d < DIM)


@triton.jit
def delta_decode_kernel(
    qkv: tl.tensor,
    z: tl.tensor,
    b: tl.tensor,
    a: tl.tensor,
    conv: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    norm: tl.tensor,
    eps: float,
    conv_state_address: tl.int64,
    state_address: tl.int64,
    updates_address: tl.int64,
    req_ids: tl.tensor,
    positions: tl.tensor,
    sizes: tl.tensor,  # see `RecurrentInputs`
    readers: tl.tensor,  # [decodes, K_HEADS]: zeros before the kernel, and after it
    out: tl.tensor,  # [tokens, V_HEADS, V_DIM]
    QKV_STRIDE: tl.constexpr,
    Z_STRIDE: tl.constexpr,
    B_STRIDE: tl.constexpr,
    A_STRIDE: tl.constexpr,
    CONV_SLOT_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    K_HEADS: tl.constexpr,
    V_HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The grid is (value heads, any number): the programs of a head take the decodes in turn."""
    pdl_launch_dependents(USE_PDL)
    CHANNELS: tl.constexpr = 2 * K_HEADS * K_DIM + V_HEADS * V_DIM
    GROUP: tl.constexpr = V_HEADS // K_HEADS
    head = tl.program_id(0)
    k_head = head // GROUP
    q_start, k_start, v_start = k_head * K_DIM, (K_HEADS + k_head) * K_DIM, 2 * K_HEADS * K_DIM + head * V_DIM
    dk, dv = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_V)
    k_mask, v_mask = dk < K_DIM, dv < V_DIM
    first_row, end_row = tl.load(sizes + 1), tl.load(sizes + 2)
    for index in range(tl.program_id(1), end_row - first_row, tl.num_programs(1)):
        row = tl.cast(first_row + index, tl.int64)
        req_id, resumes = tl.load(req_ids + row).to(tl.int64), tl.load(positions + row) > 0
        result = out + (row * V_HEADS + head) * V_DIM + dv
        if req_id < 0:
            pdl_wait(USE_PDL)
            tl.store(result, 0.0, v_mask)
        else:
            conv_state = cache_pointer(conv_state_address, qkv, CHANNELS, False) + req_id * CONV_SLOT_STRIDE
            slot_offset = req_id * SLOT_STRIDE
            states, updates = head_pointers(state_address, updates_address, a_log, slot_offset, head, K_DIM, V_DIM)
            q, q_tap, q_kept = _read_conv_state(
                conv_state + q_start, conv + q_start * WIDTH, resumes, CHANNELS, K_DIM, WIDTH, BLOCK_WIDTH, BLOCK_K
            )
            k, k_tap, k_kept = _read_conv_state(
                conv_state + k_start, conv + k_start * WIDTH, resumes, CHANNELS, K_DIM, WIDTH, BLOCK_WIDTH, BLOCK_K
            )
            v, v_tap, v_kept = _read_conv_state(
                conv_state + v_start, conv + v_start * WIDTH, resumes, CHANNELS, V_DIM, WIDTH, BLOCK_WIDTH, BLOCK_V
            )
            state = read_state(states, updates, resumes, dk, dv, K_DIM, V_DIM)
            deferred = count_updates(updates, resumes, K_DIM, V_DIM)
            scale = tl.load(norm + dv, v_mask, 0.0).to(tl.float32)
            head_a_log, head_dt_bias = tl.load(a_log + head), tl.load(dt_bias + head)
            # GROUP programs read a key head's convolution state. The last of them to have read it will write it.
            tl.debug_barrier()
            counter = readers + index * K_HEADS + k_head
            is_last_reader = tl.atomic_add(counter, 1, sem="acq_rel") == GROUP - 1

            pdl_wait(USE_PDL)
            token = qkv + row * QKV_STRIDE
            new_q, new_k = tl.load(token + q_start + dk, k_mask, 0.0), tl.load(token + k_start + dk, k_mask, 0.0)
            new_v = tl.load(token + v_start + dv, v_mask, 0.0)
            gate = tl.load(z + row * Z_STRIDE + head * V_DIM + dv, v_mask, 0.0).to(tl.float32)
            token_a, token_b = tl.load(a + row * A_STRIDE + head), tl.load(b + row * B_STRIDE + head)
            q, k = silu(q + q_tap * new_q.to(tl.float32)), silu(k + k_tap * new_k.to(tl.float32))
            v = silu(v + v_tap * new_v.to(tl.float32))
            q *= tl.rsqrt((tl.sum(q * q, 0) + L2_EPS) * K_DIM)
            k *= tl.rsqrt(tl.sum(k * k, 0) + L2_EPS)

            token_log_decay = log_decay(token_a, head_a_log, head_dt_bias)
            state *= tl.exp(token_log_decay)
            update = sigmoid(token_b.to(tl.float32)) * (v - tl.sum(state * k[:, None], 0))
            state += k[:, None] * update[None, :]
            if resumes & (deferred < DEFERRED_TOKENS):
                defer_update(updates, deferred, k, update, token_log_decay, K_DIM, V_DIM)
            else:
                tl.store(states + dk[:, None] * V_DIM + dv[None, :], state, k_mask[:, None] & v_mask[None, :])
                clear_updates(updates, K_DIM, V_DIM)
            y = tl.sum(state * q[:, None], 0)
            tl.store(result, y * tl.rsqrt(tl.sum(y * y, 0) / V_DIM + eps) * scale * silu(gate), v_mask)

            _write_conv_state(conv_state + v_start, v_kept, new_v, CHANNELS, V_DIM, WIDTH)
            if is_last_reader:
                _write_conv_state(conv_state + q_start, q_kept, new_q, CHANNELS, K_DIM, WIDTH)
                _write_conv_state(conv_state + k_start, k_kept, new_k, CHANNELS, K_DIM, WIDTH)
                tl.store(counter, 0)
    pdl_wait(USE_PDL)  # even with no decodes, this kernel must not finish before the one before it
