"""`vattn profile`."""

import asyncio
from pathlib import Path
from typing import Annotated, Any

import typer

from vattn.bench.recording import recording
from vattn.cli.options import Label, Model, Output, with_engine_flags

BATCHES = (1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 320)


@with_engine_flags
def profile(
    model: Model,
    batch: Annotated[
        list[int] | None, typer.Option(min=1, help="A batch size. May be given several times. By default, 1 to 320.")
    ] = None,
    context: Annotated[int, typer.Option(min=1, help="The mean length of the batch's requests, in tokens.")] = 1024,
    steps: Annotated[int, typer.Option(min=1, help="Steps to time at each size.")] = 64,
    output: Output = None,
    label: Label = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Measure decoding by batch size: throughput, step latency, and the rate at which it takes memory."""
    with recording(output, label or Path(model).name or model) as record:
        from vattn.bench.profile import run  # It loads torch.

        asyncio.run(run(model, settings, batch or BATCHES, context, steps, record))
