"""What each layer of a model keeps in the cache, on one rank."""

from vattn.kvmem.spec import CacheSpec
from vattn.workers.spec.worker_config import WorkerConfig

ELEMENT_BYTES = {"fp8": 1, "bfloat16": 2, "float16": 2, "float32": 4}


def cache_specs(config: WorkerConfig, ranks: int) -> tuple[CacheSpec, ...]:
    """One spec a layer. A window that no request is long enough to fill counts as none."""
    model = config.model
    kv_heads = max(model.kv_heads // ranks, 1)  # with more ranks than KV heads, several ranks hold each
    element_bytes = ELEMENT_BYTES[config.dtype if config.kv_cache_dtype == "auto" else config.kv_cache_dtype]
    return tuple(
        CacheSpec(kv_heads, model.head_dim, element_bytes, window if window and window < config.max_model_len else None)
        for window in model.windows
    )
