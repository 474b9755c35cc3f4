"""Statistics for Prometheus.

Every metric of an engine has the prefix `vattn:`. One that vLLM also has keeps vLLM's name, and is exported a second
time under `vllm:`, for the dashboards, autoscalers and gateways that were made for vLLM.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from vattn.runtime.api.http.access import Outcome
from vattn.runtime.multimodel.policy import State
from vattn.runtime.multimodel.reports import ModelReport, SharingReport
from vattn.runtime.scheduling.stats import Histogram, Stats

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
LABELS = ["model_name", "engine"]
FINISH_REASONS = ("stop", "length", "abort", "error")
VLLM_BLOCK_TOKENS = 16  # vattn's cache has no blocks, so its size is given in blocks of vLLM's usual size.
NOT_COUNTED_BY_VLLM = ("/health", "/metrics", "/ping", "/version")

Numbers = dict[str, tuple[Callable[[Stats], float], str]]  # by name: how to read the value, and its help
GAUGES: Numbers = {
    "num_requests_running": (lambda s: s.running, "Requests in the batch."),
    "num_requests_waiting": (lambda s: s.waiting, "Requests that wait for a slot or for memory."),
    "kv_cache_usage_perc": (
        lambda s: s.running_bytes / max(s.ceiling_bytes, 1),
        "The share of the cache's ceiling that running requests hold, from 0 to 1.",
    ),
}
OWN_GAUGES: Numbers = {
    "kv_cache_reserved_bytes": (lambda s: s.reserved_bytes, "Addresses reserved for one worker's cache."),
    "kv_cache_ceiling_bytes": (lambda s: s.ceiling_bytes, "The most memory that one worker's cache may take."),
    "kv_cache_pool_bytes": (lambda s: s.pool_bytes, "Physical memory that it holds, mapped or not yet mapped."),
    "kv_cache_mapped_bytes": (lambda s: s.mapped_bytes, "Mapped for running requests and cached prefixes."),
    "kv_cache_running_bytes": (lambda s: s.running_bytes, "Mapped for running requests."),
    "kv_cache_live_bytes": (lambda s: s.live_bytes, "Filled by running requests' tokens and states."),
    "recurrent_state_bytes": (lambda s: s.running * s.state_bytes, "Of that, running requests' recurrent states."),
    "snapshots": (lambda s: s.snapshots, "Cached points that a recurrent state or a sliding window can resume from."),
    "snapshot_state_bytes": (lambda s: s.snapshots * s.state_bytes, "The recurrent states of those snapshots."),
    "lora_adapters": (lambda s: s.adapters, "LoRA adapters on the device."),
    "lora_adapter_bytes": (lambda s: s.adapter_bytes, "What those adapters take of one worker's pool."),
}
COUNTERS: Numbers = {
    "prompt_tokens": (lambda s: s.prompt_tokens, "Prompt tokens of admitted requests."),
    "generation_tokens": (lambda s: s.generation_tokens, "Tokens generated."),
    "prefix_cache_queries": (lambda s: s.prompt_tokens, "Prompt tokens that the prefix cache might have had."),
    "prefix_cache_hits": (lambda s: s.cached_tokens, "Prompt tokens that the prefix cache had."),
    "num_preemptions": (lambda s: s.preemptions, "Requests put back in the queue because memory ran out."),
}
OWN_COUNTERS: Numbers = {
    "worker_restarts": (lambda s: s.restarts, "Times that new workers took over from lost ones."),
    "steps": (lambda s: s.steps, "Steps run."),
    "mapping_stalls": (lambda s: s.stalled_steps, "Steps that waited for their pages."),
    "mapping_stall_seconds": (lambda s: s.stalled_seconds, "Time that the device spent waiting for pages."),
}
SPECULATION_COUNTERS: Numbers = {
    "spec_decode_num_drafts": (lambda s: s.drafts, "Times that a request had draft tokens in a step."),
    "spec_decode_num_draft_tokens": (lambda s: s.draft_tokens, "Draft tokens that were verified."),
    "spec_decode_num_accepted_tokens": (lambda s: s.accepted_tokens, "Draft tokens that were accepted."),
}
TRANSFER_COUNTERS: Numbers = {
    "kv_transfers": (lambda s: s.transfers, "Prompts whose cache was sent, or received, to the end."),
    "kv_transfer_tokens": (lambda s: s.transferred_tokens, "Tokens whose cache was sent, or received."),
    "kv_transfer_seconds": (lambda s: s.transfer_seconds, "Time from those prompts' admission to their last piece."),
    "kv_transfer_fallbacks": (lambda s: s.transfer_fallbacks, "Long prompts that a decode replica had to compute."),
}
HISTOGRAMS: dict[str, tuple[Callable[[Stats], Histogram], str]] = {
    "request_queue_time_seconds": (lambda s: s.queue_time, "From arrival to admission."),
    "time_to_first_token_seconds": (lambda s: s.time_to_first_token, "From arrival to the first token."),
    "inter_token_latency_seconds": (lambda s: s.time_between_tokens, "From one token to the next."),
    "e2e_request_latency_seconds": (lambda s: s.request_time, "From arrival to the end."),
    "request_prefill_time_seconds": (lambda s: s.prefill_time, "From admission to the first token."),
    "request_decode_time_seconds": (lambda s: s.decode_time, "From the first token to the last."),
    "request_inference_time_seconds": (lambda s: s.inference_time, "From admission to the last token."),
    "request_time_per_output_token_seconds": (lambda s: s.time_per_output_token, "Each request's mean between tokens."),
    "iteration_tokens_total": (lambda s: s.step_tokens, "Tokens that a step computes."),
    "request_max_num_generation_tokens": (lambda s: s.longest_choice_tokens, "Each prompt's longest output."),
    "request_prompt_tokens": (lambda s: s.request_prompt_tokens, "Prompt lengths of finished requests."),
    "request_generation_tokens": (lambda s: s.request_generation_tokens, "Output lengths of finished requests."),
}
# A server has these only if it has several models.
ModelNumbers = dict[str, tuple[Callable[[ModelReport], float], str]]
MODEL_GAUGES: ModelNumbers = {
    "model_weight_bytes": (lambda m: m.weight_bytes, "What the model's weights take on each device, when awake."),
    "model_device_weight_bytes": (lambda m: m.device_bytes, "What they take on each device now."),
    "model_host_weight_bytes": (lambda m: m.host_bytes, "What they take in host memory now."),
    "model_calls_waiting": (lambda m: m.waiting, "Calls that wait for the model's turn."),
}
MODEL_COUNTERS: ModelNumbers = {
    "model_wakes": (lambda m: m.switches.wakes, "Times that the model woke."),
    "model_failed_wakes": (lambda m: m.switches.failed_wakes, "Times that it could not."),
    "model_wake_seconds": (lambda m: m.switches.wake_seconds, "Time that it took to wake."),
}


def _add_histogram(family: HistogramMetricFamily, labels: list[str], histogram: Histogram) -> None:
    bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
    family.add_metric(labels, [*zip(bounds, itertools.accumulate(histogram.counts), strict=True)], histogram.total)


@dataclass
class Snapshot(Collector):
    model_name: str
    engines: Mapping[str, Stats]
    server_name: str
    request_counts: Mapping[Outcome, int]
    sharing: Sequence[SharingReport] | None = None  # With several models. It says whose each engine is.

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        transfers = TRANSFER_COUNTERS if any(each.role for each in self.engines.values()) else {}
        yield from self._engine_metrics("vattn:", GAUGES | OWN_GAUGES, COUNTERS | OWN_COUNTERS | transfers)
        yield from self._engine_metrics("vllm:", GAUGES, COUNTERS)
        yield self._cache_config()
        if self.sharing:
            yield from self._model_metrics(self.sharing)
            yield from self._budget_metrics(self.sharing)
        yield from self._http_metrics()

    def _labelled_engines(self) -> list[tuple[list[str], Stats]]:
        if self.sharing is None:
            return [([self.model_name, engine], stats) for engine, stats in self.engines.items()]
        pairs = ((model.name, engine) for each in self.sharing for model in each.models for engine in model.engines)
        return [([name, engine], self.engines[engine]) for name, engine in pairs if engine in self.engines]

    def _engine_metrics(self, prefix: str, gauges: Numbers, counters: Numbers) -> Iterator[Metric]:
        engines = self._labelled_engines()
        speculates = any(stats.accepted_by_position for _, stats in engines)
        counters = counters | SPECULATION_COUNTERS if speculates else counters
        for kind, table in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, (read, help) in table.items():
                family = kind(prefix + name, help, labels=LABELS)
                for labels, stats in engines:
                    family.add_metric(labels, read(stats))
                yield family

        if speculates:
            name, help = prefix + "spec_decode_num_accepted_tokens_per_pos", "Accepted tokens, by place in the draft."
            by_position = CounterMetricFamily(name, help, labels=[*LABELS, "position"])
            for labels, stats in engines:
                for position, count in enumerate(stats.accepted_by_position):
                    by_position.add_metric([*labels, str(position)], count)
            yield by_position

        ended = CounterMetricFamily(prefix + "request_success", "Requests ended.", labels=[*LABELS, "finished_reason"])
        for labels, stats in engines:
            for reason in sorted({*FINISH_REASONS, *stats.finished}):
                ended.add_metric([*labels, reason], stats.finished[reason])
        yield ended

        for name, (pick, help) in HISTOGRAMS.items():
            histograms = HistogramMetricFamily(prefix + name, help, labels=LABELS)
            for labels, stats in engines:
                _add_histogram(histograms, labels, pick(stats))
            yield histograms

    def _model_metrics(self, sharing: Sequence[SharingReport]) -> Iterator[Metric]:
        """A model with data-parallel replicas has the label of its first engine."""
        models = [([model.name, model.engines[0]], model) for each in sharing for model in each.models]
        for kind, table in ((GaugeMetricFamily, MODEL_GAUGES), (CounterMetricFamily, MODEL_COUNTERS)):
            for name, (read, help) in table.items():
                family = kind(f"vattn:{name}", help, labels=LABELS)
                for labels, model in models:
                    family.add_metric(labels, read(model))
                yield family
        states = GaugeMetricFamily("vattn:model_state", "1 for the model's state.", labels=[*LABELS, "state"])
        waits = HistogramMetricFamily("vattn:model_wait_seconds", "A call's wait for its model.", labels=LABELS)
        for labels, model in models:
            for state in State:
                states.add_metric([*labels, state.value], model.state == state)
            _add_histogram(waits, labels, model.switches.wait_time)
        yield from (states, waits)

    def _budget_metrics(self, sharing: Sequence[SharingReport]) -> Iterator[Metric]:
        """The label `engine` is that of the first model, and tells Serve's replicas apart."""
        help = "The most that weights may take on a device, or in host memory."
        budgets = GaugeMetricFamily("vattn:weight_budget_bytes", help, labels=["engine", "memory"])
        for each in sharing:
            for memory, size in (each.max_awake_bytes | {"host": each.max_host_bytes}).items():
                budgets.add_metric([each.models[0].engines[0], memory], size)
        yield budgets

    def _cache_config(self) -> Metric:
        """The Kubernetes inference gateway learns from this how many tokens an engine can cache."""
        labels = ["engine", "block_size", "num_gpu_blocks"]
        family = GaugeMetricFamily("vllm:cache_config_info", "The cache's ceiling, as blocks of tokens.", labels=labels)
        for engine, stats in self.engines.items():
            blocks = stats.ceiling_bytes // max(stats.token_bytes * VLLM_BLOCK_TOKENS, 1)  # An encoder has no cache.
            family.add_metric([engine, str(VLLM_BLOCK_TOKENS), str(blocks)], 1)
        return family

    def _http_metrics(self) -> Iterator[Metric]:
        labels = ["model_name", "server", "method", "route", "status"]
        exact = CounterMetricFamily("vattn:http_requests", "HTTP requests.", labels=labels)
        grouped = Counter[tuple[str, str, str]]()
        for (method, route, status), count in self.request_counts.items():
            exact.add_metric([self.model_name, self.server_name, method, route, str(status)], count)
            if not route.startswith(NOT_COUNTED_BY_VLLM):
                grouped[method, route, f"{status // 100}xx"] += count
        yield exact

        labels = ["server", "method", "handler", "status"]
        vllms = CounterMetricFamily("http_requests", "HTTP requests, apart from probes and scrapes.", labels=labels)
        for values, count in grouped.items():
            vllms.add_metric([self.server_name, *values], count)
        yield vllms
