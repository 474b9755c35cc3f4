"""Two engines on one GPU, with no fixed split: the memory that an idle one holds, and the cost of taking turns.

Usage: python benchmarks/elastic.py MODEL. With random weights, each engine in a process of its own runs a load
that needs more cache than half of the card could give it. Prints JSON lines.
"""

import asyncio
import json
import multiprocessing
import subprocess
import sys
import time
from multiprocessing.connection import Connection

import vattn
from vattn.bench import workloads
from vattn.bench.offline import Timer
from vattn.workers.spec.model_config import read_model_config

CEILING = "42GiB"
REQUESTS, PROMPT, OUTPUT = 512, 256, 320  # 36 GiB at 128 KiB a token
GIB = 1 << 30


def engine_main(model: str, idle_seconds: float, commands: Connection) -> None:
    """The body of an engine's process: it carries out each command that it receives, and sends the result back."""
    vocab_size = read_model_config(model).vocab_size
    tokens = workloads.built_in("long", vocab_size)[0][0] * 2
    load = [(tokens[n * PROMPT : (n + 1) * PROMPT], OUTPUT) for n in range(REQUESTS)]
    settings = {"load_format": "dummy", "kv_cache_memory": CEILING, "kv_cache_idle_seconds": idle_seconds}
    with vattn.AsyncLLM(model, skip_tokenizer_init=True, **settings) as llm, asyncio.Runner() as runner:
        timer = Timer(llm)
        runner.run(timer.warm_up(vocab_size))
        actions = {"run": lambda: timer.measure(load, one_call=True), "sleep": llm.sleep, "wake": llm.wake_up}
        for command in iter(commands.recv, "stop"):
            commands.send(llm.stats().pool_bytes if command == "pool" else runner.run(actions[command]()))


class EngineProcess:
    def __init__(self, name: str, model: str, idle_seconds: float) -> None:
        context = multiprocessing.get_context("spawn")
        self.name, (self._commands, child_end) = name, context.Pipe()
        self._process = context.Process(target=engine_main, args=(model, idle_seconds, child_end), daemon=True)
        self._process.start()
        child_end.close()

    def do(self, command: str) -> object:
        self._commands.send(command)
        return self._commands.recv()

    def run(self, when: str) -> None:
        result = self.do("run")
        shown = {key: result[key] for key in ("seconds", "preemptions", "mapping_wait_seconds")}
        report(f"{self.name} {when}", **shown, cache_gib=round(result["peak_running_bytes"] / GIB, 1))

    def stop(self) -> None:
        self._commands.send("stop")
        self._process.join()


def report(what: str, **figures: object) -> None:
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    used = int(subprocess.run(query, capture_output=True, check=True).stdout) / 1024
    print(json.dumps({"what": what, **figures, "device_used_gib": round(used, 2)}), flush=True)


def main(model: str) -> None:
    report("nothing running")
    first = EngineProcess("A", model, idle_seconds=600)
    first.run("alone")
    second = EngineProcess("B", model, idle_seconds=5)  # It starts while A's cache is full.
    second.run("beside A's cache")
    first.run("beside B's cache")
    second.run("beside A's cache")
    first.stop()
    while second.do("pool"):
        time.sleep(0.1)
    report("B idle, alone")
    for command in ("sleep", "wake"):
        start = time.perf_counter()
        second.do(command)
        report(f"B after {command}", seconds=round(time.perf_counter() - start, 2))
    second.stop()


if __name__ == "__main__":
    main(sys.argv[1])
