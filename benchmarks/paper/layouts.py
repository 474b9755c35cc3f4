"""Unused memory and the greatest batch for four layouts of the cache: a trace replayed through the ledger alone."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.paper.options import parse_size_setting
from vattn import ConfigError
from vattn.bench import results, traces
from vattn.bench.recording import recording
from vattn.cli.options import Label, Model, Output
from vattn.kvmem.geometry import Geometry, round_up
from vattn.kvmem.ledger import Ledger
from vattn.kvmem.spec import CacheSpec
from vattn.workers.attention.flash import FlashAttn
from vattn.workers.spec.model_config import ModelConfig, read_model_config

PAGE, BLOCK_TOKENS = 2 << 20, 16


@dataclass(slots=True)
class Request:
    tokens: int
    end: int  # its final length; the last output token is never computed, so it takes no memory
    req_id: int = -1


def geometries(model: ModelConfig, longest: int) -> dict[str, Geometry]:
    """Each layout, in 16 bits and with no sliding windows. Static reservation is one page of the longest request."""
    plain = Geometry((CacheSpec(model.kv_heads, model.head_dim, 2),) * model.layers, 1, longest, PAGE)
    ours = replace(plain, tile=FlashAttn.tile)
    layouts = {
        "static reservation": replace(plain, page_bytes=longest * plain.token_bytes),
        "per-layer": replace(ours, interleaved=False),
        "interleaved": ours,
        "16-token blocks": replace(plain, page_bytes=BLOCK_TOKENS * plain.token_bytes),
    }
    return {name: geometry.aligned() for name, geometry in layouts.items()}


def replay(rows: Sequence[traces.Row], geometry: Geometry, memory: int, ahead: bool) -> results.Line:
    """All requests wait from the start, and are admitted in order as they fit. Prefill is one step, as is each token.

    When memory runs out, the newest request is preempted. With `ahead`, pages are mapped a step early.
    The means are over the steps at which some request waits, as only then does memory limit the batch.
    """
    geometry = replace(geometry, slots=min(len(rows), memory // geometry.bytes_for(1)))  # Slots never run out.
    ledger = Ledger(geometry, memory, background_mapping=ahead, deferred_reclamation=False, eager_allocation=False)
    if ledger.longest_request < max(row.prompt + row.output - 1 for row in rows):
        raise ConfigError("The trace's longest request does not fit. Raise --kv-cache-memory.")
    waiting, running = deque(Request(row.prompt, row.prompt + row.output - 1) for row in rows), list[Request]()
    batches, unused, preemptions, slots = [], [], 0, ledger.slots

    def commit() -> None:
        plan = ledger.commit(memory)
        ledger.confirm(plan, plan.pool_bytes)

    commit()
    while waiting:
        before = preemptions
        for request in running:
            request.tokens += 1
            while request.tokens > slots[request.req_id].capacity and not ledger.grow(request.req_id, request.tokens):
                ledger.free((newest := running.pop()).req_id)
                waiting.appendleft(newest)
                preemptions += 1
                if newest is request:
                    break
        while waiting and preemptions == before:
            request = waiting[0]
            tokens = round_up(request.tokens, geometry.tile)
            if (
                geometry.bytes_for(tokens) > ledger.available_bytes
                or (req_id := ledger.take(tokens, request.tokens)) is None
            ):
                break
            request.req_id = req_id
            running.append(waiting.popleft())
        for request in running:
            if slots[request.req_id].capacity == request.tokens < request.end:
                ledger.prefetch(request.req_id, request.tokens + 1)
        commit()
        if running:
            batches.append(len(running))
            unused.append(1 - sum([each.tokens for each in running]) * geometry.token_bytes / ledger.table.taken_bytes)
        if ended := [request for request in running if request.tokens == request.end]:
            for request in ended:
                ledger.free(request.req_id)
                running.remove(request)
            commit()
    return {
        "unused_share": round(sum(unused) / len(unused), 5),
        "greatest_batch": max(batches),
        "mean_batch": round(sum(batches) / len(batches), 1),
        "preemptions": preemptions,
    }


def layouts(
    model: Model,
    files: Annotated[list[str], typer.Argument(metavar="[NAME=]TRACE...", help="As for `vattn bench --trace`.")],
    kv_cache_memory: Annotated[str, typer.Option(help="By default, what an H100 has beside an 8B model.")] = "56GiB",
    output: Output = None,
    label: Label = None,
) -> None:
    """Replay traces through the ledger in four layouts, for MODEL's cache. It needs no GPU."""
    named = {name or path.stem: traces.read(path) for name, path in map(results.split_label, files)}
    shape, memory = read_model_config(model), parse_size_setting(kv_cache_memory, "kv_cache_memory")
    with recording(output, label or Path(model).name) as record:
        for trace, rows in named.items():
            longest = max(row.prompt + row.output - 1 for row in rows)
            for layout, geometry in geometries(shape, longest).items():
                line = {"kind": "layout", "trace": trace, "layout": layout, "requests": len(rows), "longest": longest}
                line |= {"token_bytes": geometry.token_bytes, "memory_bytes": memory}
                record(line | replay(rows, geometry, memory, ahead=layout in ("per-layer", "interleaved")))
