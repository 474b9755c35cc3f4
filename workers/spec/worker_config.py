"""What a worker is told at its start, and what it answers."""

from dataclasses import dataclass, field

from vattn.kvmem.geometry import Geometry
from vattn.workers.spec.model_config import ModelConfig
from vattn.workers.spec.speculation.config import Speculation
from vattn.workers.spec.weights.manifest import WeightManifest

HOST_BLOCK_TOKENS = 64  # the cache is offloaded to host memory in blocks of this many tokens
KV_STREAM_KEY_BYTES = 32  # see KvTransfers in worker.proto
# Without --gpu-memory-utilization, a worker may take this share of its GPU. An engine's only worker may take all but
# these bytes, if that is more.
DEFAULT_GPU_SHARE, SPARE_GPU_BYTES = 0.92, 3 << 30


@dataclass(frozen=True)
class WorkerConfig:
    """The engine's settings of the same names. Each "auto" is resolved, but kv_cache_dtype's, which means `dtype`."""

    model: ModelConfig
    device: str
    dtype: str
    quantization: str | None
    load_format: str
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_cache_dtype: str
    kv_cache_memory: int | None
    gpu_memory_utilization: float | None
    kv_offloading_size: int | None
    kv_layout: str
    page_size: int | None
    background_mapping: bool
    attention_backend: str
    enforce_eager: bool
    hopper_kernels: bool = True
    pipeline_parallel_size: int = 1
    enable_expert_parallel: bool = False
    disable_custom_all_reduce: bool = False
    speculative_config: Speculation | None = None
    seed: int | None = None
    logprobs_mode: str = "raw_logprobs"
    enable_lora: bool = False
    max_loras: int = 0
    max_lora_rank: int = 0
    is_replacement: bool = False  # No setting: requests wait for this worker, so it warms up only as far as it must.


@dataclass(frozen=True)
class WorkerInfo:
    geometry: Geometry
    ceiling: int  # bytes that its pool may reach
    max_mappings: int
    decode_tile: int  # like geometry.tile, for a request that computes one token
    host_blocks: int = 0  # blocks of host memory that it has for offloading
    weight_bytes: int = 0
    weights: WeightManifest = field(default_factory=WeightManifest)
    is_successor: bool = False  # It has mapped the weights of the worker before it, and can map its cache.
    start_seconds: dict[str, float] = field(default_factory=dict)  # by the phases of its start
    prefills_in_graphs: bool = False  # whether a small step with a prompt's chunk runs as a CUDA graph
