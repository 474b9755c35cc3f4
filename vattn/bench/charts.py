"""What is drawn for each kind of measurement."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal


def _with_binary_unit(value: float, units: tuple[str, ...]) -> str:
    power = min(max(int(value).bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{value / 1024**power:.4g}{units[power]}"


def tokens(value: float) -> str:
    return _with_binary_unit(value, ("", "K", "M"))


def size(value: float) -> str:
    return _with_binary_unit(value, (" B", " KiB", " MiB", " GiB"))


def plain(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


@dataclass(frozen=True)
class Panel:
    """One plot of a chart: field `y` against the chart's `x`. Where lines share an `x`, their median is drawn."""

    title: str  # {} is replaced by the value of the `split` field.
    y: str
    scale: float = 1
    split: str | None = None  # If set, each value of this field gets a panel of its own.
    log: bool = False


@dataclass(frozen=True)
class Chart:
    x: str
    x_title: str
    panels: tuple[Panel, ...]
    # "log2" is lines over a logarithmic x axis. For "steps", `y` is a list with a value for each engine step.
    form: Literal["lines", "log2", "bars", "steps"] = "lines"
    series: tuple[str, ...] = ("label",)  # the fields that tell one curve or colour from another
    tick: Callable[[float], str] = plain
    columns: int = 3


CHARTS = {
    "workload": Chart("workload", "", (Panel("Seconds (lower is better)", "seconds"),), "bars"),
    "load": Chart(
        "rate",
        "requests a second",
        (
            Panel("First token, median, ms", "ttft_p50_seconds", 1e3, log=True),
            Panel("Between tokens, median, ms", "itl_p50_seconds", 1e3),
            Panel("Output tokens a second", "output_tokens_per_second"),
            Panel("First token, 99th percentile, ms", "ttft_p99_seconds", 1e3, log=True),
            Panel("Between tokens, 99th percentile, ms", "itl_p99_seconds", 1e3),
            Panel("A request's mean gap, 99th percentile, ms", "tpot_p99_seconds", 1e3),
            Panel("Failed requests", "failed"),
        ),
    ),
    "profile": Chart(
        "batch",
        "requests in the batch",
        (
            Panel("Decode throughput, tokens a second", "tokens_per_second"),
            Panel("Step latency, ms", "step_seconds", 1e3),
            Panel("Physical allocation, MB a second", "allocated_bytes_per_second", 1e-6),
        ),
    ),
    "call": Chart(
        "page_bytes",
        "page size",
        (Panel("Median, µs", "median_seconds", 1e6, log=True), Panel("Slowest, µs", "max_seconds", 1e6, log=True)),
        "log2",
        ("label", "call"),
        size,
    ),
    "attention": Chart(
        "context",
        "tokens of context",
        (
            Panel("Prefill of {}, TFLOP/s", "flops_per_second", 1e-12, "case"),
            Panel("Decode of {}, GB/s", "bytes_per_second", 1e-9, "case"),
        ),
        "log2",
        ("label", "kernel"),
        tokens,
        columns=2,
    ),
    "steps": Chart(
        "", "decoding step", (Panel("Step latency in ms, {}", "step_seconds", 1e3, "label"),), "steps", ("mapping",)
    ),
    "first_token": Chart(
        "situation",
        "",
        (Panel("First token after {} prompt tokens, ms", "seconds", 1e3, "prompt_tokens"),),
        "bars",
        ("label", "policy"),
    ),
    "layout": Chart(
        "label",
        "",
        (
            Panel("{}: unused memory, %", "unused_share", 100, "trace"),
            Panel("{}: greatest batch", "greatest_batch", 1, "trace"),
        ),
        "bars",
        ("layout",),
    ),
}
