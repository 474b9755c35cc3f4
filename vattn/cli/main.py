"""Puts the subcommands together, and shows a user's mistake without a traceback."""

import io
import logging
import os
import sys

import typer

from vattn.cli.batch import batch
from vattn.cli.bench import bench
from vattn.cli.plot import plot
from vattn.cli.profile import profile
from vattn.cli.serve import serve
from vattn.cli.text import chat, generate
from vattn.cli.top import top
from vattn.cli.vllm_syntax import EPILOG, EngineCommand
from vattn.runtime.errors import EngineError, VattnError
from vattn.runtime.version import __version__

# Typer's pretty tracebacks print local variables, and printing a virtual tensor reads unmapped pages, which crashes.
app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"token_normalize_func": lambda flag: flag.replace("_", "-")},  # vLLM takes both spellings
)
for command in (generate, chat, serve, top, batch, bench, profile, plot):
    starts_an_engine = command not in (top, plot)
    app.command(cls=EngineCommand if starts_an_engine else None, epilog=EPILOG if starts_an_engine else None)(command)


@app.callback(invoke_without_command=True)
def _root(version: bool = typer.Option(False, "--version", help="Show the version and exit.")) -> None:
    """Run and serve language models, with the KV cache in virtual memory."""
    if version:
        print(__version__)
        raise typer.Exit


def main(commands: typer.Typer = app, name: str = "vattn") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("vattn: %(message)s"))
    logging.getLogger("vattn").addHandler(handler)
    logging.getLogger("vattn").setLevel(logging.INFO)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model may write characters that the terminal's encoding lacks.
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # Commands refuse bad bytes with an error of their own.
    try:
        commands(prog_name=name)
    except VattnError as error:
        print(f"vattn: error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, EngineError) else 2)
