"""The prefix cache's hits on a trace, beside those of an LRU cache of 16-token blocks of the same size.

Usage: python benchmarks/prefix_hits.py TRACE [POOL_TOKENS]. Prints one JSON line.

TRACE is in Mooncake's format: JSON lines with input_length, output_length and hash_ids, which name the prompt's
512-token blocks. Its requests go one at a time through the scheduler alone, with Llama-3.1-8B's geometry on a GPU.
"""

import json
import sys
from array import array
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from vattn import SamplingParams
from vattn.kvmem.geometry import Geometry
from vattn.kvmem.ledger import Ledger
from vattn.kvmem.spec import CacheSpec
from vattn.protos.worker_pb2 import StepResult
from vattn.runtime.scheduling.request import Request
from vattn.runtime.scheduling.scheduler import Scheduler, SchedulerLimits

LLAMA_8B = Geometry((CacheSpec(8, 128, 2),) * 32, slots=2048, max_tokens=131_072, page_bytes=2 << 20, tile=128)
LIMITS = SchedulerLimits(max_num_seqs=1024, max_num_batched_tokens=8192, vocab_size=2**31 - 1)
POOL_TOKENS = 457_504  # what vLLM holds on an H100
HASHED_TOKENS, BLOCK_TOKENS = 512, 16
OUTPUT_TOKEN = 0  # No prompt has this token, since the trace does not say what was generated.

Trace = list[dict[str, Any]]


def prompt_of(line: dict[str, Any]) -> "array[int]":
    prompt = array("i")
    for hash_id in line["hash_ids"]:
        prompt += array("i", [hash_id + 1]) * HASHED_TOKENS
    return prompt[: line["input_length"]]


def scheduler_hits(trace: Trace, pool_tokens: int) -> int:
    scheduler = Scheduler(Ledger(LLAMA_8B, pool_tokens * LLAMA_8B.token_bytes), LIMITS)
    for line in trace:
        request = Request(prompt_of(line), SamplingParams(), line["output_length"], 0, frozenset())
        scheduler.add(request)
        while not request.finish_reason:
            scheduled = scheduler.schedule(force=True)
            assert scheduled
            counts, pool_bytes = scheduled.max_new_tokens, scheduled.plan.pool_bytes
            result = StepResult(counts=counts, token_ids=[OUTPUT_TOKEN] * sum(counts), pool_bytes=pool_bytes)
            scheduler.record(scheduled, result)
    return scheduler.stats.cached_tokens


def block_hits(trace: Trace, pool_tokens: int) -> int:
    """A paged engine's hits. Only whole blocks hit, the last token is always computed, and tails are evicted first."""
    cache: OrderedDict[Hashable, None] = OrderedDict()  # least recently used first
    prefixes: dict[tuple[int, int], int] = {}  # gives each distinct prefix of hash ids a number
    hits = 0
    for number, line in enumerate(trace):
        blocks: list[Hashable] = []
        prefix, length = -1, line["input_length"]
        for hash_id in line["hash_ids"]:
            prefix = prefixes.setdefault((prefix, hash_id), len(prefixes))
            blocks += [(prefix, part) for part in range(HASHED_TOKENS // BLOCK_TOKENS)]
        del blocks[length // BLOCK_TOKENS :]
        missing = next((at for at, block in enumerate(blocks) if block not in cache), len(blocks))
        hits += min(missing, (length - 1) // BLOCK_TOKENS) * BLOCK_TOKENS
        full_blocks = (length + line["output_length"] - 1) // BLOCK_TOKENS
        blocks += [("output", number, at) for at in range(len(blocks), full_blocks)]
        for block in reversed(blocks):
            cache[block] = None
            cache.move_to_end(block)
        while len(cache) > pool_tokens // BLOCK_TOKENS:
            cache.popitem(last=False)
    return hits


def main(path: str, pool_tokens: int = POOL_TOKENS) -> None:
    with open(path) as lines:
        whole = [json.loads(line) for line in lines]
    longest = min(LLAMA_8B.max_tokens, pool_tokens - pool_tokens % LLAMA_8B.tile)
    trace = [line for line in whole if line["input_length"] + line["output_length"] <= longest]
    ours, theirs = scheduler_hits(trace, pool_tokens), block_hits(trace, pool_tokens)
    report = {
        "requests": len(trace),
        "too_long": len(whole) - len(trace),
        "prompt_tokens": sum(line["input_length"] for line in trace),
        "hit_tokens": ours,
        "block_lru_hit_tokens": theirs,
        "ratio": round(ours / theirs, 4) if theirs else None,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(sys.argv[1], *map(int, sys.argv[2:]))
