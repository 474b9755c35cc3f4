"""Runs a batch job from start to end. Every check that can refuse the job comes before the weights are loaded."""

import asyncio
import contextlib
import itertools
import logging
import os
import socket
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from vattn.deploy.batch.answering import Answerer
from vattn.deploy.batch.dispatch import AnsweringEngine, Dispatcher
from vattn.deploy.batch.entries import parse, read_entries
from vattn.deploy.batch.identity import identify
from vattn.deploy.batch.output import Output, check_output_path, open_output
from vattn.deploy.batch.progress import Progress
from vattn.deploy.batch.reading import Input, open_input
from vattn.deploy.batch.stopping import exiting_on_sigterm, explaining_stops
from vattn.runtime.config import EngineConfig
from vattn.runtime.errors import ConfigError, InvalidRequestError
from vattn.runtime.executors.settings import with_worker_process
from vattn.runtime.multimodel.settings import ModelSpec, check_adapter_names

log = logging.getLogger(__name__)


def run_job(config: EngineConfig, input_path: Path, output_path: Path, model_names: Sequence[str]) -> None:
    check_adapter_names([ModelSpec(config, list(model_names))])
    check_output_path(output_path, input_path)
    with contextlib.ExitStack() as stack:
        lines = stack.enter_context(open_input(input_path))
        _check_has_requests(lines)
        identity = identify(input_path, lines.sha256, config)
        entries = stack.enter_context(contextlib.closing(read_entries(lines)))
        output = stack.enter_context(open_output(output_path, identity, entries))
        stack.enter_context(explaining_stops(lines, output))
        stack.enter_context(exiting_on_sigterm(lines, output))
        unanswered = output.unanswered()
        if first := next(unanswered, None):
            if output.saved_rows:
                log.info("Resuming after %d of %d rows.", output.saved_rows, lines.count)
            engines = stack.enter_context(_engines(config, model_names, output.job_id))
            stack.enter_context(
                exiting_on_sigterm(lines, output)
            )  # again, since connecting to Ray replaces the handler
            progress = stack.enter_context(contextlib.closing(Progress(lines.count, output.saved_rows)))
            asyncio.run(Dispatcher(engines, output, progress).run(itertools.chain([first], unanswered)))
            summary = progress.summary()
        else:
            summary = "Nothing is left to do."
        output.sync()
        if lines.has_changed():
            log.warning("%s was changed while the job ran. The rows answer its earlier content.", input_path)
    log.info("%s", summary)
    _report(output)


def _check_has_requests(lines: Input) -> None:
    if not lines.count:
        raise ConfigError(f"{lines.path} holds no requests.")
    if not any(parse(line).url for line in lines):
        first = parse(next(iter(lines)))
        raise ConfigError(
            f"No line of {lines.path} is a request. It must be JSON Lines, uncompressed, with one object a line. "
            f"Line {first.line}: {first.fault}"
        )


@contextlib.contextmanager
def _engines(config: EngineConfig, model_names: Sequence[str], job_id: str) -> Iterator[Sequence[AnsweringEngine]]:
    if config.data_parallel_size == 1:
        with contextlib.closing(Answerer(_with_executor_chosen(config), model_names, job_id)) as engine:
            yield [engine]
    else:
        from vattn.deploy.batch.parallel import engines_on_ray  # it loads Ray

        with engines_on_ray(config, model_names, job_id) as engines:
            yield engines


def _with_executor_chosen(config: EngineConfig) -> EngineConfig:
    """Choose where a single engine's worker runs.

    A Ray job that was given no GPU of its own asks the cluster for one, since it runs on the head, which may have none.
    """
    ray_job_without_gpu = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and not os.environ.get("CUDA_VISIBLE_DEVICES")
    if ray_job_without_gpu and config.distributed_executor_backend == "auto" and config.device in ("auto", "cuda"):
        return replace(config, distributed_executor_backend="ray")
    return with_worker_process(config)


def _report(output: Output) -> None:
    place = f"{os.path.abspath(output.path)} on {socket.gethostname()}"  # under Ray, it may not be the user's machine
    log.info("Done: %d answered and %d failed, in %s.", output.rows - output.failed, output.failed, place)
    # The error may quote the input. Control characters are escaped, so that it cannot forge log lines or escape codes.
    first = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(output.first_error))
    if output.failed == output.rows:
        raise InvalidRequestError(
            f"Every line failed. {first} Error rows are kept, so delete {output.path} to try them again."
        )
    if output.failed:
        log.warning("The first that failed: %s", first)
