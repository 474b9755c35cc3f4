"""A worker: one device, its slice of the model, and the virtual tensors of its KV heads."""

import contextlib
import functools
import gc
import logging
import sys
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TypeVar

import torch

from vattn.kvmem.arena import Arena
from vattn.kvmem.backends.devices import open_backend, open_exporting_backend
from vattn.kvmem.errors import OutOfMemoryError
from vattn.kvmem.kept.backend import KeptBackend
from vattn.kvmem.kept.keeper import KeeperAddress
from vattn.kvmem.mapper import Mapper, PlanResult
from vattn.kvmem.pool import LowMemoryMonitor
from vattn.kvmem.sizes import format_size
from vattn.protos.worker_pb2 import AdoptCache, Command, ControlResult, Result, Step, WeightUpdate
from vattn.workers.batch import RunningRequests
from vattn.workers.execution.encoder_runner import EncoderRunner, geometry_without_cache
from vattn.workers.execution.kv_cache import Backends, build_attention, cache_ceiling, cache_geometry, choose_backends
from vattn.workers.execution.kv_transfers import RankTransfers
from vattn.workers.execution.loader import LoadOptions, can_capture, load_encoder, load_model
from vattn.workers.execution.offload import Offload
from vattn.workers.execution.runner import Runner
from vattn.workers.execution.vision_runner import VisionRunner
from vattn.workers.execution.warmup import warm_up
from vattn.workers.execution.weight_store import WeightStore
from vattn.workers.kernels.capabilities import HOPPER_KERNELS, has_hopper_kernels
from vattn.workers.kernels.hopper.compiler import load_all_kernels, nvrtc_version
from vattn.workers.lora.adapters import Adapters
from vattn.workers.sampling.masks import read_masks
from vattn.workers.sampling.output import SamplerOutput
from vattn.workers.sampling.pooler import Pooler
from vattn.workers.sampling.precompile import compiling_sampler
from vattn.workers.sampling.sampler import Sampler
from vattn.workers.shard import Shard
from vattn.workers.spec.cache_spec import cache_specs
from vattn.workers.spec.errors import ConfigError
from vattn.workers.spec.plan_messages import read_map, read_plan
from vattn.workers.spec.worker_config import WorkerConfig, WorkerInfo
from vattn.workers.stopwatch import Stopwatch
from vattn.workers.updates.tensors import TensorReader

log = logging.getLogger(__name__)

M = TypeVar("M")
Loader = Callable[[WorkerConfig, Shard, Arena | None, LoadOptions], M]
PendingResult = Callable[[], Result]  # waits for a command that is queued on the device; any thread may call it


class Worker:
    """Create it, launch its commands and close it on one thread."""

    @torch.inference_mode()
    def __init__(self, config: WorkerConfig, shard: Shard, keeper: KeeperAddress | None = None) -> None:
        """With a `keeper`, its pages outlive it, and it takes over those of its predecessor."""
        self._config, self._shard, self._stopwatch = config, shard, Stopwatch()
        self._device = device = open_device(config.device)
        HOPPER_KERNELS.set(config.hopper_kernels)
        if has_hopper_kernels(device):
            nvrtc_version()  # Without a usable NVRTC, the start fails before any weights are read.
        self._parts: tuple[Runner | EncoderRunner, Sampler | Pooler] | None = None
        self._sample_with_masks: Callable[[bytes], PendingResult] | None = None  # of the step that waits for them
        self._on_gpu, specs = device.type == "cuda", cache_specs(config, shard.size)
        backends = choose_backends(config, specs, device)
        self._kept = KeptBackend(open_exporting_backend(device), keeper) if keeper else None
        memory = self._kept or open_backend(device)
        if config.model.encoder:
            geometry = geometry_without_cache(config, memory.granularity)
        else:
            geometry = cache_geometry(config, specs, backends, memory)
        self._weights, self._tensor_reader = WeightStore(memory), TensorReader(device, shard.rank_in_engine)
        self._mapper = Mapper(memory, geometry, background=config.background_mapping)
        self._offload: Offload | None = None
        self.kv_transfers = RankTransfers(self._mapper, shard.rank_in_engine)
        self._adapters: Adapters | None = None
        if self._mapper.side_memory is not None:
            self._adapters = Adapters(config, self._mapper.side_memory, geometry.slots)
        self._activation_bytes = 0  # what torch's allocator gave up for sleep, and takes again on waking
        self._max_activation_bytes = sys.maxsize  # A trainer in this process shares the allocator, and may free more.
        self._memory_monitor = LowMemoryMonitor(memory)
        self._requests = RunningRequests(geometry.slots)
        self._stopwatch.lap("device")
        try:
            if config.model.encoder:
                ceiling = self._start_encoder()
            else:
                with compiling_sampler(config, shard, device):
                    ceiling = self._start_decoder(backends)
            if has_hopper_kernels(device):
                load_all_kernels()
        except BaseException as error:
            self.close()
            if isinstance(error, torch.OutOfMemoryError | OutOfMemoryError):
                raise ConfigError(
                    f"The model does not fit on {device}, which has {format_size(memory.memory()[1])} in all. "
                    "Stop other processes on it, raise --tensor-parallel-size or lower --max-num-batched-tokens."
                ) from error
            raise
        runner = self._parts[0] if self._parts else None
        manifest = replace(self._weights.loaded.manifest, linears=(self._adapters.shapes,) if self._adapters else ())
        self._stopwatch.lap("other")
        self.info = WorkerInfo(
            geometry,
            ceiling,
            memory.max_mappings,
            decode_tile=1 if self._on_gpu else geometry.tile,
            host_blocks=self._offload.blocks if self._offload else 0,
            weight_bytes=self._weights.size,
            weights=manifest,
            is_successor=self._weights.is_inherited,
            start_seconds=dict(self._stopwatch.seconds),
            prefills_in_graphs=isinstance(runner, Runner)
            and bool(runner.graphs)
            and runner.attention.prefills_in_graphs,
        )

    def _start_decoder(self, backends: Backends) -> int:
        """Load the model and warm it up. Returns the cache's ceiling."""
        config, shard, device = self._config, self._shard, self._device
        before = _torch_bytes(device)
        self._parts = parts = self._build_decoder(backends)
        if config.kv_offloading_size:
            self._offload = Offload(self._mapper, config.kv_offloading_size // shard.size)
        used = 0
        if self._on_gpu:
            torch.cuda.empty_cache()
            token_seconds = self._warm_up(*parts)
            if self._offload and self._offload.token_seconds() > token_seconds:
                log.warning("Nothing will be offloaded: this model computes a token faster than it can be fetched.")
                self._close_offload()
            # Torch keeps the blocks of the warm-up's peak, and they are the lasting reserve for activations.
            self._max_activation_bytes = torch.cuda.memory_reserved(device) - before
            used = self._weights.size + self._max_activation_bytes
        if config.model.pooling:  # The warm-up needs the sampler, which is of no use after it.
            self._parts = parts[0], Pooler(config.model, self._mapper.geometry.slots, device)
        return cache_ceiling(config, shard, self._mapper.backend, used)

    def _build_decoder(self, backends: Backends) -> tuple[Runner, Sampler]:
        config, model = self._config, self._load_model(load_model)
        attention = build_attention(config, self._shard, backends, self._mapper)
        use_graphs = self._on_gpu and not config.enforce_eager and can_capture(config, self._shard, model)
        graph_requests = config.max_num_seqs if use_graphs else 0
        if config.model.vision:
            runner: Runner = VisionRunner(config, model, attention, graph_requests)
        else:
            runner = Runner(model, attention, graph_requests, config.max_num_batched_tokens)
        runner.adapters = self._adapters
        return runner, self._build_sampler(runner)

    def _build_sampler(self, runner: Runner) -> Sampler:
        config, kernels = self._config, runner.attention.kernels
        sampler = Sampler(runner.logits, config.model.vocab_size, kernels, runner.last_tokens, config.logprobs_mode)
        if not config.model.runs_on_transformers:  # there the head may be code that no graph can capture
            sampler.graphs = runner.graphs
        return sampler

    def _warm_up(self, runner: Runner, sampler: Sampler | None) -> float:
        if self._adapters:  # Steps with adapters have other kernels, and graphs of their own.
            self._adapters.start_warm_up()
            warm_up(self._config, self._mapper, runner, sampler, self._stopwatch)
            self._adapters.in_step = False
        return warm_up(self._config, self._mapper, runner, sampler, self._stopwatch)

    def _start_encoder(self) -> int:
        """The same for an encoder, which has no cache."""
        model, runner = self._config.model, EncoderRunner(self._load_model(load_encoder), self._device)
        head = runner.score if model.pooling and model.pooling.is_cross_encoder else None
        self._parts = runner, Pooler(model, self._mapper.geometry.slots, self._device, head)
        if self._on_gpu:
            runner.warm_up(self._config)
        return 0

    def is_quick(self, command: Command) -> bool:
        """Whether it is a step that only decodes, in a CUDA graph, and waits for nothing. Any thread may ask."""
        runner, step = self._parts[0] if self._parts else None, command.step
        if not (isinstance(runner, Runner) and runner.graphs):
            return False
        if step.admitted or step.masked or step.memory.now or step.saves or step.restores:
            return False
        if step.HasField("kv_transfers") or step.HasField("adapter_load"):
            return False
        counts = step.counts[:]
        return 0 < len(counts) == sum(counts) <= runner.graphs.shapes.max_requests

    @torch.inference_mode()
    def launch(self, command: Command) -> PendingResult | None:
        """Queue a command on the device. A step that waits for masks returns None, and the masks return its result."""
        match command.WhichOneof("kind"):
            case "step":
                self._weights.renew_checksum()
                self.kv_transfers.start_step(command.step)
                return self._launch_step(command.step)
            case "masks":
                assert self._sample_with_masks, "no step waits for masks"
                sample, self._sample_with_masks = self._sample_with_masks, None
                return sample(command.masks.bits)
            case "sleep":
                return self._control_result(self._sleep(command.sleep.keep_weights))
            case "wake_up":
                return self._control_result(self._wake_up(set(command.wake_up.skipped)))
            case "update":
                return self._control_result(self._update(command.update))
            case "adopt_cache":
                self._adopt_cache(command.adopt_cache)
                return self._control_result("")
        raise ValueError("The command is empty.")

    def _launch_step(self, step: Step) -> PendingResult | None:
        assert self._parts, "the worker is closed"
        runner, sampler = self._parts
        batch, order = self._requests.advance(step)
        sampler.update(step)
        if isinstance(runner, VisionRunner):
            runner.update(step)
        plan_result, output = self._mapper.prepare(read_plan(step.memory)), SamplerOutput(order)
        if self._adapters:
            self._adapters.start_step(step, batch)
        with self._offload.around(step) if self._offload else contextlib.nullcontext():
            if len(order):
                hidden = runner.run(batch, sampler.needs_every_token)
                if not step.masked:
                    sampler.sample(hidden, batch, self._requests, output)
        if not step.masked:
            return self._step_result(plan_result, output)

        def sample(masks: bytes) -> PendingResult:
            assert isinstance(sampler, Sampler)
            sampler.masks = read_masks(step, masks)
            sampler.sample(hidden, batch, self._requests, output)
            return self._step_result(plan_result, output)

        self._sample_with_masks = sample
        return None

    def _step_result(self, plan_result: PlanResult, output: SamplerOutput) -> PendingResult:
        self.kv_transfers.finish_step()
        done = self._mapper.mark_step_end()

        def wait() -> Result:
            done.synchronize()
            result = Result()
            step = result.step
            step.pool_bytes, step.stalled_seconds = plan_result.held(), plan_result.stalled_seconds()
            step.memory_low = self._memory_monitor.is_low()
            self.kv_transfers.write_progress(step)
            if self._shard.rank == 0:  # every rank samples the same tokens
                output.write(step)
            return result

        return wait

    def _control_result(self, error: str) -> PendingResult:
        self._mapper.backend.mark().synchronize()
        if self._kept:
            self._kept.sync()
        return lambda: Result(control=ControlResult(error=error))

    def close(self) -> None:
        self._parts = self._sample_with_masks = self._adapters = None
        self._tensor_reader.close()
        self.kv_transfers.close()
        self._close_offload()
        self._weights.drop()
        self._weights.arena = None
        gc.collect()  # the runner and its graphs refer to each other
        self._mapper.close()

    def _close_offload(self) -> None:
        if self._offload:
            self._offload.close()
            self._offload = None

    def _load_model(self, load: Loader[M], skipped: Collection[str] = ()) -> M:
        adapt = self._adapters.adapt if self._adapters else None
        model = self._weights.load(functools.partial(load, self._config, self._shard), skipped, adapt)
        self._stopwatch.lap("weights")
        return model

    def _drop_model(self) -> None:
        assert self._parts, "the worker is closed"
        self._parts[0].model = None
        if self._adapters:
            self._adapters.linears.clear()
        self._weights.drop()

    def _adopt_cache(self, message: AdoptCache) -> None:
        pages = [read_map(each) for each in message.pages]
        self._mapper.adopt(pages, self._kept.claim if self._kept else lambda address, size: None)
        if self._kept:
            self._kept.drop_unclaimed()

    def _sleep(self, keep_weights: bool) -> str:
        """Returns why it could not."""
        assert self._parts, "the worker is closed"
        if not (keep_weights and self._parts[0].model):
            self._drop_model()
        else:
            try:
                self._weights.move_to_host()
            except (OutOfMemoryError, RuntimeError) as error:
                return f"The weights could not be kept in host memory. {error}"
        if self._on_gpu:
            before = torch.cuda.memory_reserved(self._device)
            freed = before - _torch_bytes(self._device)
            self._activation_bytes = min(max(self._activation_bytes, freed), self._max_activation_bytes)
        return ""

    def _wake_up(self, skipped: Collection[str]) -> str:
        """Returns why it could not. The weights come back at their old addresses, so the graphs stay valid."""
        assert self._parts, "the worker is closed"
        runner = self._parts[0]
        _torch_bytes(self._device)  # Pages cannot come from the blocks that a trainer has left in torch's cache.
        try:
            if runner.model:
                self._weights.return_to_device()
            elif isinstance(runner, EncoderRunner):
                runner.model = self._load_model(load_encoder, skipped)
            else:
                runner.model = self._load_model(load_model, skipped)
            torch.empty(self._activation_bytes, dtype=torch.uint8, device=self._device)  # torch keeps the block
        except (ConfigError, OutOfMemoryError, torch.OutOfMemoryError) as error:
            return f"The weights could not be loaded on {self._device}: {error}"  # the driver then sends a Sleep
        return ""

    def _update(self, message: WeightUpdate) -> str:
        try:
            self._weights.update(self._tensor_reader.read(message))
        except (RuntimeError, ValueError) as error:
            return f"The new weights could not be written on {self._device}: {error}"
        return ""


def open_device(name: str) -> torch.device:
    device = torch.device(name)
    if device.type == "cuda":
        if (device.index or 0) >= torch.cuda.device_count():
            raise ConfigError(f"--device {name} was asked for, but torch sees {torch.cuda.device_count()} GPUs.")
        device = torch.device("cuda", device.index or 0)
        if (capability := torch.cuda.get_device_capability(device)) < (8, 0):
            raise ConfigError(f"{name} has compute capability {capability}; vattn needs 8.0 or more, or --device cpu.")
        torch.cuda.set_device(device)
    return device


def _torch_bytes(device: torch.device) -> int:
    """What torch's allocator holds on a GPU, once it has given back all that it can."""
    if device.type != "cuda":
        return 0
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved(device)
