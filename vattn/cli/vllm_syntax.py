"""Reads a command line in vLLM's syntax, and rewrites it into the plainer one that Typer parses.

vLLM's syntax has --model, --config, several values after one flag, dotted keys for JSON values, and more ways to spell
a flag. `runtime/vllm_flags.py` says what becomes of each of its flags.
"""

import contextlib
import difflib
import json
import re
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from typer.core import TyperArgument, TyperCommand, TyperOption

from vattn.cli.config_file import read_config_file
from vattn.runtime import setting_values as parse
from vattn.runtime.errors import ConfigError
from vattn.runtime.multimodel.settings import MODEL_SETTINGS, check_entries
from vattn.runtime.vllm_flags import FLAGS, SHORT_SPELLINGS, Arity
from vattn.runtime.vllm_settings import flag_spelling, from_json_or_text, negated_switch, translate

EPILOG = (
    "MODEL may also be given with --model, and any flag in a YAML file with --config FILE. vLLM's other flags are "
    "either ignored with a notice or refused by name."
)


class EngineCommand(TyperCommand):
    """A command that starts an engine, and so takes vLLM's syntax."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = {str(each.name): each for each in self.params if isinstance(each, TyperOption)}
        required = [each for each in self.params if isinstance(each, TyperArgument) and each.required]
        return super().parse_args(ctx, rewrite(args, options, max(len(required), 1)))


class _Spelling(NamedTuple):
    name: str  # with underscores
    arity: Arity
    switch_value: bool = True  # False if this spelling turns the switch off


def rewrite(arguments: Sequence[str], options: Mapping[str, TyperOption], positional_count: int) -> list[str]:
    """The arguments in Typer's syntax. `options` are the command's own, and its first positional one is MODEL."""
    line = _CommandLine(options)
    if not line.read(arguments):
        return ["--help"]
    values, positionals = line.values, line.positionals
    if "models" in values:
        raise ConfigError("There is no flag --models. Give the models as arguments, or list them in a --config file.")
    if "model" in values:
        positionals.insert(0, values.pop("model"))
    if "config" in values:
        from_file = line.read_file(values.pop("config"))
        if "models" in from_file:
            if positionals or "model" in from_file:
                raise ConfigError("The --config file has a list of models, so leave out MODEL and the key model.")
            positionals += [entry["model"] for entry in from_file["models"]]
        if (model := from_file.pop("model", None)) is not None and len(positionals) < positional_count:
            positionals.insert(0, _as_text(model))
        values = {name: value for name, value in from_file.items() if name not in values} | values
    if not positionals and line.last_values:
        positionals.append(line.take_trailing_model())
    if len(positionals) > 1 and line.may_have_stray_key:  # It would be logged, and sent to the Hub as a model's name.
        raise ConfigError("--api-key=KEY takes one key, and another word follows it. For several, leave out the =.")
    if line.unknown:  # Typer reports it, with the nearest flag.
        return [*line.unknown, "--", *positionals]
    settings = translate(values, options, as_flags=True)
    flags = [word for name, value in settings.items() for word in _typer_words(options[name], value)]
    return [*flags, "--", *positionals]


class _CommandLine:
    def __init__(self, options: Mapping[str, TyperOption]) -> None:
        self._options = options
        self.values: dict[str, Any] = {}  # by the flag's name
        self.positionals: list[str] = []
        self.unknown: list[str] = []
        self.may_have_stray_key = False
        # For each flag that had several values after it: its name, its list of values, and the last one's index.
        self.last_values: list[tuple[str, list[str], int]] = []

    def read(self, arguments: Sequence[str]) -> bool:
        """Returns False if the arguments ask for help."""
        rest = deque(arguments)
        while rest:
            word = rest.popleft()
            if word == "--":
                self.positionals += rest
                break
            if word == "-h" or word.partition("=")[0] == "--help":
                return False
            if word.startswith("-") and word != "-":
                self._read_flag(word, rest)
            else:
                self.positionals.append(word)
        return True

    def _read_flag(self, word: str, rest: deque[str]) -> None:
        if attached := re.fullmatch(r"(-[io]|-O(?!\.))([^=].*)", word):  # as in -O3 and -ofile
            word = "=".join(attached.groups())
        spelled, equals, attached_value = word.partition("=")
        spelled, _, dotted_key = spelled.partition(".")
        if spelled == "-O" and dotted_key:  # Older versions of vLLM had -O for --compilation-config.
            spelled = "-cc"
        if (spelling := self._resolve(spelled)) is None:
            self.unknown.append(spelled)
            return
        name, arity, _ = spelling
        arity = Arity.ONE if dotted_key else arity
        words = [attached_value] if equals else self._take_values(spelled, name, arity, rest)
        self.may_have_stray_key |= bool(name == "api_key" and equals and rest and not rest[0].startswith("-"))
        if dotted_key:
            self._set_dotted(self.values, name, dotted_key, words[0])
        elif arity is Arity.SWITCH:
            self._set_switch(self.values, spelled, spelling, words[0] if words else True)
        elif name in self._options and self._options[name].multiple and name != "api_key":
            self.values.setdefault(name, []).extend(words)
        else:  # As in vLLM, a repeated flag replaces the earlier value. So a later --api-key revokes an earlier one.
            self.values[name] = words if arity is Arity.SEVERAL else words[0] if words else True
        if len(words) > 1:
            self.last_values.append((name, self.values[name], len(self.values[name]) - 1))

    def _take_values(self, spelled: str, name: str, arity: Arity, rest: deque[str]) -> list[str]:
        if arity is Arity.SWITCH or (arity is Arity.OPTIONAL and (not rest or rest[0].startswith("-"))):
            return []
        # The value of one of vattn's own flags may begin with dashes, as in --stop ---.
        if not rest or (rest[0].startswith("--") and name not in self._options):
            raise ConfigError(f"{spelled} needs a value.")
        words = [rest.popleft()]
        while arity is Arity.SEVERAL and rest and not rest[0].startswith("-"):
            words.append(rest.popleft())
        return words

    def take_trailing_model(self) -> str:
        """In `--served-model-name x MODEL`, the model was read as one more value of the flag."""
        if len(self.last_values) > 1:  # A wrong guess could send an API key to the Hub, as a model's name.
            flags = " or ".join(flag_spelling(name) for name, _, _ in self.last_values)
            raise ConfigError(f"MODEL may be the last value of {flags}. Give it first, or with --model.")
        _, values, index = self.last_values[0]
        return values.pop(index)

    def read_file(self, path: str) -> dict[str, Any]:
        """The values in a --config file, by the flag's name."""
        given = read_config_file(path)
        if "models" not in given or "models" not in self._options:
            return self._read_keys(given, path)
        entries = check_entries(given.pop("models"), self._options.keys() - MODEL_SETTINGS)
        return self._read_keys(given, path) | {"models": [self._read_entry(each, path) for each in entries]}

    def _read_entry(self, entry: Mapping[str, Any], path: str) -> dict[str, Any]:
        """A key with no value stays, since it takes back what the flags or the rest of the file set for all models."""
        unset = {key.replace("-", "_"): None for key, value in entry.items() if value is None}
        return unset | self._read_keys(entry, f"the entry for {entry['model']} in {path}")

    def _read_keys(self, given: Mapping[str, Any], path: str) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in given.items():
            spelled, _, dotted_key = key.removeprefix("--").partition(".")
            spelling = self._resolve("--" + spelled)
            if spelling is None or spelling.name == "config":
                near = difflib.get_close_matches(spelled.replace("-", "_"), {*self._options, *FLAGS} - {"config"}, 1)
                hint = f" Did you mean {near[0].replace('_', '-')}?" if near else ""
                raise ConfigError(f"{path} has the key {key!r}, which is not a flag that it can set.{hint}")
            if spelling.name == "api_key" and not value:  # This must not leave the server open.
                raise ConfigError(f"{key} in {path} is empty.")
            if value is None:
                continue
            if dotted_key:
                self._set_dotted(values, spelling.name, dotted_key, _as_text(value))
            elif spelling.arity is Arity.SWITCH:
                self._set_switch(values, f"{key} in {path}", spelling, value)
            else:
                values[spelling.name] = value
        return values

    def _set_switch(self, values: dict[str, Any], shown: str, spelling: _Spelling, given: Any) -> None:
        try:
            is_on = parse.switch({"yes": True, "on": True, "no": False, "off": False}.get(str(given).lower(), given))
        except ValueError as expected:
            raise ConfigError(f"{shown} must be {expected}, not {given!r}.") from None
        values.pop(spelling.name, None)  # If a switch has several spellings, the last one on the line must come last.
        values[spelling.name] = is_on == spelling.switch_value

    def _set_dotted(self, values: dict[str, Any], name: str, dotted_key: str, text: str) -> None:
        """Apply `--name.a.b text` to the flag's JSON object. A final + appends comma-separated items to a list."""
        if (option := self._options.get(name)) and option.metavar != "JSON":
            raise ConfigError(f"{flag_spelling(name)} does not take a JSON object, so it has no key {dotted_key}.")
        *parents, key = [name, *dotted_key.split(".")]
        target = values
        for parent in parents:
            target[parent] = from_json_or_text(target.get(parent, {}))
            if not isinstance(target := target[parent], dict):
                raise ConfigError(f"{flag_spelling(name)}.{dotted_key} needs {parent} to be a JSON object.")
        if key.endswith("+"):
            earlier = target.get(key[:-1])
            target[key[:-1]] = (earlier if isinstance(earlier, list) else []) + text.split(",")
            return
        target[key] = from_json_or_text(text)
        if text.endswith(tuple("kKmM")):  # As in vLLM, 128k is a number.
            with contextlib.suppress(ValueError):
                target[key] = parse.token_count(text)

    def _resolve(self, spelled: str) -> _Spelling | None:
        spelled = spelled.replace("_", "-")
        name = SHORT_SPELLINGS.get(spelled) or (spelled[2:].replace("-", "_") if spelled.startswith("--") else "")
        if name in FLAGS and name not in self._options:
            return _Spelling(name, FLAGS[name].arity)
        for own_name, option in self._options.items():
            if own_name == name or spelled in (*option.opts, *option.secondary_opts):
                several = option.multiple and own_name in FLAGS and FLAGS[own_name].arity is Arity.SEVERAL
                arity = Arity.SWITCH if option.is_flag else Arity.SEVERAL if several else Arity.ONE
                return _Spelling(own_name, arity, spelled not in option.secondary_opts)
        if switch := negated_switch(name):
            return _Spelling(switch, Arity.SWITCH, False) if switch in self._options else _Spelling(name, Arity.SWITCH)
        # vLLM takes any unambiguous start of a name. Only whole words count here, so that a typo stays an error.
        longer = [each for each in {*FLAGS, *self._options} if name and each.startswith(name + "_")]
        return self._resolve(flag_spelling(longer[0])) if len(longer) == 1 and longer[0] in FLAGS else None


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _typer_words(option: TyperOption, value: Any) -> list[str]:
    if option.is_flag:
        return list(option.opts[:1] if value else option.secondary_opts[:1])
    each_value = value if option.multiple and isinstance(value, list) else [value]
    return [word for each in each_value for word in (option.opts[0], _as_text(each))]
