"""Flags that several commands share, made from the declarations of the settings."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer

from vattn.runtime.config import EngineConfig, ServerLimits
from vattn.runtime.sampling_params import SamplingParams

Command = Callable[..., None]
Model = Annotated[str, typer.Argument(help="A folder, or a name on the Hugging Face Hub.", show_default=False)]
Output = Annotated[
    Path | None,
    typer.Option("--output", "-o", metavar="FILE.jsonl", help="Add the lines to this file, and draw it as FILE.png."),
]
ApiKey = Annotated[str | None, typer.Option(help="The server's key. By default, $VATTN_API_KEY or $VLLM_API_KEY.")]
Label = Annotated[str | None, typer.Option(help="What plots call this result.")]
Flag = tuple[str, Any, Any, str]  # name, type, default, help

SAMPLING: list[Flag] = [
    ("max_tokens", int | None, None, "The longest answer. By default, up to the context limit."),
    ("temperature", float, 0.0, "0 always takes the likeliest token."),
    ("top_p", float, 1.0, "Draw from the likeliest tokens that together have this probability."),
    ("top_k", int, 0, "Draw from this many of the likeliest tokens; 0 for all."),
    ("min_p", float, 0.0, "Leave out tokens that are less than this times as likely as the likeliest."),
    ("presence_penalty", float, 0.0, "Above 0, discourages tokens that the answer already has."),
    ("frequency_penalty", float, 0.0, "Above 0, discourages tokens by how often the answer has them."),
    ("repetition_penalty", float, 1.0, "Above 1, discourages tokens that have come before."),
    ("stop", list[str] | None, None, "End the answer at this text. May be given several times."),
]
SIZES = (int | str, int | str | None)
SPELLINGS = {"tensor_parallel_size": ("--tensor-parallel-size", "-tp")}


def _with_flags(
    parameter: str, flags: Sequence[Flag], build: Callable[..., Any], panel: str
) -> Callable[[Command], Command]:
    """A decorator that turns a command's `parameter` into flags, and passes it what `build` makes of them."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            value = build(**{name: arguments.pop(name) for name, *_ in flags})
            command(**arguments, **{parameter: value})

        parameters = [each for each in inspect.signature(command).parameters.values() if each.name != parameter]
        for name, kind, default, help in flags:
            flag = typer.Option(*SPELLINGS.get(name, ()), help=help, rich_help_panel=panel)
            option = Annotated[kind, flag]  # type: ignore[valid-type]
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=option)
            )
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate


def _flags_of(settings: type) -> list[Flag]:
    with_units = {
        "max_model_len",
        "max_num_batched_tokens",
        *(each.name for each in fields(settings) if each.type in SIZES),
    }
    return [
        (each.name, str | None if each.name in with_units else each.type, each.default, each.metadata["help"])
        for each in fields(settings)
        if each.name != "model"
    ]


def _checked(**settings: Any) -> dict[str, Any]:
    """Refuse a bad value now, before the command takes seconds to import torch."""
    EngineConfig("any model", **settings)
    return settings


with_engine_flags = _with_flags("settings", _flags_of(EngineConfig), _checked, "Engine")
with_limit_flags = _with_flags("limits", _flags_of(ServerLimits), ServerLimits, "Limits")
with_sampling_flags = _with_flags("params", SAMPLING, SamplingParams, "Sampling")
