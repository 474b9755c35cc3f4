"""Counts the mapping calls of a workload at a real model's sizes, and models how long the GPU would wait for them.

Usage: python -m benchmarks.mapping_stalls [--models NAME ...] [--workloads NAME ...] [--pool-gib G]

It needs no GPU. The scheduler, the ledger, the mapper and the pool are the real ones, and the device is a clock that
each call and each step advances. It prints one JSON line for each model and workload.
"""

import argparse
import json
import random
from array import array
from collections import Counter, deque
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import torch

from vattn import SamplingParams
from vattn.bench import workloads
from vattn.kvmem.backends.base import Mark
from vattn.kvmem.geometry import Geometry
from vattn.kvmem.ledger import Ledger
from vattn.kvmem.mapper import Mapper
from vattn.kvmem.plan import Map, Unmap
from vattn.kvmem.spec import CacheSpec, LayerSpec
from vattn.protos.worker_pb2 import StepResult
from vattn.runtime.scheduling.request import Request
from vattn.runtime.scheduling.scheduler import ScheduledStep, Scheduler, SchedulerLimits
from vattn.workers.spec.cache_spec import state_spec

CALL_SECONDS = {"map": 110e-6, "unmap": 130e-6, "create": 50e-6, "release": 85e-6}  # as on a host with an H200
LIMITS = SchedulerLimits(max_num_seqs=1024, max_num_batched_tokens=8192, vocab_size=100_000)
POOL_GIB = 80


class Model(NamedTuple):
    specs: tuple[LayerSpec, ...]
    step_seconds: float  # roughly what a decoding step takes on an H200
    token_seconds: float  # and what each token adds to that


_STATE = state_spec(4, 10240, 48, 128, 128, "bfloat16", on_gpu=True)
MODELS = {
    "gemma-4-26b-a4b": Model((*[CacheSpec(8, 256, 2, 1024)] * 5, CacheSpec(2, 512, 2)) * 5, 11e-3, 15e-6),
    "gpt-oss-20b": Model((CacheSpec(8, 64, 2, 128), CacheSpec(8, 64, 2)) * 12, 5e-3, 15e-6),
    "qwen3.5-27b": Model((_STATE, _STATE, _STATE, CacheSpec(4, 256, 2)) * 16, 19e-3, 85e-6),
    "llama-3.1-8b": Model((CacheSpec(8, 128, 2),) * 32, 5.5e-3, 26e-6),
}


@dataclass
class _StepEnd:
    backend: "ClockBackend"
    time: float

    def synchronize(self) -> None:
        self.backend.thread_time = max(self.backend.thread_time, self.time)

    def elapsed_time(self, later: Mark, /) -> float:
        return 0.0


class ClockBackend:
    """A device without memory. Its calls are counted, and advance the clock of the mapper's thread."""

    device, granularity, address_bytes, max_mappings = torch.device("meta"), 2 << 20, 2**62, 2**62

    def __init__(self) -> None:
        self.thread_time = self.device_time = 0.0  # when each will have done all that it was given
        self.calls: Counter[str] = Counter()
        self._handles = count()

    def memory(self) -> tuple[int, int]:
        return 2**62, 2**62

    def reserve(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def create(self, size: int) -> int:
        self._count("create")
        return next(self._handles)

    def release(self, handle: int, size: int) -> None:
        self._count("release")

    def map(self, address: int, size: int, handle: int) -> None:
        self._count("map")

    def unmap(self, address: int, size: int) -> None:
        self._count("unmap")

    def mark(self) -> Mark:
        return _StepEnd(self, self.device_time)

    def close(self) -> None:
        pass

    def _count(self, call: str) -> None:
        self.calls[call] += 1
        self.thread_time += CALL_SECONDS[call]


class _ClockMapper(Mapper):
    """Notes the calls for each `plan.now`, which its step waits for, and when the last of them ends."""

    backend: ClockBackend

    def __init__(self, geometry: Geometry) -> None:
        super().__init__(ClockBackend(), geometry, background=False)
        self.awaited_calls: Counter[str] = Counter()
        self.ready_time = 0.0

    def _run(self, calls: list[Map | Unmap], fences: list[tuple[int, Mark]], pool_bytes: int | None = None) -> int:
        before = self.backend.calls.copy()
        size = super()._run(calls, fences, pool_bytes)
        if pool_bytes is None:
            self.awaited_calls += self.backend.calls - before
            self.ready_time = self.backend.thread_time
        return size


class ModelledEngine:
    """Keeps two steps in flight, as the engine's loop does."""

    def __init__(self, model: Model, pool_bytes: int = POOL_GIB << 30) -> None:
        geometry = Geometry(model.specs, 2048, 32768, 2 << 20, tile=32, step_tokens=LIMITS.max_num_batched_tokens)
        self._scheduler = Scheduler(Ledger(geometry.aligned(), pool_bytes), LIMITS)
        self._model, self._mapper, self._chance = model, _ClockMapper(geometry.aligned()), random.Random(0)
        self._in_flight: deque[tuple[ScheduledStep, int, float]] = deque()  # with the pool's size and the step's end
        self._time = self._stalled_seconds = 0.0
        self._peak_pool_bytes = 0

    def run(self, name: str, in_lockstep: bool = True) -> dict[str, float]:
        """Runs a workload. Unless `in_lockstep`, a conversation's turn follows its last after a random pause."""
        results = workloads.tool_results(name, LIMITS.vocab_size)
        due = [(0.0, nth, 0, *row) for nth, row in enumerate(workloads.built_in(name, LIMITS.vocab_size))]
        running: dict[Request, tuple[int, int, int]] = {}
        while due or running or self._in_flight:
            if due and not (running or self._in_flight):
                self._time = max(self._time, min(due)[0])
            if not (in_lockstep and running):
                for _, nth, turn, prompt, length in (each for each in due if each[0] <= self._time):
                    request = Request(array("I", prompt), SamplingParams(), length, 0, frozenset())
                    running[request] = nth, turn, length
                    self._scheduler.add(request)
                due = [each for each in due if each[0] > self._time]
            for request in self._advance():
                if request.finish_reason and request in running:
                    nth, turn, length = running.pop(request)
                    if turn < len(results):
                        time = self._time + (0 if in_lockstep else random.Random(f"{nth} {turn}").expovariate(1))
                        due.append((time, nth, turn + 1, [*request.tokens, *results[turn][nth]], length))
        stats, mapper = self._scheduler.stats, self._mapper
        figures = {
            "seconds": round(self._time, 3),
            "stalled_seconds": round(self._stalled_seconds, 3),
            "awaited_calls": mapper.awaited_calls.total(),
            "calls": mapper.backend.calls.total(),
            **mapper.backend.calls,
            "cached_tokens": stats.cached_tokens,
            "mean_unused_share": round(stats.unused_share_total / stats.steps, 4),
            "peak_running_mib": stats.peak_running_bytes >> 20,
            "peak_pool_mib": self._peak_pool_bytes >> 20,
        }
        mapper.close()
        return figures

    def _advance(self) -> list[Request]:
        """Sends steps until two are in flight, and records the older. Returns its requests."""
        while len(self._in_flight) < 2 and (scheduled := self._scheduler.schedule()):
            self._send(scheduled)
        if not self._in_flight:
            return []
        scheduled, pool_bytes, end = self._in_flight.popleft()
        self._time, counts = max(self._time, end), scheduled.max_new_tokens
        token_ids = self._chance.choices(range(LIMITS.vocab_size), k=sum(counts))
        self._scheduler.record(scheduled, StepResult(counts=counts, token_ids=token_ids, pool_bytes=pool_bytes))
        return scheduled.requests

    def _send(self, scheduled: ScheduledStep) -> None:
        mapper, backend, tokens = self._mapper, self._mapper.backend, sum(scheduled.step.counts)
        mapper.ready_time = backend.thread_time = max(backend.thread_time, self._time)
        pool_bytes = mapper.prepare(scheduled.plan).held()
        self._peak_pool_bytes = max(self._peak_pool_bytes, pool_bytes)
        if tokens:
            start = max(backend.device_time, self._time)
            self._stalled_seconds += max(mapper.ready_time - start, 0)
            seconds = self._model.step_seconds + tokens * self._model.token_seconds
            backend.device_time = max(start, mapper.ready_time) + seconds
        self._in_flight.append((scheduled, pool_bytes, max(backend.device_time, backend.thread_time)))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--workloads", nargs="+", choices=workloads.NAMES, default=["agent", "mixed"])
    parser.add_argument("--pool-gib", type=int, default=POOL_GIB)
    parser.add_argument("--pauses", action="store_true", help="each conversation pauses for about 1 s between turns")
    options = parser.parse_args(arguments)
    for model in options.models:
        for name in options.workloads:
            figures = ModelledEngine(MODELS[model], options.pool_gib << 30).run(name, not options.pauses)
            print(json.dumps({"model": model, "workload": name, **figures}), flush=True)


if __name__ == "__main__":
    main()
