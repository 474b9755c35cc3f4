"""Flags that several commands share, made from the declarations of the settings."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from vattn.runtime import setting_values as parse
from vattn.runtime.config import EngineConfig, HttpSettings, ServerLimits, UpdateSettings
from vattn.runtime.multimodel.settings import SharingSettings, size_or_zero
from vattn.runtime.sampling_params import SamplingParams
from vattn.runtime.vllm_flags import FLAGS, RENAMED, SHORT_SPELLINGS, Arity
from vattn.runtime.vllm_settings import flag_spelling

Command = Callable[..., None]
Model = Annotated[str, typer.Argument(help="A folder, or a name on the Hugging Face Hub.", show_default=False)]
Output = Annotated[
    Path | None,
    typer.Option("--output", "-o", metavar="FILE.jsonl", help="Add the lines to this file, and draw it as FILE.png."),
]
ApiKey = Annotated[str | None, typer.Option(help="The server's key. By default, $VATTN_API_KEY or $VLLM_API_KEY.")]
Label = Annotated[str | None, typer.Option(help="What plots call this result.")]


class Flag(NamedTuple):
    name: str
    kind: Any  # the type that Typer converts its value to
    default: Any
    help: str
    metavar: str | None = None


SAMPLING = [
    Flag("max_tokens", int | None, None, "The longest answer. By default, up to the context limit."),
    Flag("temperature", float | None, None, "0, the default, always takes the likeliest token."),
    Flag("top_p", float | None, None, "Draw from the likeliest tokens that together have this probability."),
    Flag("top_k", int | None, None, "Draw from this many of the likeliest tokens; 0 for all."),
    Flag("min_p", float | None, None, "Leave out tokens that are less than this times as likely as the likeliest."),
    Flag("presence_penalty", float | None, None, "Above 0, discourages tokens that the answer already has."),
    Flag("frequency_penalty", float | None, None, "Above 0, discourages tokens by how often the answer has them."),
    Flag("repetition_penalty", float | None, None, "Above 1, discourages tokens that have come before."),
    Flag("stop", list[str] | None, None, "End the answer at this text. May be given several times."),
]
PLAIN_TYPES = (bool, int, float, str, int | None, float | None, str | None)
# Typer passes the values of these parsers on as text. The name is what --help shows in place of the value.
TEXT_METAVARS = {
    parse.size: "SIZE",
    parse.size_in_gib: "SIZE",
    size_or_zero: "SIZE",
    parse.token_count: "TOKENS",
    parse.context_length: "TOKENS",
    parse.json_object: "JSON",
    parse.media_limits: "JSON",
    parse.weight_transfer: "JSON",
    parse.text_list: "LIST",
}


def spellings(name: str) -> list[str]:
    """A setting's flag, and vLLM's other spellings of it."""
    renamed = [flag_spelling(theirs) for theirs, ours in RENAMED.items() if ours == name]
    return [flag_spelling(name), *renamed, *(short for short, long in SHORT_SPELLINGS.items() if long == name)]


def _with_flags(
    parameter: str, flags: Sequence[Flag], build: Callable[..., Any], panel: str
) -> Callable[[Command], Command]:
    """A decorator that replaces a command's `parameter` with flags. The command gets `build(**flags)` for it."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            value = build(**{name: arguments.pop(name) for name, *_ in flags})
            command(**arguments, **{parameter: value})

        parameters = [each for each in inspect.signature(command).parameters.values() if each.name != parameter]
        for name, kind, default, help, metavar in flags:
            names = () if kind is bool else spellings(name)  # Typer gives a switch its --no- form.
            flag = typer.Option(*names, help=help, metavar=metavar, rich_help_panel=panel)
            option = Annotated[kind, flag]  # type: ignore[valid-type]
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=option)
            )
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate


def _flags_of(settings: type) -> list[Flag]:
    flags = []
    for setting in fields(settings):
        if setting.name != "model":
            metavar = TEXT_METAVARS.get(setting.metadata["parse"])
            kind = setting.type if setting.type in PLAIN_TYPES and not metavar else str | None
            if setting.name in FLAGS and FLAGS[setting.name].arity is Arity.SEVERAL:
                kind, metavar = list[str] | None, "TEXT..."
            flags.append(Flag(setting.name, kind, setting.default, setting.metadata["help"], metavar))
    return flags


def _checked(**settings: Any) -> dict[str, Any]:
    """Refuse a bad value now, before the command takes seconds to import torch."""
    EngineConfig("any model", **settings)
    return settings


def _given_sampling(**flags: Any) -> dict[str, Any]:
    """The sampling flags that the user gave, checked. The others may get their values from --generation-config."""
    given = {name: value for name, value in flags.items() if value is not None}
    SamplingParams(**given)
    return given


with_engine_flags = _with_flags("settings", _flags_of(EngineConfig), _checked, "Engine")
with_limit_flags = _with_flags("limits", _flags_of(ServerLimits), ServerLimits, "Limits")
with_http_flags = _with_flags("http", _flags_of(HttpSettings), HttpSettings, "Browsers, proxies and logs")
with_sharing_flags = _with_flags("sharing", _flags_of(SharingSettings), SharingSettings, "Several models")
with_update_flags = _with_flags("updates", _flags_of(UpdateSettings), UpdateSettings, "New adapters and weights")
with_sampling_flags = _with_flags("sampling", SAMPLING, _given_sampling, "Sampling")
