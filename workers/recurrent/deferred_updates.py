"""Decoding writes a head's state only at every fourth token, which saves over a third of its memory traffic.

A token changes the state to `exp(log_decay) * state + outer(k, update)`. In between, those three are saved beside the
state, in the first unused row of the head's *deferred updates*. Every kernel that reads a state applies them first. An
unused row has only zeros, which change nothing, so a kernel that writes the state clears the rows.
"""

import triton
import triton.language as tl

from vattn.workers.kernels.triton_ops.cache_pointer import cache_pointer
from vattn.workers.spec import cache_spec

DEFERRED_TOKENS = tl.constexpr(cache_spec.DEFERRED_TOKENS)
# A row has k, the update, and then these numbers: log_decay, 1 if the row is used, and padding.
SCALARS = tl.constexpr(cache_spec.DEFERRED_SCALARS)
FLUSH_ROWS = tl.constexpr(16)  # of the state, at a time


@triton.jit
def head_pointers(
    state_address: tl.tensor,
    updates_address: tl.tensor,
    like: tl.tensor,
    slot_offset: tl.tensor,
    head: tl.tensor,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Where a head's state and its deferred updates begin. `like` is any pointer to float32."""
    states = cache_pointer(state_address, like, V_DIM, False) + slot_offset + head * K_DIM * V_DIM
    updates = cache_pointer(updates_address, like, V_DIM, False) + slot_offset
    return states, updates + head * DEFERRED_TOKENS * (K_DIM + V_DIM + SCALARS)


@triton.jit
def read_state(
    states: tl.tensor,
    updates: tl.tensor,
    resumes: tl.tensor,  # otherwise the result is zeros
    dk: tl.tensor,
    dv: tl.tensor,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
) -> tl.tensor:
    """The rows `dk` and the columns `dv` of a head's state, with its deferred updates applied."""
    k_mask, v_mask = resumes & (dk < K_DIM), dv < V_DIM
    state = tl.load(states + dk[:, None] * V_DIM + dv[None, :], k_mask[:, None] & v_mask[None, :], 0.0)
    for n in tl.static_range(DEFERRED_TOKENS):
        row = updates + n * (K_DIM + V_DIM + SCALARS)
        k, update = tl.load(row + dk, k_mask, 0.0), tl.load(row + K_DIM + dv, resumes & v_mask, 0.0)
        state = state * tl.exp(tl.load(row + K_DIM + V_DIM, resumes, 0.0)) + k[:, None] * update[None, :]
    return state


@triton.jit
def count_updates(updates: tl.tensor, resumes: tl.tensor, K_DIM: tl.constexpr, V_DIM: tl.constexpr) -> tl.tensor:
    count = 0
    for n in tl.static_range(DEFERRED_TOKENS):
        count += (tl.load(updates + n * (K_DIM + V_DIM + SCALARS) + K_DIM + V_DIM + 1, resumes, 0.0) != 0).to(tl.int32)
    return count


@triton.jit
def defer_update(
    updates: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    update: tl.tensor,
    log_decay: tl.tensor,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
) -> None:
    """Every thread must have finished `read_state`, here and in `clear_updates`."""
    row, dk, dv = updates + n * (K_DIM + V_DIM + SCALARS), tl.arange(0, k.shape[0]), tl.arange(0, update.shape[0])
    tl.store(row + dk, k, dk < K_DIM)
    tl.store(row + K_DIM + dv, update, dv < V_DIM)
    tl.store(row + K_DIM + V_DIM, log_decay)
    tl.store(row + K_DIM + V_DIM + 1, 1.0)


@triton.jit
def clear_updates(updates: tl.tensor, K_DIM: tl.constexpr, V_DIM: tl.constexpr, kept: tl.tensor = 0) -> None:
    """All but the first `kept` rows."""
    size: tl.constexpr = DEFERRED_TOKENS * (K_DIM + V_DIM + SCALARS)
    for start in tl.static_range(0, size, 512):
        offsets = start + tl.arange(0, 512)
        tl.store(updates + offsets, 0.0, (offsets >= kept * (K_DIM + V_DIM + SCALARS)) & (offsets < size))


@triton.jit
def flush_updates(
    states: tl.tensor,
    updates: tl.tensor,
    resumes: tl.tensor,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """Writes a head's deferred updates into its state, if it has any. It needs few registers."""
    dv = tl.arange(0, BLOCK_V)
    if count_updates(updates, resumes, K_DIM, V_DIM) > 0:
        for start in range(0, K_DIM, FLUSH_ROWS):
            dk = start + tl.arange(0, FLUSH_ROWS)
            state = read_state(states, updates, resumes, dk, dv, K_DIM, V_DIM)
            tl.debug_barrier()  # with a small head, several threads hold each element
            tl.store(states + dk[:, None] * V_DIM + dv[None, :], state, (dk < K_DIM)[:, None] & (dv < V_DIM)[None, :])
    tl.debug_barrier()
    clear_updates(updates, K_DIM, V_DIM)
