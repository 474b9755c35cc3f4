"""Sets up a worker's KV cache from its layers' cache specs: the layout, the attention over it, and its ceiling."""

import math
from collections.abc import Sequence

import torch

from vattn.kvmem.backends.base import Backend
from vattn.kvmem.backends.devices import fit_geometry
from vattn.kvmem.geometry import Geometry
from vattn.kvmem.mapper import Mapper
from vattn.kvmem.sizes import format_size
from vattn.kvmem.spec import CacheSpec, LatentSpec, LayerSpec
from vattn.workers.attention.backend import AttentionBackend
from vattn.workers.attention.choice import choose_backend
from vattn.workers.attention.dequantizing import for_fp8_cache
from vattn.workers.attention.expansion import Expansion, expanded_dim
from vattn.workers.attention.group import AttentionGroup
from vattn.workers.attention.step import Attention, AttentionLayer
from vattn.workers.kernels.dispatch import kernels_for
from vattn.workers.kernels.fp8 import FP8
from vattn.workers.layers.rope import rope_tables
from vattn.workers.recurrent.layer import RecurrentLayer
from vattn.workers.shard import Shard
from vattn.workers.spec.errors import ConfigError
from vattn.workers.spec.worker_config import DEFAULT_GPU_SHARE, SPARE_GPU_BYTES, WorkerConfig

MIN_SLOTS = 2048  # wanted, if the addresses allow: they cost nothing, and idle slots are the prefix cache
CPU_SHARE = 0.25  # of the host's memory, for the cache

Backends = dict[int, AttentionBackend]  # by head_dim


def choose_backends(config: WorkerConfig, specs: tuple[LayerSpec, ...], device: torch.device) -> Backends:
    backends, dtype = {}, getattr(torch, config.dtype)
    drafter = config.speculative_config and config.speculative_config.model  # it shares the model's back ends
    adjusts_scores = config.model.adjusts_scores or bool(drafter and drafter.adjusts_scores)
    kv_specs = [spec for spec in specs if isinstance(spec, CacheSpec)]
    for head_dim in dict.fromkeys(spec.head_dim for spec in kv_specs):
        alike = [spec for spec in kv_specs if spec.head_dim == head_dim]
        windows, rope_dim = [spec.window for spec in alike], max(map(_rope_dim, alike))
        needs = any(windows), adjusts_scores, rope_dim
        backend = choose_backend(config.attention_backend, device, dtype, head_dim - rope_dim, *needs)
        if config.kv_cache_dtype == "fp8":
            backend = for_fp8_cache(backend, config, device, head_dim, windows)
        backends[head_dim] = backend
    return backends


def _rope_dim(spec: CacheSpec) -> int:
    return spec.rope_dim if isinstance(spec, LatentSpec) else 0


def cache_geometry(config: WorkerConfig, specs: tuple[LayerSpec, ...], backends: Backends, memory: Backend) -> Geometry:
    wanted = Geometry(
        specs,
        slots=max(MIN_SLOTS, 2 * config.max_num_seqs),
        max_tokens=config.max_model_len,
        page_bytes=config.page_size or 0,
        interleaved=config.kv_layout == "interleaved",
        tile=math.lcm(*(backend.tile for backend in backends.values())),
        step_tokens=config.max_num_batched_tokens,
        side_slots=config.max_loras if config.enable_lora else 0,
    )
    try:
        return fit_geometry(memory, wanted, min_slots=2)
    except ValueError as error:
        raise ConfigError(f"{error} See --page-size and --max-model-len.") from error


def build_attention(
    config: WorkerConfig, shard: Shard, backends: Backends, mapper: Mapper, places: Sequence[int] = ()
) -> Attention:
    """For the layers of `config.model`, which are the cache's first ones, or else the first of `places`."""
    geometry, device, dtype = mapper.geometry, mapper.backend.device, getattr(torch, config.dtype)
    tensors = mapper.tensors(FP8 if config.kv_cache_dtype == "fp8" else dtype)
    adjusts_scores = config.model.adjusts_scores
    own = places[: config.model.cached_layers] or range(config.model.cached_layers)
    kv_groups, groups = [group for group in geometry.kv_groups if any(n in own for n in group.layers)], []
    for group in kv_groups:
        if rope_dim := _rope_dim(group.spec):
            for layer in group.layers:
                tensors[layer].append(tensors[layer][0][..., rope_dim:])  # the values
        decode = None
        if device.type == "cuda":
            from vattn.workers.attention.decode import SplitKvDecode  # late, since it loads Triton

            num_sms = torch.cuda.get_device_properties(device).multi_processor_count
            heads, keys = config.model.heads // shard.size, tensors[group.layers[0]][0]
            decode = SplitKvDecode(heads, dtype, keys, num_sms, adjusts_scores, rope_dim)
        backend = backends[group.spec.head_dim]
        expansion = _expansion(config, shard, backend, device) if rope_dim else None
        groups.append(AttentionGroup(group.window, geometry.max_tokens, backend, decode, adjusts_scores, expansion))
    group_of = {layer: index for index, group in enumerate(kv_groups) for layer in group.layers}
    ropes = rope_tables(config.model, config.max_model_len, device)
    layers = [
        AttentionLayer(tensors[n][0], tensors[n][1], ropes[layer], group_of[n])
        if n in group_of
        else recurrent_layer(tensors[n][0].view(dtype), *tensors[n][1:])
        for layer, n in enumerate(own)
    ]
    for layer in range(config.model.cached_layers, config.model.layers):
        owner = layers[config.model.cache_owner(layer)]
        assert isinstance(owner, AttentionLayer)
        layers.append(owner._replace(writes=False))
    return Attention(layers, groups, kernels_for(device))


def _expansion(config: WorkerConfig, shard: Shard, absorbed: AttentionBackend, device: torch.device) -> Expansion:
    """Its heads suit more back ends than the absorbed form's do. One that takes a request at a time would be slower."""
    model, backend = config.model, absorbed
    assert model.latent
    if config.attention_backend == "auto":
        dtype, dim = getattr(torch, config.dtype), expanded_dim(model.latent, model.head_dim)
        fastest = choose_backend("auto", device, dtype, dim, sliding=False)
        backend = fastest if fastest.replays else absorbed
    return Expansion(backend, model.latent, model.head_dim, model.heads // shard.size, config.max_model_len)


def recurrent_layer(conv_states: torch.Tensor, states: torch.Tensor, *updates: torch.Tensor) -> RecurrentLayer:
    if states.is_cuda:
        from vattn.workers.recurrent.gpu_layer import GpuRecurrentLayer  # late, since it loads Triton

        return GpuRecurrentLayer(conv_states, states, *updates)
    return RecurrentLayer(conv_states, states)


def _gpu_share(config: WorkerConfig, shard: Shard, total: int) -> float:
    """With several ranks the default leaves more, since NCCL's buffers take an amount that nothing measures."""
    is_alone = shard.size == config.pipeline_parallel_size == 1
    all_but_spare = round(1 - SPARE_GPU_BYTES / total, 3) if is_alone else 0
    return config.gpu_memory_utilization or max(DEFAULT_GPU_SHARE, all_but_spare)


def cache_ceiling(config: WorkerConfig, shard: Shard, memory: Backend, used: int) -> int:
    """The most bytes that the pool may hold, when weights and activations have `used` theirs.

    It does not depend on what other processes hold just now, since the pool takes memory only as it needs it.
    """
    total = memory.memory()[1] // shard.ranks_on_device
    if config.kv_cache_memory is not None:
        return min(config.kv_cache_memory, total - used)
    share = _gpu_share(config, shard, total) if memory.device.type == "cuda" else CPU_SHARE
    if share * total <= used:
        raise ConfigError(
            f"Weights and activations take {format_size(used)}, and --gpu-memory-utilization {share} allows "
            f"{format_size(share * total)}. Raise it or --tensor-parallel-size, or lower --max-num-batched-tokens."
        )
    return int(share * total) - used
