"""Drafts in Gated DeltaNet layers on a GPU. `DraftedStates` defines the outputs and the committed states."""

from collections.abc import Mapping

import torch
import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.hopper import delta_decode
from vattn.workers.kernels.triton_ops.cache_pointer import cache_pointer
from vattn.workers.recurrent import reference
from vattn.workers.recurrent.deferred_updates import DEFERRED_TOKENS, SCALARS, clear_updates, head_pointers, read_state
from vattn.workers.recurrent.gpu_layer import GpuRecurrentLayer
from vattn.workers.recurrent.layer import Projections, RecurrentLayer
from vattn.workers.recurrent.triton_math import L2_EPS, log_decay, sigmoid, silu
from vattn.workers.recurrent.weights import GatedDeltaWeights
from vattn.workers.speculation.recurrent import DraftedStates

CONV_BLOCK = 1024  # channels for each program that advances the convolution's state


@triton.jit
def _convolve(
    token: tl.tensor,  # points at the qkv of the run's token t
    t: tl.tensor,
    conv_state: tl.tensor,
    conv: tl.tensor,
    channel: tl.tensor,
    mask: tl.tensor,
    QKV_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros(channel.shape, tl.float32)
    for tap in tl.static_range(WIDTH):
        old = tl.load(conv_state + (t + tap) * CHANNELS + channel, mask & (t + tap < WIDTH - 1), 0.0)
        new = tl.load(token + (tap - (WIDTH - 1)) * QKV_STRIDE + channel, mask & (t + tap >= WIDTH - 1), 0.0)
        weight = tl.load(conv + channel * WIDTH + tap, mask, 0.0)
        total += (old.to(tl.float32) + new.to(tl.float32)) * weight.to(tl.float32)
    return silu(total)


@triton.jit
def delta_drafts_kernel(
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
    runs: tl.tensor,
    saved: tl.tensor,
    out: tl.tensor,
    QKV_STRIDE: tl.constexpr,
    Z_STRIDE: tl.constexpr,
    B_STRIDE: tl.constexpr,
    A_STRIDE: tl.constexpr,
    CONV_SLOT_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    K_HEADS: tl.constexpr,
    V_HEADS: tl.constexpr,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    COMMIT: tl.constexpr,  # the projections are the saved ones, and it writes the state and nothing else
) -> None:
    """The grid is (value heads, runs). A program keeps its head's state in registers through the run's tokens."""
    CHANNELS: tl.constexpr = 2 * K_HEADS * K_DIM + V_HEADS * V_DIM
    head, run = tl.program_id(0), runs + tl.program_id(1) * 4
    count = tl.load(run + 1)
    if count > 0:
        req_id, first_saved = tl.load(run + 2).to(tl.int64), tl.load(run + 3).to(tl.int64)
        first_row = first_saved if COMMIT else tl.load(run).to(tl.int64)
        dk, dv = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_V)
        k_mask, v_mask = dk < K_DIM, dv < V_DIM
        q_at = head // (V_HEADS // K_HEADS) * K_DIM + dk
        k_at, v_at = q_at + K_HEADS * K_DIM, 2 * K_HEADS * K_DIM + head * V_DIM + dv
        conv_state = cache_pointer(conv_state_address, qkv, CHANNELS, False) + req_id * CONV_SLOT_STRIDE
        states, updates = head_pointers(state_address, updates_address, a_log, req_id * SLOT_STRIDE, head, K_DIM, V_DIM)
        state = read_state(states, updates, count > 0, dk, dv, K_DIM, V_DIM)
        head_a_log, head_dt_bias = tl.load(a_log + head), tl.load(dt_bias + head)
        for t in range(count):
            row = first_row + t
            token = qkv + row * QKV_STRIDE
            token_a, token_b = tl.load(a + row * A_STRIDE + head), tl.load(b + row * B_STRIDE + head)
            k = _convolve(token, t, conv_state, conv, k_at, k_mask, QKV_STRIDE, CHANNELS, WIDTH)
            v = _convolve(token, t, conv_state, conv, v_at, v_mask, QKV_STRIDE, CHANNELS, WIDTH)
            k *= tl.rsqrt(tl.sum(k * k, 0) + L2_EPS)
            state *= tl.exp(log_decay(token_a, head_a_log, head_dt_bias))
            update = sigmoid(token_b.to(tl.float32)) * (v - tl.sum(state * k[:, None], 0))
            state += k[:, None] * update[None, :]
            if not COMMIT:
                q = _convolve(token, t, conv_state, conv, q_at, k_mask, QKV_STRIDE, CHANNELS, WIDTH)
                q *= tl.rsqrt((tl.sum(q * q, 0) + L2_EPS) * K_DIM)
                y = tl.sum(state * q[:, None], 0)
                y *= tl.rsqrt(tl.sum(y * y, 0) / V_DIM + eps) * tl.load(norm + dv, v_mask, 0.0).to(tl.float32)
                gate = tl.load(z + row * Z_STRIDE + head * V_DIM + dv, v_mask, 0.0).to(tl.float32)
                tl.store(out + (row * V_HEADS + head) * V_DIM + dv, y * silu(gate), v_mask)
                # The programs that share a key head all save the same values for it.
                copy = saved + (first_saved + t) * (CHANNELS + 2 * V_HEADS)
                tl.store(copy + q_at, tl.load(token + q_at, k_mask), k_mask)
                tl.store(copy + k_at, tl.load(token + k_at, k_mask), k_mask)
                tl.store(copy + v_at, tl.load(token + v_at, v_mask), v_mask)
                tl.store(copy + CHANNELS + head, token_b)
                tl.store(copy + CHANNELS + V_HEADS + head, token_a)
        if COMMIT:
            tl.debug_barrier()
            tl.store(states + dk[:, None] * V_DIM + dv[None, :], state, k_mask[:, None] & v_mask[None, :])
            clear_updates(updates, K_DIM, V_DIM)


@triton.jit
def delta_commit_conv_kernel(
    like: tl.tensor,  # has the dtype of the saved rows and of the convolution's state
    addresses: tl.tensor,  # [layers, 3]: of the saved rows, the convolution's states and the deferred updates
    runs: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    HEADS_TO_CLEAR: tl.constexpr,  # all value heads if the drafts are deferred updates, and otherwise 0
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    SAVED_STRIDE: tl.constexpr,
    CONV_SLOT_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The new state is the last rows of the old state and the run together.

    It also clears the deferred updates of rejected drafts. The grid is (blocks of channels, runs, layers).
    """
    run = runs + tl.program_id(1) * 4
    count = tl.load(run + 1)
    if count > 0:
        n, channel = tl.arange(0, BLOCK_WIDTH)[:, None], tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
        layer = addresses + tl.program_id(2) * 3
        saved = cache_pointer(tl.load(layer), like, SAVED_STRIDE, False)
        conv_state = cache_pointer(tl.load(layer + 1), like, CHANNELS, False)
        conv_state += tl.load(run + 2).to(tl.int64) * CONV_SLOT_STRIDE
        mask, is_old = (n < WIDTH - 1) & (channel < CHANNELS), n + count < WIDTH - 1
        old = tl.load(conv_state + (n + count) * CHANNELS + channel, mask & is_old, 0.0)
        row = tl.load(run + 3) + n + count - (WIDTH - 1)
        new = tl.load(saved + row * SAVED_STRIDE + channel, mask & ~is_old, 0.0)
        tl.debug_barrier()
        tl.store(conv_state + n * CHANNELS + channel, tl.where(is_old, old, new), mask)
        slot = tl.load(layer + 2).to(tl.pointer_type(tl.float32)) + tl.load(run + 2).to(tl.int64) * SLOT_STRIDE
        for head in range(tl.program_id(0), HEADS_TO_CLEAR, tl.num_programs(0)):
            clear_updates(slot + head * DEFERRED_TOKENS * (K_DIM + V_DIM + SCALARS), K_DIM, V_DIM, count - 1)


class GpuDraftedStates(DraftedStates):
    """On Hopper, up to three drafts become the states' deferred updates, so committing reads no state again.

    Verifying then writes the run's first token into the state. So each verified run must be committed, with at least
    that token, before its state is used or cached.
    """

    def __init__(self, layers: Mapping[int, RecurrentLayer], max_rows: int, max_drafts: int) -> None:
        super().__init__(layers, max_rows)
        self._updates: dict[int, Tensor] = {}
        self._hopper: dict[int, delta_decode.DeltaDecode] = {}  # for all layers or for none
        for n, layer in layers.items():
            assert isinstance(layer, GpuRecurrentLayer)
            self._updates[n], tensors = layer.updates, (layer.conv_states, layer.states)
            if max_drafts <= DEFERRED_TOKENS.value and delta_decode.supports(*tensors):
                self._hopper[n] = delta_decode.DeltaDecode(*tensors, layer.updates, reference.L2_EPS, drafts=True)
        by_layer = [(self._saved[n], layer.conv_states, self._updates[n]) for n, layer in layers.items()]
        assert len({tuple(each.stride() for each in row) for row in by_layer}) == 1, "one launch takes all layers"
        addresses = [[each.data_ptr() for each in row] for row in by_layer]
        self._addresses = by_layer[0][0].new_tensor(addresses, dtype=torch.int64)

    def verify(self, n: int, x: Projections, weights: GatedDeltaWeights, runs: Tensor, out: Tensor) -> None:
        self._weights[n] = weights
        if self._hopper:
            self._hopper[n](x, weights, (runs, None, None), out, len(runs), self._saved[n])
        else:
            self._launch(n, x, runs, out, commit=False)

    def commit(self, runs: Tensor) -> None:
        if not self._hopper:
            for n, saved in self._saved.items():
                qkv, b, a = saved.split(self._widths, 1)
                self._launch(n, Projections(qkv, qkv, b, a), runs, qkv, commit=True)
        n, layer = next(iter(self._layers.items()))
        (_, v_heads, k_dim, v_dim), (_, past_tokens, channels) = layer.states.shape, layer.conv_states.shape
        delta_commit_conv_kernel[(triton.cdiv(channels, CONV_BLOCK), len(runs), len(self._layers))](
            self._saved[n],
            self._addresses,
            runs,
            SLOT_STRIDE=self._updates[n].stride(0),
            HEADS_TO_CLEAR=v_heads if self._hopper else 0,
            K_DIM=k_dim,
            V_DIM=v_dim,
            SAVED_STRIDE=self._saved[n].stride(0),
            CONV_SLOT_STRIDE=layer.conv_states.stride(0),
            CHANNELS=channels,
            WIDTH=past_tokens + 1,
            BLOCK_WIDTH=triton.next_power_of_2(past_tokens + 1),
            BLOCK=CONV_BLOCK,
        )

    def _launch(self, n: int, x: Projections, runs: Tensor, out: Tensor, commit: bool) -> None:
        layer = self._layers[n]
        (_, v_heads, k_dim, v_dim), (_, past_tokens, channels) = layer.states.shape, layer.conv_states.shape
        delta_drafts_kernel[(v_heads, len(runs))](
            *x,
            *self._weights[n],
            layer.conv_states.data_ptr(),
            layer.states.data_ptr(),
            self._updates[n].data_ptr(),
            runs,
            self._saved[n],
            out,
            *(each.stride(0) for each in x),
            CONV_SLOT_STRIDE=layer.conv_states.stride(0),
            SLOT_STRIDE=layer.states.stride(0),
            WIDTH=past_tokens + 1,
            K_HEADS=(channels - v_heads * v_dim) // (2 * k_dim),
            V_HEADS=v_heads,
            K_DIM=k_dim,
            V_DIM=v_dim,
            BLOCK_K=triton.next_power_of_2(k_dim),
            BLOCK_V=triton.next_power_of_2(v_dim),
            COMMIT=commit,
        )
