"""The vAttention paper's allocation study: how fast a decoding batch makes tokens, and how fast it takes memory."""

import asyncio
import contextlib
import logging
import random
import statistics
import time
from collections.abc import AsyncGenerator, Sequence
from typing import Any

import torch

from vattn.bench.results import Line, Record, hardware
from vattn.kvmem import KVCache
from vattn.kvmem.sizes import format_size
from vattn.runtime.config import EngineConfig
from vattn.runtime.errors import ConfigError, EngineError
from vattn.runtime.executors.settings import local_device
from vattn.runtime.frontend.async_llm import AsyncLLM
from vattn.runtime.outputs import RequestOutput
from vattn.runtime.sampling_params import SamplingParams
from vattn.runtime.scheduling.stats import Stats

log = logging.getLogger(__name__)

# Prefill maps pages up to the end of a tile. Prompts are whole tiles, so that it maps none that decoding would then
# find ready, which would lower the measured rate of allocation.
TILE_TOKENS = 128
SETTLE_STEPS = 3  # These are not timed, as they may have been in flight when the last prefill ended.
HEADROOM_TOKENS = 64  # The cache must have room for this many more tokens of each request than its context.
MAX_STEPS_WITHOUT_ADMISSION = 100  # After this many, the waiting requests are taken not to fit.
MAPPING_TEST_BYTES = 512 << 20


class GrowingBatch:
    """Requests with random prompts that decode until the batch is closed. More can be added, and none is replaced."""

    def __init__(self, llm: AsyncLLM, vocab_size: int) -> None:
        self._llm, self._ids, self._rng = llm, range(vocab_size), random.Random(0)
        self._first: AsyncGenerator[RequestOutput, None] | None = None  # Its stream yields a token at every step.
        self._others: list[asyncio.Task[object]] = []
        self._before = llm.stats()
        self.size = 0

    def tokens(self, stats: Stats) -> int:
        """The sum of the requests' lengths when `stats` was read."""
        before = self._before
        return stats.prompt_tokens + stats.generation_tokens - before.prompt_tokens - before.generation_tokens

    async def grow(self, lengths: Sequence[int]) -> int | None:
        """Add prompts of these lengths. Returns the number of steps until all decode, or None if they do not fit."""
        prompts = [self._rng.choices(self._ids, k=length) for length in lengths]
        self.size += len(prompts)
        # All get the same max_tokens. Otherwise the scheduler would delay those with the shorter outputs.
        room = max(self._llm.max_model_len - max(lengths), 1)
        params = SamplingParams(temperature=0, max_tokens=room, ignore_eos=True, detokenize=False)
        self._first = self._first or self._llm.stream(prompts.pop(), params)
        if prompts:
            self._others.append(asyncio.create_task(self._llm.generate(prompts, params)))
        start = last_admission = self._llm.stats()
        while True:
            await self.step()
            stats = self._llm.stats()
            if sum(stats.time_to_first_token.counts) - sum(self._before.time_to_first_token.counts) == self.size:
                return stats.steps - start.steps
            if not stats.waiting or stats.running != last_admission.running:
                last_admission = stats
            stuck = stats.steps - last_admission.steps > MAX_STEPS_WITHOUT_ADMISSION
            if stuck or stats.preemptions > self._before.preemptions:
                return None

    async def step(self) -> int:
        """Wait for a step. Returns how many have ended since the last call."""
        assert self._first
        piece = await anext(self._first)
        for task in self._others:
            if task.done():
                task.result()
        if piece.outputs[0].finish_reason == "error":
            raise EngineError(str(piece.outputs[0].stop_reason))
        if piece.finished:
            raise ConfigError(
                f"The first request has reached the context limit of {self._llm.max_model_len} tokens. "
                "Lower --context or --steps, or ask for fewer batch sizes."
            )
        return len(piece.outputs[0].token_ids)

    async def time_steps(self, count: int) -> list[float]:
        """The seconds of each of the next `count` steps, or of a few more."""
        seconds: list[float] = []
        last = time.perf_counter()
        while len(seconds) < count:
            steps, now = await self.step(), time.perf_counter()
            seconds += [(now - last) / steps] * steps
            last = now
        return seconds

    async def aclose(self) -> None:
        for task in self._others:
            task.cancel()
        await asyncio.gather(*self._others, return_exceptions=True)
        if self._first:
            await self._first.aclose()


async def run(
    model: str, settings: dict[str, Any], sizes: Sequence[int], context: int, steps: int, record: Record
) -> None:
    settings = settings | {"skip_tokenizer_init": True, "enable_prefix_caching": False}
    settings["max_num_seqs"] = settings["max_num_seqs"] or max(sizes)
    config = EngineConfig.of(model, **settings)
    if config.data_parallel_size > 1:
        raise ConfigError("A profile times the steps of one engine. Leave out --data-parallel-size.")
    shape = config.read_model()
    if shape.pooling:
        raise ConfigError(f"{model} is a pooling model, and a profile measures generation.")
    device = local_device(config)
    async with AsyncLLM(model, **settings) as llm:
        if context >= llm.max_model_len:
            raise ConfigError(f"--context must be below the context limit of {llm.max_model_len} tokens.")
        stats, max_num_seqs = llm.stats(), config.step_limits(device != "cpu")[0]
        tokens = stats.ceiling_bytes // stats.token_bytes
        record(
            {"kind": "fit", "hardware": hardware(device), "workers": config.tensor_parallel_size}
            | {"token_bytes": stats.token_bytes, "pool_tokens": tokens, "requests": tokens // context}
        )
        fits = tokens // (context + steps // 2 + HEADROOM_TOKENS)
        max_batch = min(fits, max_num_seqs)
        if not max_batch:
            raise ConfigError(f"The cache has room for {tokens} tokens. Lower --context, or raise --kv-cache-memory.")
        async with contextlib.aclosing(GrowingBatch(llm, shape.vocab_size)) as batch:
            lines = []
            async for line in _sweep(llm, batch, sorted({min(size, max_batch) for size in sizes}), context, steps):
                lines.append(line)
                record(line)
    largest = max((line["batch"] for line in lines), default=0)
    limit = None if largest == max(sizes) else "--max-num-seqs" if largest == max_num_seqs < fits else "memory"
    if limit:
        log.warning("The sweep stops at %d requests, for %s. The cache holds %d tokens.", largest, limit, tokens)
    peak = max((line["allocated_bytes_per_second"] for line in lines), default=0)
    mapping_rate = _mapping_rate(config, shape.layers, stats, device)
    record(
        {"kind": "allocation", "largest_batch": largest, "stopped_by": limit}
        | {"peak_bytes_per_second": peak, "kvmem_bytes_per_second": mapping_rate}
    )
    log.info(
        "A token takes %s, and %d fit: %d requests of %d. Decoding took at most %.0f MB/s, and kvmem maps %.0f.",
        *(format_size(stats.token_bytes), tokens, tokens // context, context, peak / 1e6, mapping_rate / 1e6),
    )


async def _sweep(
    llm: AsyncLLM, batch: GrowingBatch, sizes: Sequence[int], context: int, steps: int
) -> AsyncGenerator[Line, None]:
    """Grow the batch to each size in turn, and time its decoding.

    The older requests have grown past `context`, so new ones get shorter prompts, which keeps the mean at `context`.
    """
    unit, steps_per_request = min(TILE_TOKENS, max(context // 8, 1)), 0.0
    for size in sizes:
        count = size - batch.size
        # The tokens that the batch will generate until the middle of the timed steps.
        future_tokens = size * (SETTLE_STEPS + steps / 2) + (batch.size + count / 2) * count * steps_per_request
        units = round(max(size * context - batch.tokens(llm.stats()) - future_tokens, count * context / 4) / unit)
        prefill_steps = await batch.grow([max((units + index) // count, 1) * unit for index in range(count)])
        if prefill_steps is None:
            return
        steps_per_request = max(prefill_steps - SETTLE_STEPS, 0) / count
        await batch.time_steps(SETTLE_STEPS)
        before, start = llm.stats(), time.perf_counter()
        each = await batch.time_steps(steps)
        after, seconds = llm.stats(), time.perf_counter() - start
        if after.running < size or after.preemptions > before.preemptions:
            return
        yield {
            "kind": "profile",
            "batch": size,
            "mean_context": round((batch.tokens(before) + batch.tokens(after)) / 2 / size),
            "tokens_per_second": round((after.generation_tokens - before.generation_tokens) / seconds, 1),
            "step_seconds": round(statistics.median(each), 6),
            "allocated_bytes_per_second": max(round((after.running_bytes - before.running_bytes) / seconds), 0),
            "mapping_wait_seconds": round(after.stalled_seconds - before.stalled_seconds, 6),
        }


def _mapping_rate(config: EngineConfig, layers: int, stats: Stats, device: str) -> int:
    """The bytes a second that kvmem creates and maps as small pages on an idle device, as the median of three runs."""
    tokens, rates = max(min(MAPPING_TEST_BYTES, stats.ceiling_bytes) // stats.token_bytes, 1), []
    for _ in range(3):
        with KVCache(
            layers=layers,
            kv_heads=1,
            head_dim=stats.token_bytes // (2 * layers),
            dtype=torch.uint8,
            max_requests=1,
            max_tokens=tokens,
            device=device,
            layout=config.kv_layout,
            page_size=config.page_size,
            background_mapping=False,
            eager_allocation=False,
        ) as cache:
            req_id, start = cache.take(), time.perf_counter()
            cache.step({req_id: tokens})
            rates.append(cache.mapped_bytes / (time.perf_counter() - start))
    return round(statistics.median(rates))
