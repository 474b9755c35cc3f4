"""The prefix cache's hits for a hybrid model, beside those that it would have if snapshots were free and everywhere.

Usage: python -m benchmarks.snapshot_hits TRACE.jsonl|TEMPLATE.jinja [--conversations N] [--pool-gib G]

Requests go through the scheduler alone, with Qwen3.5-27B's sizes on a GPU. The comparison is the same scheduler and
pool with that model's K and V alone, which can resume at any token. It prints one JSON line.

A trace is in Mooncake's format, and its requests run one at a time. With a chat template, the requests are the turns
of seeded conversations, of which N are open at any time and 16 are running.
"""

import argparse
import json
import random
import re
from array import array
from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from benchmarks.prefix_hits import LIMITS, OUTPUT_TOKEN, prompt_of
from vattn import SamplingParams
from vattn.kvmem.geometry import Geometry
from vattn.kvmem.ledger import Ledger
from vattn.kvmem.spec import CacheSpec
from vattn.protos.worker_pb2 import StepResult
from vattn.runtime.scheduling.request import Request
from vattn.runtime.scheduling.scheduler import Scheduler
from vattn.runtime.text.chat.prompt_end import last_shared_position
from vattn.workers.spec.cache_spec import state_spec

KV, STATE = CacheSpec(4, 256, 2), state_spec(4, 10240, 48, 128, 128, "bfloat16", on_gpu=True)
HYBRID = Geometry((STATE, STATE, STATE, KV) * 16, slots=2048, max_tokens=262_144, page_bytes=2 << 20, tile=128)
POOL_GIB = 23  # about what an H100 has left beside the weights
RUNNING = 16
SYSTEM_TOKENS = (50, 300, 1500, 4000)
TOKEN = re.compile(r"<[^<>\s]+>|\n+|[^<\s]+|<")  # a word, a tag or a run of newlines

Turn = tuple["array[int]", list[int], bool]  # a prompt, the model's reply, and whether the request offers tools
Conversation = Iterator[Turn]


def hits(
    geometry: Geometry,
    pool_bytes: int,
    conversations: Iterable[Conversation],
    open_at_once: int,
    markers: dict[str, int],
) -> tuple[int, int]:
    """The cached and all prompt tokens. When a turn ends, a random one of the open conversations has its next turn."""
    scheduler, chance, unopened = Scheduler(Ledger(geometry, pool_bytes), LIMITS), random.Random(0), iter(conversations)
    idle, running = list(islice(unopened, open_at_once)), dict[Request, tuple[Conversation, deque[int]]]()
    while idle or running:
        while idle and len(running) < RUNNING:
            conversation = idle.pop(chance.randrange(len(idle)))
            if turn := next(conversation, None):
                request = Request(turn[0], SamplingParams(), len(turn[1]), 0, frozenset())
                request.snapshot_position = last_shared_position(turn[0], markers)
                request.output_is_dropped = request.snapshot_position < len(turn[0]) - 1 and not turn[2]
                running[request] = conversation, deque(turn[1])
                scheduler.add(request)
            else:
                idle += islice(unopened, 1)
        step = scheduler.schedule(force=True)
        assert step
        sampled = [
            running[each][1].popleft() for each, new in zip(step.requests, step.max_new_tokens, strict=True) if new
        ]
        scheduler.record(
            step, StepResult(counts=step.max_new_tokens, token_ids=sampled, pool_bytes=step.plan.pool_bytes)
        )
        idle += [running.pop(each)[0] for each in step.requests if each.finish_reason]
    return scheduler.stats.cached_tokens, scheduler.stats.prompt_tokens


def chat(template: str, vocabulary: dict[str, int], seed: int) -> Generator[Turn, None, None]:
    """Up to eight questions under one of four system prompts. In one conversation of three, the model calls tools."""
    chance, system = random.Random(seed), random.Random(seed % len(SYSTEM_TOKENS))

    def words(median: int, source: random.Random = chance) -> str:
        return " ".join(map(str, source.choices(range(50_000), k=1 + int(median * source.lognormvariate(0, 0.7)))))

    def render(messages: list[dict[str, Any]], prompt: bool) -> list[int]:
        (text,), _ = render_jinja_template([messages], chat_template=template, add_generation_prompt=prompt)
        return [vocabulary[token] for token in TOKEN.findall(text.removesuffix("" if prompt else "\n"))]

    instructions = " ".join(map(str, system.choices(range(50_000), k=SYSTEM_TOKENS[seed % len(SYSTEM_TOKENS)])))
    messages: list[dict[str, Any]] = [{"role": "system", "content": instructions}]
    for _ in range(chance.randint(1, 8)):
        messages.append({"role": "user", "content": words(80)})
        for calls_left in reversed(range(1 + (chance.randint(0, 3) if seed % 3 == 0 else 0))):
            prompt, call = render(messages, True), {"name": "search", "arguments": {"query": words(10)}}
            reply = {"content": "", "tool_calls": [{"function": call}]} if calls_left else {"content": words(250)}
            messages.append({"role": "assistant", "reasoning_content": words(300), **reply})
            yield array("i", prompt), render(messages, False)[len(prompt) :], seed % 3 == 0
            if calls_left:
                messages.append({"role": "tool", "content": words(500)})


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path)
    parser.add_argument("--conversations", type=int, default=32, help="open at any time; eight times as many in all")
    parser.add_argument("--pool-gib", type=int, default=POOL_GIB)
    options = parser.parse_args(arguments)
    text, pool_bytes, is_trace = options.path.read_text(), options.pool_gib << 30, options.path.suffix == ".jsonl"
    vocabulary = defaultdict[str, int](count().__next__)
    if is_trace:
        lines = map(json.loads, text.splitlines())
        chats = [[(prompt_of(line), [OUTPUT_TOKEN] * line["output_length"], False) for line in lines]]
    else:
        chats = [list(chat(text, vocabulary, seed)) for seed in range(8 * options.conversations)]
    (ours, total), (ideal, _) = (
        hits(geometry, pool_bytes, map(iter, chats), options.conversations, vocabulary)
        for geometry in (HYBRID, replace(HYBRID, specs=(KV,) * 16))
    )
    rates = {"hit_rate": ours / total, "ideal_hit_rate": ideal / total, "ratio": ours / max(ideal, 1)}
    report = {"requests": sum(map(len, chats)), "prompt_tokens": total, "hit_tokens": ours, "ideal_hit_tokens": ideal}
    print(json.dumps(report | {name: round(rate, 4) for name, rate in rates.items()}))


if __name__ == "__main__":
    main()
