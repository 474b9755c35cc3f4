"""`vattn bench`."""

import asyncio
import logging
import math
import time
from pathlib import Path
from typing import Annotated, Any

import psutil
import typer

import vattn
from vattn.bench import results, traces, workloads
from vattn.bench.offline import Timer
from vattn.bench.recording import recording
from vattn.cli.options import ApiKey, Label, Output, with_engine_flags
from vattn.runtime.api.common.listening import find_api_key
from vattn.runtime.config import EngineConfig
from vattn.runtime.errors import ConfigError, InvalidRequestError
from vattn.runtime.sampling_params import SamplingParams
from vattn.runtime.vllm_settings import flag_spelling

log = logging.getLogger(__name__)

SERVER_ONLY = ("rate", "trace", "poisson", "duration", "max_ttft", "max_itl", "search", "vocab_size", "timeout")
CONVERSATIONS_ONLY = ("tool_time", "ramp_up")
ENGINE_ONLY = ("requests", "one_call", "temperature", "top_p", "runs")
MAX_REQUESTS_PER_RUN = 1_000_000  # All of a run's request bodies are built in memory before it starts.


def _positive(value: Any) -> Any:
    if value is not None and not all(0 < each < math.inf for each in (value if isinstance(value, list) else [value])):
        raise typer.BadParameter("It must be above 0.")
    return value


def _seconds(value: float) -> float:
    if not 0 <= value < math.inf:
        raise typer.BadParameter("It must be 0 or more.")
    return value


def _server_flag(help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="With --url", **more)


@with_engine_flags
def bench(
    context: typer.Context,
    model: Annotated[
        str | None,
        typer.Argument(help="A folder or a name on the Hub. With --url: a served name, if not the first."),
    ] = None,
    more_files: Annotated[list[Path] | None, typer.Argument(hidden=True)] = None,  # the rest of --requests FILE...
    requests: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE...", help='Workloads, one {"prompt_token_ids": [...], "max_tokens": N} a line.'),
    ] = None,
    workload: Annotated[
        list[str] | None,
        typer.Option(help=f"A built-in workload: {', '.join(workloads.NAMES)}. By default all, or with --url, chat."),
    ] = None,
    one_call: Annotated[
        bool,
        typer.Option(
            "--one-call",
            help="Submit a workload in one call, not a call a request. Its name gets +one-call.",
        ),
    ] = False,
    temperature: Annotated[float, typer.Option(help="Above 0, tokens are sampled, which shows what that costs.")] = 0.0,
    top_p: Annotated[float, typer.Option(help="The top-p to sample with, if --temperature is above 0.")] = 1.0,
    runs: Annotated[int, typer.Option(min=1, help="Times to run each workload. Plots show the median.")] = 1,
    output: Output = None,
    label: Label = None,
    url: Annotated[str | None, typer.Option(help="Measure this OpenAI-compatible server instead.")] = None,
    api_key: ApiKey = None,
    rate: Annotated[
        list[float] | None,
        _server_flag("Requests a second. May be given several times.", "--rate", "--request-rate", callback=_positive),
    ] = None,
    trace: Annotated[Path | None, _server_flag("Request lengths, and optionally times, as CSV or JSON Lines.")] = None,
    poisson: Annotated[bool, _server_flag("Send at random times even if the trace has its own.")] = False,
    duration: Annotated[float, _server_flag("Seconds for which each run sends requests.", callback=_positive)] = 30,
    tool_time: Annotated[
        float, _server_flag("For agent: the mean seconds from a reply's end to the next turn.", callback=_seconds)
    ] = 1,
    ramp_up: Annotated[
        float, _server_flag("For agent: seconds of load before each run is measured.", callback=_seconds)
    ] = 10,
    max_ttft: Annotated[
        float | None, _server_flag("A target: seconds to the first token, at the 99th percentile.", callback=_positive)
    ] = None,
    max_itl: Annotated[
        float | None, _server_flag("A target: seconds between tokens, at the 99th percentile.", callback=_positive)
    ] = None,
    search: Annotated[int, _server_flag("Further runs, to find the highest rate that meets a target.", min=0)] = 4,
    vocab_size: Annotated[int, _server_flag("Prompts are random token ids below this.", min=2, max=2**31)] = 32000,
    timeout: Annotated[float, _server_flag("Seconds of silence before a request fails.", callback=_positive)] = 300,
    *,
    settings: dict[str, Any],
) -> None:
    """Time the engine on workloads, or a server under load. Prints a JSON line for each run."""

    def is_given(name: str) -> bool:
        return bool((source := context.get_parameter_source(name)) and source.name == "COMMANDLINE")

    for name in (*SERVER_ONLY, *CONVERSATIONS_ONLY, "api_key") if url is None else (*ENGINE_ONLY, *settings):
        if is_given(name):
            raise ConfigError(f"{flag_spelling(name)} {'needs' if url is None else 'does not go with'} --url.")
    if more_files and url is not None:
        raise ConfigError("A second argument does not go with --url.")
    if url is None:
        if model is None:
            raise ConfigError("Give a MODEL to time here, or the --url of a server.")
        SamplingParams(temperature=temperature, top_p=top_p)  # This refuses bad values before the model loads.
        files, names = [*(requests or ()), *(more_files or ())], [*map(workloads.checked_name, workload or ())]
        with recording(output, label or "vattn") as record:
            return _time_engine(model, settings, files, names, runs, one_call, record, temperature, top_p)

    import uvloop

    from vattn.bench import conversations, load, remote  # They load aiohttp.

    if len(workload or ()) + bool(trace) > 1:
        raise ConfigError("--url takes one --workload, or a --trace.")
    shape = conversations.Conversations(tool_time, ramp_up) if workload == ["agent"] else None
    if not shape and (given := next(filter(is_given, CONVERSATIONS_ONLY), None)):
        raise ConfigError(f"{flag_spelling(given)} needs --workload agent.")
    rows = traces.read(trace) if trace else workloads.rows(workload[0] if workload else "chat")
    if not rate and (poisson or rows[0].time is None):
        raise ConfigError("Give a --rate in requests a second, or a --trace with timestamps to keep to.")
    if rate and max(rate) * duration > MAX_REQUESTS_PER_RUN:
        raise ConfigError(f"--rate times --duration must be at most {MAX_REQUESTS_PER_RUN:,} requests.")
    target = {name: limit for name, limit in (("ttft_p99_seconds", max_ttft), ("itl_p99_seconds", max_itl)) if limit}
    plan = load.Load(rows, rate or [None], duration, poisson, vocab_size, target, search, shape)
    with recording(output, label or remote.root_of(url)) as record:
        uvloop.run(load.run(url, find_api_key(api_key), timeout, model, plan, record))


def _time_engine(
    model: str,
    settings: dict[str, Any],
    files: list[Path],
    names: list[str],
    runs: int,
    one_call: bool,
    record: results.Record,
    temperature: float,
    top_p: float,
) -> None:
    from_files = [(path.stem, workloads.read(path)) for path in files]
    vocab_size = EngineConfig(model, **settings).read_model().vocab_size
    refused = []

    async def time_one(
        timer: Timer, name: str, workload: workloads.Workload, tool_results: workloads.ToolResults | None = None
    ) -> None:
        try:
            for _ in range(runs):
                figures = await timer.measure(workload, tool_results, one_call)
                record({"workload": f"{name}+one-call" if one_call else name, **figures})
        except InvalidRequestError as error:
            refused.append(f"{name} did not run. {error}")

    async def time_all(timer: Timer) -> None:
        await timer.warm_up(vocab_size)
        for name, workload in from_files:
            await time_one(timer, name, workload)
        for name in names or (() if files else workloads.NAMES):
            await time_one(timer, name, workloads.built_in(name, vocab_size), workloads.tool_results(name, vocab_size))

    with vattn.AsyncLLM(model, **settings | {"skip_tokenizer_init": True}) as llm:
        log.info("Ready in %.1f s. %s", time.time() - psutil.Process().create_time(), llm.start_report)
        asyncio.run(time_all(Timer(llm, temperature, top_p)))
    if refused:
        raise InvalidRequestError("\n".join(refused))
