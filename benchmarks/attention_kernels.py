"""Times a layer's attention on a GPU, beside its floor: `python -m benchmarks.attention_kernels`.

A call is all that lies between a layer's projections: RoPE, the write into the cache, and attention. With latent
attention it includes each head's two matrices. A CUDA graph runs several layers, whose caches are interleaved, and
finds nothing in L2. The floor is the time to read the cache once, or to do the arithmetic if that is longer.
"""

import argparse
import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.experts import BYTES_PER_SECOND, FLOPS
from vattn.workers.attention.backend import Scores
from vattn.workers.attention.choice import choose_backend
from vattn.workers.attention.decode import SplitKvDecode
from vattn.workers.attention.expansion import Expansion, expanded_dim
from vattn.workers.attention.group import AttentionGroup
from vattn.workers.attention.latent import LatentQkv, LatentWeights, Qkv
from vattn.workers.attention.sdpa import attend_one
from vattn.workers.attention.step import Attention, AttentionLayer
from vattn.workers.batch import Batch, SharedPrefix
from vattn.workers.kernels.dispatch import kernels_for
from vattn.workers.spec.model_shape import LatentShape
from vattn.workers.transfer import upload_nested

REPLAYS = 5
BF16 = torch.bfloat16


class Layer(NamedTuple):
    heads: int
    kv_heads: int
    dim: int  # of a value in the cache
    window: int | None = None
    sinks: bool = False
    rope_dim: int = 0
    latent: LatentShape | None = None


class Step(NamedTuple):
    counts: list[int]  # of each request's queries; the prefills come first
    lengths: list[int]
    shared: int = 0  # the tokens of a prefix that the decodes share


LAYERS = {
    "gpt-oss-full": Layer(64, 8, 64, sinks=True),
    "gpt-oss-sliding": Layer(64, 8, 64, 128, sinks=True),
    "gemma-4-full": Layer(16, 2, 512),
    "gemma-4-sliding": Layer(16, 8, 256, 1024),
    "glm-4.7-flash": Layer(20, 1, 512, rope_dim=64, latent=LatentShape(None, 512, 192, 256)),
}
STEPS = {
    "decode-1": Step([1], [390]),
    "decode-24": Step([1] * 24, [*range(690, 714)]),
    "decode-128": Step([1] * 128, [*range(400, 1936, 12)]),
    "decode-shared": Step([1] * 24, [*range(5200, 5440, 10)], 4096),
    "mixed": Step([1100] + [1] * 64, [1100, *range(400, 1936, 24)]),
    "turns": Step([300] * 4, [5300] * 4),
    "prefill-first": Step([8192], [8192]),
    "prefill-second": Step([8192], [16384]),
}


def floor_seconds(layer: Layer, step: Step) -> float:
    """With latent attention, the arithmetic is that of the expanded form, without the expanding."""
    window, shared = layer.window or max(step.lengths), 0 if layer.window else step.shared
    requests = list(zip(step.counts, step.lengths, strict=True))
    tokens = sum(min(length, window + count - 1) for count, length in requests) - shared * (len(requests) - 1)
    pairs = sum(int(np.minimum(length - np.arange(count), window).sum()) for count, length in requests)
    elements, pair_dims = tokens * layer.kv_heads * 2 * layer.dim, 2 * layer.dim
    if latent := layer.latent:
        matrices = latent.plain_dim + latent.value_dim
        elements = tokens * (layer.rope_dim + layer.dim) + layer.heads * matrices * layer.dim
        pair_dims = layer.rope_dim + matrices
    return max(2 * elements / BYTES_PER_SECOND, 2 * pairs * layer.heads * pair_dims / FLOPS)


def _random(*sizes: int) -> Tensor:
    return torch.randn(sizes, dtype=BF16, device="cuda")


class Case:
    """One step of some layers of one kind, on the GPU. RoPE rotates by an angle of zero."""

    def __init__(self, layer: Layer, step: Step) -> None:
        self._layer, self._step, device = layer, step, torch.device("cuda")
        slot_tokens, key_dim = -(-max(step.lengths) // 2048) * 2048, layer.rope_dim + layer.dim
        num_layers = 12 if sum(step.lengths) < 20_000 and max(step.counts) == 1 else 3  # short calls need more
        cache = _random(len(step.counts), slot_tokens, num_layers, 1 if layer.latent else 2, layer.kv_heads, key_dim)
        cache[1:, : step.shared] = cache[0, : step.shared]
        rotated = layer.rope_dim or layer.dim
        rope = (torch.arange(rotated, device=device) < rotated // 2).float().repeat(slot_tokens, 1)
        layers = [AttentionLayer(kv[:, :, 0], kv[:, :, -1, :, layer.rope_dim :], rope, 0) for kv in cache.unbind(2)]

        backend = choose_backend("auto", device, BF16, layer.dim, bool(layer.window), layer.sinks, layer.rope_dim)
        num_sms, expansion = torch.cuda.get_device_properties(device).multi_processor_count, None
        decode = SplitKvDecode(layer.heads, BF16, layers[0].keys, num_sms, layer.sinks, layer.rope_dim)
        if layer.latent:
            expanded = choose_backend("auto", device, BF16, expanded_dim(layer.latent, layer.rope_dim), False)
            expansion = Expansion(expanded, layer.latent, layer.rope_dim, layer.heads, slot_tokens)
        group = AttentionGroup(layer.window, slot_tokens, backend, decode, layer.sinks, expansion)
        attention = Attention(layers, [group], kernels_for(device))

        counts, rows = np.array(step.counts), np.arange(len(step.counts))
        prefixes = [SharedPrefix(step.shared, rows)] if step.shared else []
        batch = Batch(rows, step.lengths - counts, counts, np.zeros(counts.sum(), int), step.counts.count(1), prefixes)
        self._attend = attention.for_step(batch, None, upload_nested(device, attention.plan(batch, None, True)))
        self._scores = Scores(sinks=_random(layer.heads).float()) if layer.sinks else None
        self._inputs = [self._random_input() for _ in layers]

    def _random_input(self) -> Qkv:
        layer, tokens = self._layer, sum(self._step.counts)
        if not (latent := layer.latent):
            return _random(tokens, (layer.heads + 2 * layer.kv_heads) * layer.dim)
        matrices = _random(layer.heads, latent.plain_dim + latent.value_dim, layer.dim) * layer.dim**-0.5
        weights = LatentWeights(*matrices.tensor_split([latent.plain_dim], 1), _random(layer.dim), 1e-6, False, 1.5)
        q = _random(tokens, layer.heads, latent.plain_dim + layer.rope_dim)
        return LatentQkv(q, _random(tokens, layer.dim + layer.rope_dim), weights)

    def error(self) -> float:
        """The largest relative difference from float32, over some queries of some requests."""
        layer, step, qkv, errors = self._layer, self._step, self._inputs[0], []
        q = (qkv.q if isinstance(qkv, LatentQkv) else qkv.unflatten(1, (-1, layer.dim))[:, : layer.heads]).float()
        got, cache, ends = self._attend(0, qkv, self._scores), self._attend.attention.layers[0], np.cumsum(step.counts)
        assert isinstance(cache, AttentionLayer)
        for request in range(0, len(ends), len(ends) // 8 + 1):
            for back in {0, step.counts[request] // 3, step.counts[request] - 1}:
                row, length = ends[request] - 1 - back, step.lengths[request] - back
                query, want = q[row], q.new_empty(1, layer.heads, layer.dim)
                if isinstance(qkv, LatentQkv):
                    plain, rotated = query.tensor_split([-layer.rope_dim], 1)
                    absorbed = torch.einsum("hd,hdr->hr", plain, qkv.weights.to_keys.float())
                    query = torch.cat([rotated, absorbed], 1) * qkv.weights.q_scale
                k, v = (each[request, :length].float() for each in (cache.keys, cache.values))
                attend_one(query[None], k, v, want, layer.window, self._scores or Scores())
                if isinstance(qkv, LatentQkv):
                    want = torch.einsum("hr,hdr->hd", want[0], qkv.weights.to_values.float())
                errors.append((got[row] - want.flatten()).norm() / want.norm())
        return float(torch.stack(errors).max())

    def seconds(self) -> float:
        """For one layer. Call `error` first, which compiles the kernels."""
        graph, larger_than_l2, times = torch.cuda.CUDAGraph(), _random(1 << 27), []
        with torch.cuda.graph(graph):
            for index, qkv in enumerate(self._inputs):
                self._attend(index, qkv, self._scores)
        for _ in range(REPLAYS):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            larger_than_l2.sum()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end))
        return float(statistics.median(times)) / 1e3 / len(self._inputs)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    args = parser.parse_args(argv)
    print(torch.cuda.get_device_name(), flush=True)
    for layer, step in itertools.product(args.layers, args.steps):
        case, floor = Case(LAYERS[layer], STEPS[step]), floor_seconds(LAYERS[layer], STEPS[step])
        if (error := case.error()) < 0.02:
            print(f"{layer:16}{step:15}{case.seconds() * 1e6:8.1f} us, floor {floor * 1e6:.1f}", flush=True)
        else:
            print(f"{layer:16}{step:15} is wrong by {error:.3f}", flush=True)


if __name__ == "__main__":
    main()
