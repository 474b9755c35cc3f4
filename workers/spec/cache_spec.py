"""What each layer of a model keeps in the cache, on one rank."""

from dataclasses import replace

from vattn.kvmem.spec import CacheSpec, LatentSpec, LayerSpec, StateSpec
from vattn.workers.spec.pipeline.stages import StageLayout, common_layout
from vattn.workers.spec.worker_config import WorkerConfig

ELEMENT_BYTES = {"fp8": 1, "bfloat16": 2, "float16": 2, "float32": 4}
DEFERRED_TOKENS, DEFERRED_SCALARS = 3, 4  # see workers/recurrent/deferred_updates.py


def state_spec(
    conv_width: int, channels: int, heads: int, k_dim: int, v_dim: int, dtype: str, on_gpu: bool
) -> StateSpec:
    """Gated DeltaNet's: the convolution's last inputs, each head's matrix, and on a GPU its deferred updates."""
    shapes: list[tuple[int, ...]] = [(conv_width - 1, channels), (heads, k_dim, v_dim)]
    shapes += [(heads, DEFERRED_TOKENS, k_dim + v_dim + DEFERRED_SCALARS)] * on_gpu
    return StateSpec(tuple(shapes), (ELEMENT_BYTES[dtype], *[ELEMENT_BYTES["float32"]] * (len(shapes) - 1)))


def cache_specs(config: WorkerConfig, ranks: int) -> tuple[LayerSpec, ...]:
    """What a worker's cache is laid out for: its layers, or with pipeline stages, the places that all stages have."""
    return _layout(config, ranks).specs


def cache_places(config: WorkerConfig, ranks: int) -> tuple[int, ...]:
    """For each of `layer_specs`, its index in `cache_specs`."""
    return _layout(config, ranks).places


def _layout(config: WorkerConfig, ranks: int) -> StageLayout:
    specs, layers = layer_specs(config, ranks), config.model.cached_layers
    if config.pipeline_parallel_size == 1:
        return StageLayout(specs, tuple(range(len(specs))))
    return common_layout(specs[:layers], config.pipeline_parallel_size, specs[layers:])


def layer_specs(config: WorkerConfig, ranks: int) -> tuple[LayerSpec, ...]:
    """One spec for each layer that has a cache: the model's, then any drafter's.

    A window that no request can fill counts as none, unless the layers that have one treat images differently.
    """
    model, vision = config.model, config.model.vision
    keeps_windows = vision and vision.is_bidirectional and not vision.is_bidirectional_with(window=None)
    element_bytes = ELEMENT_BYTES[config.dtype if config.kv_cache_dtype == "auto" else config.kv_cache_dtype]
    specs: list[LayerSpec] = []
    for layer, window in enumerate(model.windows[: model.cached_layers]):
        shape = model.at_layer(layer)
        window = window if window and (window < config.max_model_len or keeps_windows) else None
        if latent := model.latent:
            specs.append(LatentSpec(1, shape.head_dim + latent.kv_rank, element_bytes, window, shape.head_dim))
        else:  # with more ranks than KV heads, several ranks hold each
            specs.append(CacheSpec(max(shape.kv_heads // ranks, 1), shape.head_dim, element_bytes, window))
    if delta := model.delta:
        sizes = (
            delta.conv_width,
            delta.conv_channels // ranks,
            delta.value_heads // ranks,
            delta.key_dim,
            delta.value_dim,
        )
        for layer in delta.layers:
            specs[layer] = state_spec(*sizes, config.dtype, on_gpu=config.device != "cpu")
    if config.speculative_config and (drafter := config.speculative_config.model):
        specs += layer_specs(replace(config, model=drafter, speculative_config=None), ranks)
    return tuple(specs)
