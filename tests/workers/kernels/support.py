"""Inputs and comparisons for the kernels' tests, on a GPU or in Triton's interpreter."""

import os
from dataclasses import replace

import numpy as np
import torch

from vattn.kvmem import KVCache
from vattn.workers.attention import Spans
from vattn.workers.attention.sdpa import TorchSdpa
from vattn.workers.kernels.fp8 import FP8, Fp8Weight

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
HALF = torch.float16 if INTERPRETED else torch.bfloat16  # the interpreter has no bfloat16


def randn(*shape, dtype):
    return torch.randn(shape, device=DEVICE).to(dtype)


def ints(values):
    return torch.tensor(list(values), dtype=torch.int32, device=DEVICE)


def random_weight(*shape, group_size=0):
    scales = torch.rand(*shape[:-2], -(-shape[-1] // group_size) if group_size else 1, shape[-2], device=DEVICE)
    return Fp8Weight(
        (40 * randn(*shape, dtype=torch.float32)).to(FP8), (scales + 0.1) / 25 / shape[-1] ** 0.5, group_size
    )


def assert_near(got, want):
    """Row by row, so that one wrong row among many shows."""
    error = (got.float() - want.float()).flatten(1).norm(dim=1) / want.float().flatten(1).norm(dim=1)
    assert error.max() < (2e-5 if got.dtype == torch.float32 else 1e-2)


def decode_shape(heads, kv_heads):
    """The heads, the KV heads and the SMs to test decoding with. The interpreter is slow, so it gets fewer of each."""
    if not INTERPRETED:
        return heads, kv_heads, 132
    fewer = min(kv_heads, 2)
    return heads // kv_heads * fewer, fewer, 3 * fewer


def filled_cache(lengths, kv_heads, dim, dtype, layout="interleaved", tile=1):
    """Past each request's last token comes NaN, and then nothing. The reqIds are far apart and out of order."""
    shape = {"layers": 8, "kv_heads": kv_heads, "head_dim": dim, "max_requests": 64, "max_tokens": 8192}
    switches = {"background_mapping": False, "eager_allocation": False}
    cache = KVCache(**shape, dtype=dtype, device=DEVICE, layout=layout, tile=tile, **switches)
    req_ids = [cache.take() for _ in range(64)][::-5][: len(lengths)]
    cache.step(dict(zip(req_ids, lengths, strict=True)))
    for plane in (cache.keys[1], cache.values[1]):
        for req_id, length in zip(req_ids, lengths, strict=True):
            plane[req_id, : -(-length // tile) * tile] = torch.nan
            plane[req_id, :length] = randn(length, kv_heads, dim, dtype=dtype)
    return cache, req_ids


def spans_of(req_ids, counts, lengths, slot_tokens):
    starts, rows = [0, *np.cumsum(counts).tolist()], [req_id * slot_tokens for req_id in req_ids]
    on_device = ints(starts), ints([*rows, rows[-1] + lengths[-1]]), ints(lengths)
    return Spans(req_ids, starts, lengths, max(counts), max(lengths), *on_device)


def exact_attention(q, keys, values, spans):
    """Only the spans' own slots are copied to float32, since all of the cache's would take gigabytes."""
    slots = list(dict.fromkeys(spans.req_ids))
    dense = [torch.zeros(len(slots), spans.max_length, *each.shape[2:], device=DEVICE) for each in (keys, values)]
    places = [slots.index(req_id) for req_id in spans.req_ids]
    for place, req_id, length in zip(places, spans.req_ids, spans.lengths, strict=True):
        dense[0][place, :length], dense[1][place, :length] = keys[req_id, :length], values[req_id, :length]
    return TorchSdpa().attend(q.float(), *dense, replace(spans, req_ids=places))
