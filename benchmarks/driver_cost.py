"""What a decoding step costs the driver. Prints one JSON line for each case.

The engine, its scheduler and the gRPC streams are the real ones, with Llama-3.1-8B's cache geometry. The workers are
subprocesses that answer each step at once. cpu_ms is the CPU time of all the driver's threads, and wall_ms the time
from one step to the next, which includes the workers' share unless there is a core for each. worker_cpu_ms is the CPU
time of the busiest worker, which shows what relaying costs a rank. round_trip_ms is the least time from sending a step
to having its result, with no other step in flight.
"""

import argparse
import contextlib
import itertools
import json
import secrets
import subprocess
import sys
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil

from vattn import SamplingParams
from vattn.kvmem.geometry import Geometry
from vattn.kvmem.serial import SerialThread
from vattn.protos.worker_pb2 import Command, Result, Step
from vattn.runtime.config import EngineConfig
from vattn.runtime.engine.core import Engine
from vattn.runtime.executors.settings import worker_config
from vattn.runtime.executors.streams import StepStreams
from vattn.runtime.scheduling.request import Request
from vattn.workers.spec.cache_spec import cache_specs
from vattn.workers.spec.model_config import read_model_config
from vattn.workers.spec.worker_config import WorkerInfo
from vattn.workers.transport.service import StepServer

MODEL = read_model_config(str(Path(__file__).with_name("llama-3.1-8b")))
PREFILL_TOKENS = 1 << 18  # The token budget. It is huge so that prefill, which is not measured, ends soon.
LENGTH_SPREAD = 128  # Prompts differ in length by up to this, so that requests need pages at different steps.
WARM_UP_STEPS = 30


class IdleWorker:
    """Runs no model. It returns a token wherever a real worker would, and reports the pool size that was asked for."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._uncomputed: dict[int, int] = {}  # the number of prompt tokens left, by reqId

    def launch(self, command: Command) -> Callable[[], Result]:
        step, result, uncomputed = command.step, Result(), self._uncomputed
        result.step.pool_bytes = step.memory.pool_bytes
        if self._rank == 0:
            uncomputed |= {each.req_id: each.prompt_length - each.num_computed_tokens for each in step.admitted}
            counts = [1] * len(step.req_ids)
            for index, req_id in enumerate(step.req_ids if uncomputed else ()):
                if (left := uncomputed.pop(req_id, 0) - step.counts[index]) > 0:
                    uncomputed[req_id], counts[index] = left, 0
            result.step.counts.extend(counts)
            result.step.token_ids.extend([1000] * sum(counts))
        return lambda: result


def serve(rank: int) -> None:
    """Start a worker for each secret that is read, and print its address."""
    servers, thread = [], SerialThread("worker")
    for secret in sys.stdin:
        servers.append(StepServer(IdleWorker(rank).launch, thread, "127.0.0.1", secret.strip()))
        print(servers[-1].address, flush=True)


class IdleExecutor(StepStreams):
    def __init__(self, config: EngineConfig, processes: Sequence["subprocess.Popen[str]"]) -> None:
        secret, addresses = secrets.token_hex(), []
        for process in processes:
            assert process.stdin
            assert process.stdout
            print(secret, file=process.stdin, flush=True)
            addresses.append(process.stdout.readline().strip())
        super().__init__(addresses, secret)
        self.config = worker_config(config, MODEL, "cuda")
        slots = max(2048, 2 * self.config.max_num_seqs)
        geometry = Geometry(cache_specs(self.config, len(processes)), slots, MODEL.max_positions, 2 << 20, tile=128)
        self.info = WorkerInfo(geometry, ceiling=geometry.reserved_bytes, max_mappings=1 << 30, decode_tile=1)

    def receive(self, timeout: float = 60, flag: str = "--step-timeout") -> Result:
        return super().receive(timeout, flag)


@contextlib.contextmanager
def worker_process(rank: int) -> Iterator["subprocess.Popen[str]"]:
    command = [sys.executable, __file__, "--serve", str(rank)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def round_trip_ms(executor: IdleExecutor, count: int, steps: int) -> float:
    command, seconds = Command(step=Step(req_ids=range(count), counts=[1] * count)), []
    for _ in range(steps):
        start = time.perf_counter()
        executor.send(command)
        executor.receive()
        seconds.append(time.perf_counter() - start)
    return round(min(seconds) * 1e3, 3)


def measure(
    engine: Engine, workers: Sequence[psutil.Process], count: int, context: int, steps: int
) -> dict[str, float]:
    def wait_until(condition: Callable[[], bool]) -> None:
        while not condition():
            engine.check_ready()
            time.sleep(0.02)

    prompts = [array("i", [index]) * (context + index % LENGTH_SPREAD) for index in range(count)]
    requests = [Request(each, SamplingParams(), MODEL.max_positions - len(each), 0, frozenset()) for each in prompts]
    engine.submit(requests)

    def fewest_tokens() -> int:
        return min(len(request.tokens) - request.prompt_length for request in requests)

    def reading() -> tuple[float, ...]:
        workers_cpu = [times.user + times.system for times in map(psutil.Process.cpu_times, workers)]
        return len(requests[0].tokens), time.process_time(), time.perf_counter(), *workers_cpu

    wait_until(lambda: fewest_tokens() >= WARM_UP_STEPS)
    start = reading()
    wait_until(lambda: len(requests[0].tokens) >= start[0] + steps)
    done, cpu, wall, *workers_cpu = (after - before for before, after in zip(start, reading(), strict=True))
    return {
        "running": engine.stats().running,
        "context": context,
        "steps": done,
        "cpu_ms": round(cpu / done * 1e3, 3),
        "wall_ms": round(wall / done * 1e3, 3),
        "worker_cpu_ms": round(max(workers_cpu) / done * 1e3, 3),
    }


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--running", type=int, nargs="+", default=[256, 1024])
    parser.add_argument("--context", type=int, nargs="+", default=[128, 8192], help="tokens in each prompt")
    parser.add_argument("--steps", type=int, default=400, help="the fewest steps to measure in each case")
    parser.add_argument("--serve", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.serve is not None:
        return serve(options.serve)
    with contextlib.ExitStack() as cleanup:
        processes = [cleanup.enter_context(worker_process(rank)) for rank in range(max(options.workers))]
        for workers, count, context in itertools.product(options.workers, options.running, options.context):
            config = EngineConfig(MODEL.name, max_num_seqs=count, max_num_batched_tokens=PREFILL_TOKENS)
            executor = IdleExecutor(config, processes[:workers])
            round_trip = round_trip_ms(executor, count, options.steps)
            with contextlib.closing(Engine(config, executor)) as engine:
                watched = [psutil.Process(process.pid) for process in processes[:workers]]
                costs = measure(engine, watched, count, context, options.steps)
            print(json.dumps({"workers": workers, **costs, "round_trip_ms": round_trip}), flush=True)


if __name__ == "__main__":
    main()
