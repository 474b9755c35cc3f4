"""Works out the budgets for weights, on each device and in host memory, before any model is loaded."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import torch

from vattn.kvmem import arena
from vattn.kvmem.backends.devices import open_backend
from vattn.kvmem.geometry import round_up
from vattn.kvmem.sizes import format_size
from vattn.runtime.config import EngineConfig
from vattn.runtime.errors import ConfigError
from vattn.runtime.multimodel.estimates import cache_sizes, weight_bytes
from vattn.runtime.multimodel.settings import SharingSettings, gpus_of
from vattn.workers.spec.worker_config import DEFAULT_GPU_SHARE, WorkerConfig

log = logging.getLogger(__name__)

WORKER_BYTES = 3 << 29  # Allowed for each worker's CUDA context and graphs, which stay on the GPU while it sleeps.
MIN_CACHE_SHARE = 0.2  # Of a GPU. By default, weights leave at least this much to the caches and the activations.
HOST_SHARE = 0.5  # Of the RAM, for sleeping models' weights by default.


class Footprint(NamedTuple):
    """The memory that a model takes. The bytes are one worker's."""

    name: str
    devices: frozenset[str]
    workers: int
    worker_weight_bytes: int
    longest_request_bytes: int
    gpu_share: float

    @property
    def workers_per_device(self) -> int:
        return self.workers // len(self.devices)

    @property
    def weight_bytes(self) -> int:
        """On each of its devices."""
        return self.worker_weight_bytes * self.workers_per_device

    @property
    def copy_bytes(self) -> int:
        return self.worker_weight_bytes * self.workers


def footprint_of(name: str, config: EngineConfig, worker: WorkerConfig) -> Footprint:
    """It is an estimate, made from the model's config."""
    devices = ["cpu"] if worker.device == "cpu" else [f"cuda:{number}" for number in gpus_of(config)]
    weights, _ = weight_bytes(worker, config.workers_per_engine)
    if worker.device != "cpu":
        weights = round_up(weights, arena.PAGE)
    longest = cache_sizes(worker, config.tensor_parallel_size).longest_request
    longest = min(longest, worker.kv_cache_memory or longest)
    share = config.gpu_memory_utilization or DEFAULT_GPU_SHARE
    return Footprint(name, frozenset(devices), config.num_workers, weights, longest, share)


def awake_budgets(footprints: Sequence[Footprint], settings: SharingSettings) -> dict[str, int]:
    """The most bytes of awake weights, by device. There is no default for a CPU, or for a GPU that is not there."""
    budgets, given = {}, settings.max_awake_weights
    for each in footprints:
        check_fits_budget(each, settings)
    for device in sorted({device for each in footprints for device in each.devices}):
        total = _gpu_bytes(device)
        default = default_gpu_budget([each for each in footprints if device in each.devices], total) if total else None
        if given and default is not None and int(given) > default:
            log.warning(
                "--max-awake-weights is above its default of %s for %s. Beside that many weights, a long request may "
                "wait for memory until another model sleeps.",
                format_size(default),
                device,
            )
        if (budget := given or default) is not None:
            budgets[device] = int(budget)
    return budgets


def default_gpu_budget(footprints: Sequence[Footprint], total_bytes: int) -> int:
    """What leaves room for any model's longest request, which would otherwise wait for ever beside idle weights."""
    usable = min(each.gpu_share for each in footprints) * total_bytes
    workers = WORKER_BYTES * sum(each.workers_per_device for each in footprints)
    longest = max(each.longest_request_bytes * each.workers_per_device for each in footprints)
    budget = int(usable - workers - max(longest, MIN_CACHE_SHARE * total_bytes))
    return max(budget, *(each.weight_bytes for each in footprints))


def check_fits_budget(footprint: Footprint, settings: SharingSettings) -> None:
    if (budget := settings.max_awake_weights) and footprint.weight_bytes > int(budget):
        raise ConfigError(
            f"The weights of {footprint.name} take {format_size(footprint.weight_bytes)}, and --max-awake-weights is "
            f"{format_size(int(budget))}. Raise it, or quantise the model or split it over more GPUs."
        )


def host_budget(settings: SharingSettings) -> int:
    if settings.max_host_weights is not None:
        return int(settings.max_host_weights)
    return int(HOST_SHARE * open_backend(torch.device("cpu")).memory()[1])


def _gpu_bytes(device: str) -> int | None:
    """Reading a GPU's properties creates no CUDA context, so the driver takes none of its memory."""
    if device == "cpu" or (index := torch.device(device).index) >= torch.cuda.device_count():
        return None
    return int(torch.cuda.get_device_properties(index).total_memory)
