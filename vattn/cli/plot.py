"""`vattn plot`."""

from pathlib import Path
from typing import Annotated

import typer

from vattn.bench import plots, results
from vattn.runtime.errors import ConfigError


def plot(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="[LABEL=]FILE...",
            help="Saved JSON Lines. A LABEL names all results of its file.",
            show_default=False,
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="PICTURE", help="A .png, .svg or .pdf file.")],
    title: Annotated[str | None, typer.Option(help="A heading, such as the model and the hardware.")] = None,
    baseline: Annotated[
        str | None,
        typer.Option(metavar="LABEL", help="Compare workloads with this result, not with the first."),
    ] = None,
) -> None:
    """Draw saved measurements, alone or several in one plot."""
    lines = [line for label, path in map(results.split_label, files) for line in results.read(path, label)]
    if baseline is not None:
        if baseline not in (labels := dict.fromkeys(str(line["label"]) for line in lines)):
            raise ConfigError(f"--baseline must be one of the labels {', '.join(labels)}, not {baseline!r}.")
        lines.sort(key=lambda line: str(line["label"]) != baseline)
    plots.draw(lines, output, title)
