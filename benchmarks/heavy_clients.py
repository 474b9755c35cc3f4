"""Runs each kind of heavy client beside a light one, and prints how long the light one and /health/live had to wait.

    python -m benchmarks.heavy_clients [--ways http grpc serve-http serve-grpc] [--scales 1 10] [--cases ...]

It makes a small random model and starts its own servers on the CPU: `vattn serve`, and a local Ray Serve cluster. It
prints a JSON line for each way, scale and case, and then the worst of each way. A wait is `ok` if it is under ten times
the usual one or under 0.5 s. `cpu_seconds` says where the time went, by process. Other programs' time lengthens the
waits. benchmarks/heavy_client_cases.py has the cases.
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import os
import resource
import secrets
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import grpc
import psutil

from benchmarks.heavy_client_cases import CASES, ENGINE, LIGHT, TOKENIZE, Case, Message, encode, save_model
from benchmarks.servers import HOST, authorization, ray_serve, serving

WAYS = ["http", "grpc", "serve-http", "serve-grpc"]
PROBE_INTERVAL_SECONDS, TIMEOUT_SECONDS = 0.02, 120
QUEUE_FULL = ("429", "RESOURCE_EXHAUSTED")
stop_probing: Any = None  # An event that the light client's process shares with this one.


class Target(NamedTuple):
    http_port: int
    grpc_port: int
    uses_grpc: bool


class Connection:
    """Sends encoded messages and discards the responses, so that the client takes little of the CPU."""

    def __init__(self, target: Target) -> None:
        self._authorization = authorization()
        self._session = aiohttp.ClientSession(
            f"http://{HOST}:{target.http_port}",
            connector=aiohttp.TCPConnector(limit=0),
            headers=[self._authorization],
            timeout=aiohttp.ClientTimeout(TIMEOUT_SECONDS),
        )
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        self._channel = grpc.aio.insecure_channel(f"{HOST}:{target.grpc_port}", options)

    async def send(self, message: Message) -> str:
        """Returns "answered", "refused", or the status of any other outcome."""
        if message.path.startswith("/vattn.v1."):
            call = self._channel.unary_unary(message.path)
            try:
                await call(message.data, metadata=[self._authorization], timeout=TIMEOUT_SECONDS)
            except grpc.RpcError as error:
                return "refused" if error.code() == grpc.StatusCode.INVALID_ARGUMENT else error.code().name
            return "answered"
        method = "GET" if message.data is None else "POST"
        async with self._session.request(method, message.path, data=message.data) as response:
            async for _ in response.content.iter_any():
                pass
        return {200: "answered", 400: "refused"}.get(response.status, str(response.status))

    async def engine_status(self) -> dict[str, Any]:
        async with self._session.get("/status") as response:
            (engine,) = (await response.json())["engines"].values()
        return dict(engine)

    async def wait_until(self, condition: Callable[[dict[str, Any]], bool]) -> None:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            while not condition(await self.engine_status()):
                await asyncio.sleep(0.05)

    async def aclose(self) -> None:
        await asyncio.gather(self._session.close(), self._channel.close())


def share_event(event: Any) -> None:
    global stop_probing
    stop_probing = event


def probe(target: Target, light: Message) -> list[list[float]]:
    """The seconds that each light call took, and each of /health/live. This runs in a process of its own."""

    async def repeat(connection: Connection, message: Message) -> list[float]:
        waits: list[float] = []
        while not (waits and stop_probing.is_set()):
            start = time.monotonic()
            while (outcome := await connection.send(message)) in QUEUE_FULL:  # The wait goes on until it gets in.
                await asyncio.sleep(PROBE_INTERVAL_SECONDS)
            if outcome != "answered":
                raise RuntimeError(f"The light client's {message.path} got: {outcome}")
            waits.append(time.monotonic() - start)
            await asyncio.sleep(PROBE_INTERVAL_SECONDS)
        return waits

    async def run() -> list[list[float]]:
        async with contextlib.aclosing(Connection(target)) as connection:
            return list(await asyncio.gather(*(repeat(connection, each) for each in (light, Message("/health/live")))))

    return asyncio.run(run())


def resident_bytes(processes: list[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += process.memory_info().rss
    return total


def cpu_seconds(server: list[psutil.Process]) -> dict[str, float]:
    """Running totals: of the server's processes by name, of the clients, and of the machine's other programs."""
    totals: dict[str, float] = defaultdict(float)
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            name = Path("".join(process.cmdline()[:1])).name if process in server else "clients"
            totals[name] += sum(process.cpu_times()[:4])  # its own, and that of its children that have ended
    machine = psutil.cpu_times()
    return {**totals, "other programs": machine.user + machine.nice + machine.system - sum(totals.values())}


class Runner:
    def __init__(self, target: Target, server: psutil.Process, light_process: ProcessPoolExecutor) -> None:
        self._target, self._light_process = target, light_process
        self._processes = [server, *server.children(recursive=True)]

    async def usual_waits(self, light: Message) -> list[float]:
        """The medians on an idle server."""
        await asyncio.wrap_future(self._light_process.submit(int))  # The process has started.
        probing = self._start_probing(light)
        await asyncio.sleep(0.7)
        stop_probing.set()
        return [statistics.median(waits) for waits in await probing]

    async def run(self, case: Case, light: Message, seconds: float) -> dict[str, Any]:
        """Heavy calls that have not ended after `seconds` disconnect."""
        holder, heavy = (encode(calls, self._target.uses_grpc) for calls in (case.running_first, case.heavy))
        async with contextlib.aclosing(Connection(self._target)) as connection:
            tokens = (await connection.engine_status())["generation_tokens"]
            holding = [asyncio.create_task(connection.send(message)) for message in holder]
            if holding:
                await connection.wait_until(lambda engine: engine["generation_tokens"] > tokens)
            memory, cpu_before = [resident_bytes(self._processes)], cpu_seconds(self._processes)
            probing, start = self._start_probing(light), time.monotonic()
            calls = [asyncio.create_task(connection.send(message)) for message in heavy]
            if case.queued_requests:
                await connection.wait_until(lambda engine: engine["waiting"] >= case.queued_requests)
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline and not all(call.done() for call in calls):
                await asyncio.wait(calls, timeout=0.1)
                memory.append(resident_bytes(self._processes))
            elapsed = time.monotonic() - start
            outcomes = Counter(call.result() if call.done() else "disconnected" for call in calls)
            for task in holding + ([] if case.sleeps else calls):
                task.cancel()
            await asyncio.wait(holding + calls)
            if case.sleeps:  # The /sleep calls return once nothing is running.
                outcomes = Counter(call.result() for call in calls)
                await connection.send(Message("/wake_up", b""))
            stop_probing.set()
            light_waits, live_waits = await probing
            cpu = {name: now - cpu_before.get(name, 0) for name, now in cpu_seconds(self._processes).items()}
            await connection.wait_until(lambda engine: not engine["running"] and not engine["waiting"])
            memory.append(resident_bytes(self._processes))
        return {
            "worst_light_seconds": round(max(light_waits), 3),
            "worst_live_seconds": round(max(live_waits), 3),
            "memory_before_mib": memory[0] >> 20,
            "peak_memory_mib": max(memory) >> 20,
            "heavy_seconds": round(elapsed, 1),
            "heavy_calls": outcomes,
            "cpu_seconds": {name: round(seconds, 1) for name, seconds in cpu.items() if seconds >= 0.1},
        }

    def _start_probing(self, light: Message) -> "asyncio.Future[list[list[float]]]":
        stop_probing.clear()
        return asyncio.wrap_future(self._light_process.submit(probe, self._target, light))


async def measure(way: str, runner: Runner, options: argparse.Namespace) -> dict[str, Any]:
    generate, tokenize = encode([LIGHT, TOKENIZE], way.endswith("grpc"))
    usual = {light: await runner.usual_waits(light) for light in (generate, tokenize)}
    rows = []
    for scale in options.scales:
        for name in options.cases:
            case = CASES[name](scale)
            light = tokenize if case.sleeps else generate  # A server that is going to sleep refuses to generate.
            row = await runner.run(case, light, options.seconds or case.seconds)
            worst = row["worst_light_seconds"], row["worst_live_seconds"]
            row["ok"] = all(wait < max(10 * normal, 0.5) for wait, normal in zip(worst, usual[light], strict=True))
            print(json.dumps({"way": way, "scale": scale, "case": name, **row}), flush=True)
            rows.append(row)
    return {
        "way": way,
        "usual_light_seconds": round(usual[generate][0], 4),
        "usual_live_seconds": round(usual[generate][1], 4),
        **{
            key: max(row[key] for row in rows)
            for key in ("worst_light_seconds", "worst_live_seconds", "peak_memory_mib")
        },
        "ok": all(row["ok"] for row in rows),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--scales", nargs="+", type=int, default=[1, 10], help="Multiplies each case's load.")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seconds", type=float, help="Until heavy clients disconnect. Each case has its default.")
    parser.add_argument("--executor", choices=["uni", "mp"], default="uni", help="Where `vattn serve` runs its worker.")
    options = parser.parse_args()
    settings = ENGINE | {"distributed_executor_backend": options.executor}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))
    os.environ["VATTN_API_KEY"] = secrets.token_hex()  # Serve's gRPC proxy listens on every interface.
    max_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))  # One case opens 1,000 connections.
    spawn, summaries = multiprocessing.get_context("spawn"), []
    share_event(spawn.Event())
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn, share_event, (stop_probing,)) as light:
        model = save_model(folder)
        for ways, start_server in (
            (WAYS[:2], lambda: serving(model, settings)),
            (WAYS[2:], lambda: ray_serve(model, ENGINE)),
        ):
            if not (ways := [way for way in ways if way in options.ways]):
                continue
            with start_server() as (server, ports):
                try:
                    for way in ways:
                        runner = Runner(Target(ports["http"], ports["grpc"], way.endswith("grpc")), server, light)
                        summaries.append(asyncio.run(measure(way, runner, options)))
                finally:
                    stop_probing.set()
    for summary in summaries:
        print(json.dumps(summary))


if __name__ == "__main__":
    main()
