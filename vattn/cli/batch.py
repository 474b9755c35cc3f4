"""`vattn batch`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from vattn.cli.options import Model, with_engine_flags
from vattn.runtime.config import EngineConfig
from vattn.runtime.errors import ConfigError


def _path(flag: str, text: str, dash: str) -> Path:
    if "://" in text:  # As a path, this would name a local folder called "s3:".
        raise ConfigError(f"{flag} must be a path, not a URL. Copy the file, or mount its storage.")
    return Path(os.path.expanduser(dash if text == "-" else text))


@with_engine_flags
def batch(
    model: Model,
    input_file: Annotated[
        str,
        typer.Option(
            "--input-file",
            "-i",
            metavar="FILE",
            help='OpenAI\'s batch format, or one {"prompt": ...} or {"messages": ...} a line. - is standard input.',
        ),
    ],
    output_file: Annotated[
        str, typer.Option("--output-file", "-o", metavar="FILE", help="Gets a row for each line, in the same order.")
    ],
    served_model_name: Annotated[
        list[str] | None, typer.Option(help="Names that the lines may give as their model, besides MODEL.")
    ] = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Answer a file of requests. If it is stopped, run it again and it resumes."""
    config = EngineConfig.of(model, **settings)
    paths = _path("--input-file", input_file, "/dev/stdin"), _path("--output-file", output_file, "/dev/stdout")

    from vattn.deploy.batch.job import run_job  # It loads torch.

    run_job(config, *paths, [*(served_model_name or ()), model])
