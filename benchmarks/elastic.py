"""Two engines on one GPU, with no fixed split: what an idle one holds, and what taking turns costs.

Usage: python benchmarks/elastic.py MODEL. With random weights, each engine in a process of its own runs a load
that needs more cache than half of the card could give it. Prints JSON lines.
"""

import json
import multiprocessing
import subprocess
import sys
import time
from multiprocessing.connection import Connection

from vattn.bench import offline, workloads

CEILING = "42GiB"
REQUESTS, PROMPT, OUTPUT = 512, 256, 320  # 36 GiB at 128 KiB a token
GIB = 1 << 30


def engine(model: str, idle_seconds: float, orders: Connection) -> None:
    from vattn import LLM
    from vattn.workers.spec.model_config import read_model_config

    vocab_size = read_model_config(model).vocab_size
    tokens = workloads.built_in("long", vocab_size)[0][0] * 2
    load = [(tokens[n * PROMPT : (n + 1) * PROMPT], OUTPUT) for n in range(REQUESTS)]
    settings = {"load_format": "dummy", "kv_cache_memory": CEILING, "kv_cache_idle_seconds": idle_seconds}
    with LLM(model, skip_tokenizer_init=True, **settings) as llm:
        offline.warm_up(llm, vocab_size)
        actions = {"run": lambda: offline.measure(llm, load), "pool": lambda: llm.stats().pool_bytes}
        actions |= {"sleep": llm.sleep, "wake": llm.wake_up}
        for order in iter(orders.recv, "stop"):
            orders.send(actions[order]())


class Engine:
    def __init__(self, name: str, model: str, idle_seconds: float) -> None:
        context = multiprocessing.get_context("spawn")
        self.name, (self._orders, theirs) = name, context.Pipe()
        self._process = context.Process(target=engine, args=(model, idle_seconds, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def do(self, order: str) -> object:
        self._orders.send(order)
        return self._orders.recv()

    def run(self, when: str) -> None:
        result = self.do("run")
        shown = {key: result[key] for key in ("seconds", "preemptions", "mapping_wait_seconds")}
        report(f"{self.name} {when}", **shown, cache_gib=round(result["peak_running_bytes"] / GIB, 1))

    def stop(self) -> None:
        self._orders.send("stop")
        self._process.join()


def report(what: str, **figures: object) -> None:
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    used = int(subprocess.run(query, capture_output=True, check=True).stdout) / 1024
    print(json.dumps({"what": what, **figures, "device_used_gib": round(used, 2)}), flush=True)


def main(model: str) -> None:
    report("nothing running")
    first = Engine("A", model, idle_seconds=600)
    first.run("alone")
    second = Engine("B", model, idle_seconds=5)  # it starts beside A's full cache
    second.run("beside A's cache")
    first.run("beside B's cache")
    second.run("beside A's cache")
    first.stop()
    while second.do("pool"):
        time.sleep(0.1)
    report("B idle, alone")
    for order in ("sleep", "wake"):
        start = time.perf_counter()
        second.do(order)
        report(f"B after {order}", seconds=round(time.perf_counter() - start, 2))
    second.stop()


if __name__ == "__main__":
    main(sys.argv[1])
