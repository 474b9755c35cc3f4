"""Prefill and decode through each attention kernel, on virtual tensors in the interleaved layout."""

import contextlib
import logging
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from torch import Tensor

from benchmarks.paper.options import Device, open_named_device
from vattn import ConfigError
from vattn.bench import charts, results
from vattn.bench.recording import recording
from vattn.cli.options import Label, Model, Output
from vattn.kvmem import KVCache, OutOfMemoryError
from vattn.workers.attention import AttentionBackend, Spans
from vattn.workers.attention.choice import BUILT_IN, choose_backend
from vattn.workers.spec.model_config import read_model_config
from vattn.workers.transfer import upload_nested

log = logging.getLogger("vattn.benchmarks")

CONTEXTS = {"cuda": (1024, 4096, 16384, 32768, 65536, 131072), "cpu": (1024, 2048, 4096)}
RUN_LAST = ("torch-sdpa", "torch-cudnn")  # torch-cudnn decodes with torch-sdpa, so its decoding is not timed.
SPLIT_KV = "vattn's split-KV"
CHUNK = 2048
PAGE_SIZES = {"cuda": "32MiB", "cpu": "2MiB"}  # The engine maps most of a long prompt with pages of this size.
MAX_SDPA_PREFILL_ON_GPU = 4096  # With longer prompts, its masks would make the benchmark take minutes.
TIMING_SECONDS = 0.03  # Each of a kernel's three timings lasts about this long.
TOLERANCE = 0.03

Attend = Callable[[Tensor, Tensor], Tensor]  # It takes one layer's K and V.


@dataclass(frozen=True)
class Case:
    """Each request has `context` tokens, and attention is computed for the last `queries` of them."""

    name: str
    req_ids: list[int]
    queries: int
    context: int


@dataclass(frozen=True)
class Bench:
    cache: KVCache
    heads: int
    record: results.Record

    def decode(self, kernels: dict[str, AttentionBackend | None], contexts: list[int]) -> None:
        total = 2 * contexts[-1]
        for length in contexts if kernels else ():
            with self.filled(total // length, length) as req_ids:
                for name, kernel in kernels.items():
                    self.run(name, kernel, Case(f"a batch of {charts.tokens(total)} tokens", req_ids, 1, length))
                    self.run(name, kernel, Case("one request", req_ids[:1], 1, length))

    def prefill(self, name: str, backend: AttentionBackend, contexts: list[int]) -> None:
        with self.filled(1, max(contexts, default=0)) as req_ids:
            for length in contexts:
                self.run(name, backend, Case("a whole prompt", req_ids, length, length))
                if length > CHUNK:
                    self.run(name, backend, Case(f"the last {charts.tokens(CHUNK)} tokens", req_ids, CHUNK, length))

    @contextlib.contextmanager
    def filled(self, batch: int, context: int) -> Iterator[list[int]]:
        req_ids = sorted(self.cache.take() for _ in range(batch))
        try:
            self.cache.step(dict.fromkeys(req_ids, context))
        except OutOfMemoryError as error:
            raise ConfigError(f"{error} Give a shorter --context.") from None
        for plane in (*self.cache.keys, *self.cache.values):
            for req_id in req_ids:
                plane[req_id, :context].normal_()
        yield req_ids
        for req_id in req_ids:
            self.cache.free(req_id)

    def run(self, name: str, backend: AttentionBackend | None, case: Case) -> None:
        """Time a back end, or the decode kernel if there is none. One that fails or is wrong gets no speed."""
        keys, values, batch = self.cache.keys[0], self.cache.values[0], len(case.req_ids)
        q = torch.randn(batch * case.queries, self.heads, keys.shape[3], dtype=keys.dtype, device=keys.device)
        line = {"kind": "attention", "kernel": name, "case": case.name, "context": case.context, "batch": batch}
        try:
            attend = through_backend(backend, q, keys, case) if backend else through_split_kv(q, keys, case)
            last = case.req_ids[-1], slice(case.context)
            error = relative_error(attend(keys, values)[-1], q[-1], keys[last], values[last])
            if not error < TOLERANCE:
                raise RuntimeError(f"Its result is off by {error:.3g} of the right one's size.")
            seconds = self.time(attend)
        except Exception as problem:  # A kernel may refuse a shape, which is a result too.
            return self.record(line | {"problem": str(problem)[:200]})
        if case.queries > 1:
            flops = 4 * q.numel() * (case.context - case.queries / 2)
            speed = {"flops_per_second": round(flops / seconds)}
        else:
            speed = {"bytes_per_second": round(2 * batch * case.context * keys[0, 0].nbytes / seconds)}
        self.record(line | {"seconds": round(seconds, 8)} | speed)

    def time(self, attend: Attend) -> float:
        """The seconds for one layer. Calls cycle through the layers, so that K and V leave the device's caches."""
        keys, values = self.cache.keys, self.cache.values

        def timed(calls: int, head_start: float) -> tuple[float, float]:
            """The seconds of a call on the device, and on the host."""
            if on_gpu := keys[0].is_cuda:
                first, last = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
                torch.cuda._sleep(int(2e9 * head_start) + 1)  # In cycles. Meanwhile, the host queues the calls.
                first.record()
            start = time.perf_counter()
            for index in range(1, calls + 1):
                attend(keys[index % len(keys)], values[index % len(keys)])
            host = (time.perf_counter() - start) / calls
            if not on_gpu:
                return host, host
            last.record()
            last.synchronize()
            return first.elapsed_time(last) / 1e3 / calls, host

        seconds, host = timed(1, 0.002)
        if seconds > 3 * TIMING_SECONDS:
            return seconds
        calls = min(max(round(TIMING_SECONDS / seconds), 1), 2 * len(keys))
        return statistics.median(timed(calls, min(1.5 * calls * host, TIMING_SECONDS))[0] for _ in range(3))


def through_backend(backend: AttentionBackend, q: Tensor, keys: Tensor, case: Case) -> Attend:
    starts, lengths = list(range(0, len(q) + 1, case.queries)), [case.context] * len(case.req_ids)
    rows = [req_id * keys.shape[1] for req_id in case.req_ids]
    tables = (starts, [*rows, rows[-1] + case.context], lengths)
    on_device = [torch.tensor(table, dtype=torch.int32, device=q.device) for table in tables]
    spans = Spans(case.req_ids, starts, lengths, case.queries, case.context, *on_device)
    return lambda keys, values: backend.attend(q, keys, values, spans)


def through_split_kv(q: Tensor, keys: Tensor, case: Case) -> Attend:
    from vattn.workers.attention.decode import SplitKvDecode  # It loads Triton.

    processors = torch.cuda.get_device_properties(q.device).multi_processor_count
    decode, out = SplitKvDecode(q.shape[1], q.dtype, keys, processors), torch.empty_like(q)
    plan = decode.plan(np.array(case.req_ids), np.full(len(q), case.context), [], len(q))
    tables = upload_nested(q.device, plan)

    def attend(keys: Tensor, values: Tensor) -> Tensor:
        decode(q, keys, values, out, tables)
        return out

    return attend


def relative_error(got: Tensor, q: Tensor, k: Tensor, v: Tensor) -> float:
    """The error of one query's output, [heads, head_dim], relative to attention in float32."""
    grouped = q.float().unflatten(0, (k.shape[1], -1))
    weights = (torch.einsum("hgd,thd->hgt", grouped, k.float()) * q.shape[1] ** -0.5).softmax(-1)
    want = torch.einsum("hgt,thd->hgd", weights, v.float()).flatten(0, 1)
    return float((got - want).norm() / want.norm())


def usable(names: list[str] | None, device: torch.device, dtype: torch.dtype, dim: int) -> dict[str, AttentionBackend]:
    backends = {}
    for name in names or BUILT_IN:
        try:
            backends[name] = choose_backend(name, device, dtype, dim, False)
        except ConfigError as error:
            if names:
                raise
            log.warning("Left out: %s", error)
    return backends


def attention(
    model: Model,
    context: Annotated[list[int] | None, typer.Option(min=2, help="In tokens. May be given several times.")] = None,
    backend: Annotated[list[str] | None, typer.Option(help="As --attention-backend. By default, all.")] = None,
    device: Device = "auto",
    output: Output = None,
    label: Label = None,
) -> None:
    """Time prefill and decode through each attention kernel, for MODEL's heads and layers."""
    shape, where = read_model_config(model), open_named_device(device)
    on_gpu, contexts = where.type == "cuda", sorted(context or CONTEXTS[where.type])
    dtype = torch.bfloat16 if on_gpu else torch.float32
    backends = usable(backend, where, dtype, shape.head_dim)
    kernels: dict[str, AttentionBackend | None] = ({SPLIT_KV: None} if on_gpu else {}) | backends
    cache = KVCache(
        layers=shape.layers,
        kv_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        max_requests=2 * contexts[-1] // contexts[0],
        max_tokens=contexts[-1],
        dtype=dtype,
        device=where,
        page_size=PAGE_SIZES[where.type],
        tile=max(each.tile for each in backends.values()),
        background_mapping=False,
        deferred_reclamation=False,
        eager_allocation=False,
    )
    with recording(output, label or Path(model).name) as record, cache, torch.inference_mode():
        bench = Bench(cache, shape.heads, record)
        # The engine's default kernels run first, so that a device fault in another kernel cannot lose their figures.
        for group in (
            [name for name in kernels if name not in RUN_LAST],
            *([name] for name in RUN_LAST if name in kernels),
        ):
            bench.decode({name: kernels[name] for name in group if name != "torch-cudnn"}, contexts)
            for name in (name for name in group if name in backends):
                longest = MAX_SDPA_PREFILL_ON_GPU if on_gpu and name == "torch-sdpa" else contexts[-1]
                bench.prefill(name, backends[name], [length for length in contexts if length <= longest])
