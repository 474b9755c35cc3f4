"""A Gated DeltaNet layer for prefills, on tensor cores. `reference.delta_rule_by_block` has the same algebra.

1. `delta_conv_kernel` applies the convolution, SiLU and the L2 norms.
2. `delta_solve_kernel` computes what does not depend on the state, for all blocks in parallel.
3. `delta_scan_kernel` carries the state through a prefill's blocks, one after another.
4. `delta_norm_kernel` applies the gated norm.

A block has up to BLOCK_T tokens. `RecurrentInputs` describes the tables `sizes`, `prefills` and `blocks`. The state and
the decays are in float32, and the operands of matmuls are in the model's dtype.
"""

import triton
import triton.language as tl

from vattn.workers.kernels.triton_ops.cache_pointer import cache_pointer
from vattn.workers.kernels.triton_ops.pdl import pdl_launch_and_wait
from vattn.workers.recurrent.deferred_updates import flush_updates, head_pointers
from vattn.workers.recurrent.triton_math import L2_EPS, log_decay, sigmoid, silu


@triton.jit
def _row(x: tl.tensor, ROW: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, x.shape[0])[:, None] == ROW, x, 0.0), 0)[None, :]


@triton.jit
def delta_conv_kernel(
    qkv: tl.tensor,
    conv: tl.tensor,
    conv_state_address: tl.int64,
    blocks: tl.tensor,
    convolved: tl.tensor,  # the output, [tokens, channels]
    QKV_STRIDE: tl.constexpr,
    CONV_SLOT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    K_HEADS: tl.constexpr,
    V_HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The grid is (the heads of Q, K and V, blocks)."""
    tl.static_assert(WIDTH - 1 <= BLOCK_T, "only a prefill's first block may need the convolution state")
    CHANNELS: tl.constexpr = 2 * K_HEADS * K_DIM + V_HEADS * V_DIM
    head, block = tl.program_id(0), blocks + tl.program_id(1) * 5
    first_row, end_row, row = tl.load(block), tl.load(block + 1), tl.load(block + 4)
    pdl_launch_and_wait(USE_PDL)
    if row < end_row:
        is_v = head >= 2 * K_HEADS
        start = head * K_DIM + tl.maximum(head - 2 * K_HEADS, 0) * (V_DIM - K_DIM)
        dim = K_DIM if K_DIM == V_DIM else tl.where(is_v, V_DIM, K_DIM)
        t, n, d = tl.arange(0, BLOCK_T)[:, None], tl.arange(0, BLOCK_WIDTH)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
        mask = (t < end_row - row) & (d < dim)
        inputs = qkv + row.to(tl.int64) * QKV_STRIDE + start
        taps = tl.load(conv + (start + d) * WIDTH + n, (n < WIDTH) & (d < dim), 0.0).to(tl.float32)
        x = tl.zeros([BLOCK_T, BLOCK_DIM], tl.float32)
        for tap in tl.static_range(WIDTH):
            source = t + tap - (WIDTH - 1)
            earlier = tl.load(inputs + source * QKV_STRIDE + d, mask & (source >= first_row - row), 0.0)
            x += earlier.to(tl.float32) * _row(taps, tap)

        if row == first_row:  # this program alone reads the head's convolution state, so it also writes it
            req_id, resumes = tl.load(block + 2).to(tl.int64), tl.load(block + 3) > 0
            conv_state = cache_pointer(conv_state_address, qkv, CHANNELS, False) + req_id * CONV_SLOT_STRIDE + start
            for tap in tl.static_range(WIDTH - 1):
                past = tl.load(conv_state + (t + tap) * CHANNELS + d, resumes & mask & (t + tap < WIDTH - 1), 0.0)
                x += past.to(tl.float32) * _row(taps, tap)
            # The new state is the last rows of the old state and the prefill together, which may be shorter than it.
            count = end_row - first_row
            in_state, is_old = (n < WIDTH - 1) & (d < dim), n + count < WIDTH - 1
            old = tl.load(conv_state + (n + count) * CHANNELS + d, resumes & in_state & is_old, 0.0)
            new = tl.load(inputs + (n + count - (WIDTH - 1)).to(tl.int64) * QKV_STRIDE + d, in_state & ~is_old, 0.0)
            tl.debug_barrier()
            tl.store(conv_state + n * CHANNELS + d, tl.where(is_old, old, new), in_state)

        x = silu(x)
        if not is_v:
            x *= tl.rsqrt((tl.sum(x * x, 1) + L2_EPS) * tl.where(head < K_HEADS, K_DIM, 1))[:, None]
        tl.store(convolved + row.to(tl.int64) * CHANNELS + start + t * CHANNELS + d, x, mask)


@triton.jit
def _inverse(lower: tl.tensor) -> tl.tensor:
    """The inverse of I + lower, where `lower` is at most 64 x 64 and is zero from its diagonal up.

    It doubles the size of the diagonal blocks that are inverted: [[A, 0], [C, B]] has the inverse
    [[A', 0], [-B' C A', B']], where A' and B' are those of A and B.
    """
    i, j = tl.arange(0, lower.shape[0])[:, None], tl.arange(0, lower.shape[0])[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower.to(tl.float32), 0.0))
    for level in tl.static_range(1, 6):
        if 1 << level < lower.shape[0]:
            corners = tl.where((i ^ j) >> level == 1, lower, 0.0).to(lower.dtype)
            diagonal = inverse.to(lower.dtype)
            product = tl.dot(diagonal, corners, input_precision="ieee")
            inverse -= tl.dot(product.to(lower.dtype), diagonal, input_precision="ieee")
    return inverse


@triton.jit
def delta_solve_kernel(
    convolved: tl.tensor,
    b: tl.tensor,
    a: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    state_address: tl.int64,
    updates_address: tl.int64,
    blocks: tl.tensor,
    # The outputs. [tokens, V_HEADS, 2, BLOCK_T]: each token's row of two matrices over its block. The first is the
    # inverse of the reference's `system`, with its columns scaled by beta. The second is Q @ K.T with the decays.
    matrices: tl.tensor,
    decays: tl.tensor,  # [blocks, V_HEADS, 2, BLOCK_T]: from the block's start to each token, and from there to its end
    B_STRIDE: tl.constexpr,
    A_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    K_HEADS: tl.constexpr,
    V_HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The grid is (value heads, blocks)."""
    CHANNELS: tl.constexpr = 2 * K_HEADS * K_DIM + V_HEADS * V_DIM
    head, block = tl.program_id(0), tl.program_id(1)
    row = tl.load(blocks + block * 5 + 4)
    count = tl.load(blocks + block * 5 + 1) - row
    pdl_launch_and_wait(USE_PDL)
    if count > 0:
        if row == tl.load(blocks + block * 5):  # a prefill's first block readies the state for the scan
            slot_offset = tl.load(blocks + block * 5 + 2).to(tl.int64) * SLOT_STRIDE
            states, updates = head_pointers(state_address, updates_address, decays, slot_offset, head, K_DIM, V_DIM)
            flush_updates(states, updates, tl.load(blocks + block * 5 + 3) > 0, K_DIM, V_DIM, BLOCK_V)
        first, t, d = row.to(tl.int64), tl.arange(0, BLOCK_T), tl.arange(0, BLOCK_K)[None, :]
        i, j = t[:, None], t[None, :]
        queries = convolved + first * CHANNELS + head // (V_HEADS // K_HEADS) * K_DIM + (i * CHANNELS + d)
        mask = (i < count) & (d < K_DIM)
        q, k = tl.load(queries, mask, 0.0), tl.load(queries + K_HEADS * K_DIM, mask, 0.0)
        token_a = tl.load(a + first * A_STRIDE + head + t * A_STRIDE, t < count, 0.0)
        beta = sigmoid(tl.load(b + first * B_STRIDE + head + t * B_STRIDE, t < count, 0.0).to(tl.float32))
        steps = tl.where(t < count, log_decay(token_a, tl.load(a_log + head), tl.load(dt_bias + head)), 0.0)
        total = tl.cumsum(steps, 0)
        block_decays = decays + (block * V_HEADS + head) * 2 * BLOCK_T + t
        tl.store(block_decays, tl.exp(total))
        tl.store(block_decays + BLOCK_T, tl.exp(tl.min(total, 0) - total))

        between = tl.exp(tl.where(i >= j, total[:, None] - total[None, :], float("-inf")))
        rows = matrices + (first * V_HEADS + head) * 2 * BLOCK_T + (i * V_HEADS * 2 * BLOCK_T + j)
        tl.store(rows + BLOCK_T, tl.dot(q, tl.trans(k), input_precision="ieee") * between, i < count)
        system = tl.where(i > j, tl.dot(k, tl.trans(k), input_precision="ieee") * between * beta[:, None], 0.0)
        if k.dtype != tl.float32:
            # The keys have a norm of 1, so no entry of the system or of its inverse is larger than that. Float16 holds
            # them with three more bits than bfloat16.
            system = system.to(tl.float16)
        tl.store(rows, _inverse(system) * beta[None, :], i < count)


@triton.jit
def delta_scan_kernel(
    convolved: tl.tensor,
    matrices: tl.tensor,
    decays: tl.tensor,
    state_address: tl.int64,
    sizes: tl.tensor,
    prefills: tl.tensor,
    out: tl.tensor,  # [tokens, V_HEADS, V_DIM]
    SLOT_STRIDE: tl.constexpr,
    K_HEADS: tl.constexpr,
    V_HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The grid is (slices of a head's values, value heads, any number): a slice's programs take the prefills in turn.

    The state and all that is derived from it are transposed, with a row for each dimension of V. So each is the left
    operand of the next matmul, which can stay in registers.
    """
    pdl_launch_and_wait(USE_PDL)
    CHANNELS: tl.constexpr = 2 * K_HEADS * K_DIM + V_HEADS * V_DIM
    dtype: tl.constexpr = convolved.dtype.element_ty
    head, v_start = tl.program_id(1), tl.program_id(0) * BLOCK_V
    q_column, v_column = head // (V_HEADS // K_HEADS) * K_DIM, 2 * K_HEADS * K_DIM + head * V_DIM + v_start
    t, dk, dv = tl.arange(0, BLOCK_T), tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_V)
    k_mask, v_mask = dk < K_DIM, (v_start + dv < V_DIM) | (V_DIM % BLOCK_V == 0)
    k_offsets, v_offsets = t[:, None] * CHANNELS + dk[None, :], t[:, None] * CHANNELS + dv[None, :]
    matrix_offsets, out_offsets = t[:, None] * V_HEADS * 2 * BLOCK_T + t[None, :], t[:, None] * V_HEADS * V_DIM + dv
    state_offsets, state_mask = dk[None, :] * V_DIM + dv[:, None], k_mask[None, :] & v_mask[:, None]
    for index in range(tl.program_id(2), tl.load(sizes), tl.num_programs(2)):
        prefill = prefills + index * 5
        first_row, end_row, first_block = tl.load(prefill), tl.load(prefill + 1), tl.load(prefill + 4)
        slot = cache_pointer(state_address, decays, V_DIM, False) + tl.load(prefill + 2).to(tl.int64) * SLOT_STRIDE
        slot += head * K_DIM * V_DIM + v_start
        state = tl.load(slot + state_offsets, (tl.load(prefill + 3) > 0) & state_mask, 0.0)
        for block in tl.range(tl.cdiv(end_row - first_row, BLOCK_T), num_stages=STAGES):
            row = tl.cast(first_row + block * BLOCK_T, tl.int64)
            real = t[:, None] < end_row - first_row - block * BLOCK_T
            token, rows = convolved + row * CHANNELS, matrices + (row * V_HEADS + head) * 2 * BLOCK_T
            q = tl.load(token + q_column + k_offsets, real & k_mask[None, :], 0.0)
            k = tl.load(token + q_column + k_offsets + K_HEADS * K_DIM, real & k_mask[None, :], 0.0)
            v = tl.load(token + v_column + v_offsets, real & v_mask[None, :], 0.0)
            solver = tl.load(rows + matrix_offsets, real, 0.0)
            scores = tl.load(rows + matrix_offsets + BLOCK_T, real, 0.0)
            block_decays = decays + ((first_block + block) * V_HEADS + head) * 2 * BLOCK_T
            from_start, to_end = tl.load(block_decays + t), tl.load(block_decays + t + BLOCK_T)
            block_decay = tl.load(block_decays + BLOCK_T - 1)

            old = state.to(dtype)
            known = tl.dot(old, tl.trans(k), input_precision="ieee") * -from_start[None, :]
            y = tl.dot(old, tl.trans(q), input_precision="ieee") * from_start[None, :]
            # V has a matmul of its own, since only then is it copied straight to shared memory.
            updates = tl.dot(tl.trans(v), tl.trans(solver), input_precision="ieee")
            updates = tl.dot(known.to(dtype), tl.trans(solver), updates, input_precision="ieee")
            y = tl.dot(updates.to(dtype), tl.trans(scores), y, input_precision="ieee")
            state = tl.dot((updates * to_end[None, :]).to(dtype), k, state * block_decay, input_precision="ieee")
            # This equals `real`. Triton issues the loads some iterations ahead, so reusing their mask would keep it in
            # registers for all that time.
            stored = t[:, None] + (first_row + block * BLOCK_T) < end_row
            result = out + ((row * V_HEADS + head) * V_DIM + v_start) + out_offsets
            tl.store(result, tl.trans(y.to(dtype)), stored & v_mask[None, :])
        tl.store(slot + state_offsets, state, state_mask)


@triton.jit
def delta_norm_kernel(
    out: tl.tensor,  # [tokens, V_HEADS, V_DIM], changed in place
    z: tl.tensor,
    norm: tl.tensor,
    eps: float,
    sizes: tl.tensor,
    Z_STRIDE: tl.constexpr,
    V_HEADS: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_V: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """The grid is (tokens, groups of heads). The rows after the prefills become zeros, which the padding keeps."""
    row = tl.program_id(0).to(tl.int64)
    head, d = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_V)[None, :]
    mask, offsets, is_prefill = (head < V_HEADS) & (d < V_DIM), head * V_DIM + d, row < tl.load(sizes + 1)
    scale = tl.load(norm + d, d < V_DIM, 0.0).to(tl.float32)
    pdl_launch_and_wait(USE_PDL)
    result = out + row * V_HEADS * V_DIM + offsets
    y = tl.load(result, mask & is_prefill, 0.0).to(tl.float32)
    gate = tl.load(z + row * Z_STRIDE + offsets, mask & is_prefill, 0.0).to(tl.float32)
    tl.store(result, y * tl.rsqrt(tl.sum(y * y, 1) / V_DIM + eps)[:, None] * scale * silu(gate), mask)
