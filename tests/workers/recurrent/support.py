"""A Gated DeltaNet layer on real virtual tensors, checked step by step against its token-by-token definition."""

import math
from typing import NamedTuple

import numpy as np
import torch

from vattn.kvmem.backends.devices import fit_geometry, open_backend
from vattn.kvmem.geometry import Geometry
from vattn.kvmem.mapper import Mapper
from vattn.kvmem.plan import Map, Plan
from vattn.kvmem.spec import CacheSpec
from vattn.workers.batch import Batch
from vattn.workers.recurrent import reference
from vattn.workers.recurrent.layer import Projections
from vattn.workers.recurrent.weights import GatedDeltaWeights
from vattn.workers.spec.cache_spec import state_spec

# Of one token's output, or one head's state, relative to its norm. Float16 is for small heads, whose errors vary more.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 8e-3, torch.bfloat16: 2e-2}


class Sizes(NamedTuple):
    k_heads: int
    v_heads: int
    k_dim: int
    v_dim: int
    width: int = 4

    @property
    def channels(self):
        return 2 * self.k_heads * self.k_dim + self.v_heads * self.v_dim

    @property
    def columns(self):
        """Those of qkv, z, b and a."""
        return [self.channels, self.v_heads * self.v_dim, self.v_heads, self.v_heads]

    def spec(self, dtype, on_gpu):
        sizes = self.width, self.channels, self.v_heads, self.k_dim, self.v_dim
        return state_spec(*sizes, str(dtype).removeprefix("torch."), on_gpu)


def gpu_states(slots, sizes, dtype, empty):
    """The tensors of a `GpuRecurrentLayer`. `empty` makes a tensor from its sizes and a dtype."""
    conv_shape, *shapes = sizes.spec(dtype, on_gpu=True).shapes
    lengths = [math.prod(shape) for shape in shapes]
    parts = empty(slots, sum(lengths), dtype=torch.float32).split(lengths, 1)
    return empty(slots, *conv_shape, dtype=dtype), *map(torch.unflatten, parts, (1, 1), shapes)


def with_updates(states, updates=None):
    """The heads' states, once any deferred updates are applied."""
    k_dim, v_dim = states.shape[-2:]
    for row in () if updates is None else updates.unbind(-2):
        k, update, log_decay = row[..., :k_dim, None], row[..., None, k_dim : k_dim + v_dim], row[..., k_dim + v_dim]
        states = states * log_decay.exp()[..., None, None] + k * update
    return states


def random_weights(sizes, dtype, device):
    """The heads range from one that remembers hundreds of tokens to one that forgets at once."""
    return GatedDeltaWeights(
        conv=(torch.randn(sizes.channels, sizes.width, device=device) / 2).to(dtype),
        a_log=torch.linspace(-6, 2.5, sizes.v_heads, device=device),
        dt_bias=torch.randn(sizes.v_heads, device=device),
        norm=torch.rand(sizes.v_dim, device=device) + 0.5,
        eps=1e-4,  # a smaller one would magnify the rounding errors of a head whose output is nearly zero
    )


def random_projections(tokens, sizes, dtype, device):
    """Slices of one tensor. Half of the tokens are nearly the same, which makes the blocks' systems hard to solve."""
    x = torch.randn(tokens, sum(sizes.columns), device=device)
    x[tokens // 2 :] = x[0] + x[tokens // 2 :] / 8
    return Projections(*x.to(dtype).split(sizes.columns, 1))


def assert_rows_near(got, want, dtype, what):
    errors = (got.float() - want).flatten(1).norm(dim=1) / want.flatten(1).norm(dim=1)
    wrong = (~(errors < TOLERANCE[dtype])).nonzero().flatten().tolist()
    assert not wrong, f"{what}: {len(wrong)} of {len(errors)} are off, first {wrong[:8]} by {errors[wrong[:8]]}"


class Requests:
    """Their reqIds are far apart and out of order. Their states start as NaN, and other slots are not mapped."""

    def __init__(self, count, sizes, dtype, device, defers_updates=False):
        torch.manual_seed(0)
        self.dtype, self.weights = dtype, random_weights(sizes, dtype, device)
        self.req_ids, self._lengths = np.linspace(2047, 1, count).astype(int), np.zeros(count, int)
        spec, memory = sizes.spec(dtype, defers_updates), open_backend(torch.device(device))
        self._want = [[torch.zeros(shape, device=device) for shape in spec.shapes[:2]] for _ in range(count)]

        geometry = fit_geometry(memory, Geometry((CacheSpec(1, 16, 4), spec, spec), 2048, 16, 0), min_slots=2048)
        self._mapper, page, size = Mapper(memory, geometry), geometry.page_bytes, geometry.state_bytes
        maps = [Map(1, req_id, at, at + page) for req_id in self.req_ids.tolist() for at in range(0, size, page)]
        self._mapper.prepare(Plan(0, pool_bytes=count * size)).held()
        self._mapper.prepare(Plan(1, maps, pool_bytes=count * size)).held()
        for req_id in self.req_ids:
            self._mapper.state_view(req_id).fill_(255)
        _, (conv_states, *states), self._next_layer = self._mapper.tensors(torch.float32)
        self.tensors = conv_states.view(dtype), *states

    def close(self):
        self._mapper.close()

    def next_batch(self, counts):
        """`counts` has the tokens of some requests, by their index. The prefills must come first."""
        indices, counts = list(counts), np.array(list(counts.values()))
        starts = self._lengths[indices]
        self._lengths[indices] += counts
        return Batch(self.req_ids[indices], starts, counts, np.zeros(counts.sum(), int), int((counts == 1).sum()))

    def check(self, batch, x, out):
        """Call it once for each batch, after the layer has run."""
        ends = np.cumsum(batch.counts)
        for req_id, start, count, end in zip(batch.req_ids, batch.starts, batch.counts, ends, strict=True):
            what, rows = f"{count} tokens at position {start}, in a step of {batch.counts}", slice(end - count, end)
            conv_state, state = self._want[self.req_ids.tolist().index(req_id)]
            want = reference.gated_delta(*(each[rows] for each in x), self.weights, conv_state, state)
            got_conv_state, *got_state = (tensor[req_id].float() for tensor in self.tensors)
            assert torch.equal(got_conv_state, conv_state), f"the convolution's state after {what}"
            assert_rows_near(out[rows], want, self.dtype, f"the outputs of {what}")
            assert_rows_near(with_updates(*got_state), state, self.dtype, f"the heads' states after {what}")
            assert self._next_layer[0][req_id].view(self.dtype).isnan().all(), f"the next layer's state after {what}"
        assert not out[ends[-1] :].any(), "the padding's outputs"
