"""A job from start to end. All that can refuse it comes before the weights are loaded."""

import asyncio
import contextlib
import logging
import os
import socket
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from vattn.deploy.batch.answering import Answerer
from vattn.deploy.batch.dispatch import Answers, Dispatcher
from vattn.deploy.batch.entries import parse, read_entries
from vattn.deploy.batch.identity import identify
from vattn.deploy.batch.output import Output, check_place, open_output
from vattn.deploy.batch.progress import Progress
from vattn.deploy.batch.reading import Input, open_input
from vattn.runtime.config import EngineConfig
from vattn.runtime.errors import ConfigError, EngineError, InvalidRequestError
from vattn.runtime.executors.settings import with_worker_process

log = logging.getLogger(__name__)

RESUMABLE = "The rows so far are kept; run the same command again to resume."


def run_job(
    config: EngineConfig, input_path: Path, output_path: Path, model_names: Sequence[str], engine_count: int = 1
) -> None:
    check_place(output_path, input_path)
    with contextlib.ExitStack() as stack:
        lines = stack.enter_context(open_input(input_path))
        _check_has_requests(lines)
        identity = identify(input_path, lines.sha256, config)
        entries = stack.enter_context(contextlib.closing(read_entries(lines)))
        stack.enter_context(_telling_how_to_resume())
        output = stack.enter_context(open_output(output_path, identity, entries))
        if output.rows < lines.count:
            if output.rows:
                log.info("Resuming after %d of %d rows.", output.rows, lines.count)
            engines = stack.enter_context(_engines(config, model_names, output.job_id, engine_count))
            progress = stack.enter_context(contextlib.closing(Progress(lines.count, output.rows)))
            asyncio.run(Dispatcher(engines, output, progress).run(entries))
        else:
            log.info("Nothing is left to do.")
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
def _engines(config: EngineConfig, model_names: Sequence[str], job_id: str, count: int) -> Iterator[Sequence[Answers]]:
    if count == 1:
        with contextlib.closing(Answerer(_placed(config), model_names, job_id)) as engine:
            yield [engine]
    else:
        from vattn.deploy.batch.parallel import engines_on_ray

        with engines_on_ray(config, model_names, job_id, count) as engines:
            yield engines


def _placed(config: EngineConfig) -> EngineConfig:
    """A Ray job that was given no GPU of its own asks the cluster for one: it runs on the head, which may have none."""
    gpuless_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and not os.environ.get("CUDA_VISIBLE_DEVICES")
    if gpuless_job and config.distributed_executor_backend == "auto" and config.device in ("auto", "cuda"):
        return replace(config, distributed_executor_backend="ray")
    return with_worker_process(config)


@contextlib.contextmanager
def _telling_how_to_resume() -> Iterator[None]:
    try:
        yield
    except EngineError as error:
        raise EngineError(f"{str(error).rstrip('.')}. {RESUMABLE}") from error
    except KeyboardInterrupt:
        log.info("Interrupted. %s", RESUMABLE)
        raise


def _report(output: Output) -> None:
    place = f"{os.path.abspath(output.path)} on {socket.gethostname()}"  # under Ray, it may not be the user's machine
    log.info("Done: %d answered and %d failed, in %s.", output.rows - output.failed, output.failed, place)
    # It may quote the line, which must not write lines of the log or steer a terminal.
    first = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(output.first_error))
    if output.failed == output.rows:
        raise InvalidRequestError(
            f"Every line failed. {first} Error rows are kept, so delete {output.path} to try them again."
        )
    if output.failed:
        log.warning("The first that failed: %s", first)
