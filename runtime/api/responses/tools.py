"""Turns the Responses API's tools into a chat's, which knows only functions and has no namespaces."""

from collections.abc import Iterator
from typing import NamedTuple

from vattn.runtime.api.calls.json_parts import Json
from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.prompts import ToolChoice
from vattn.runtime.sampling_params import brief, checked_text

# A custom tool takes free text. The model sees it as a function with this one argument.
CUSTOM_ARGUMENT = "input"


class Tool(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None
    is_custom: bool


def objects_in(where: str, value: object, expected: str = "a list") -> Iterator[tuple[str, Json]]:
    """Each JSON object of a list, with its place in the request."""
    if not isinstance(value, list):
        raise InvalidRequestError(f"{where} must be {expected}, not {brief(value)}.")
    for index, each in enumerate(value):
        if not isinstance(each, dict):
            raise InvalidRequestError(f"{where}[{index}] must be a JSON object, not {brief(each)}.")
        yield f"{where}[{index}]", each


def function_name(where: str, named: Json) -> str:
    """The name by which the model knows the tool that a tool, a tool call or a tool choice names."""
    name, namespace = checked_text(f"{where}.name", named.get("name")), named.get("namespace")
    return f"{checked_text(f'{where}.namespace', namespace)}.{name}" if namespace else name


class Toolbox:
    """A request's `tools` and `tool_choice`. The front end checks the names and the schemas, as it does for a chat."""

    def __init__(self, tools: object, choice: object) -> None:
        self.functions: list[Json] = []  # In a chat's form.
        self.by_function_name: dict[str, Tool] = {}
        for where, tool in objects_in("tools", tools):
            if tool.get("type") == "namespace":
                self._add_namespace(where, tool)
            elif not _searches_nothing(tool):
                self._add(where, tool)
        self.choice = self._read_choice(choice)

    def _add_namespace(self, where: str, namespace: Json) -> None:
        name = checked_text(f"{where}.name", namespace.get("name"))
        preface = _description(where, namespace)
        for inner, tool in objects_in(f"{where}.tools", namespace.get("tools")):
            self._add(inner, tool, name, preface)
            preface = ""  # The model needs to read the namespace's description only once.

    def _add(self, where: str, tool: Json, namespace: str | None = None, preface: str = "") -> None:
        if (kind := tool.get("type")) not in ("function", "custom"):
            raise InvalidRequestError(
                f"{where} has the type {brief(kind)}, which is not supported. The server has no built-in tools; it "
                "takes the types function, custom and namespace."
            )
        if "function" in tool and "name" not in tool:
            raise InvalidRequestError(
                f"{where} has a chat completion's form. Put its name and parameters beside its type."
            )
        function: Json = {"name": function_name(where, tool | {"namespace": namespace})}
        if description := "\n\n".join(filter(None, [preface, _description(where, tool)])):
            function["description"] = description
        if kind == "custom":
            function["parameters"] = _custom_parameters(where, tool.get("format"))
        else:
            function |= {key: tool[key] for key in ("parameters", "strict") if tool.get(key) is not None}
        self.functions.append({"type": "function", "function": function})
        self.by_function_name[function["name"]] = Tool(tool["name"], namespace, kind == "custom")

    def _read_choice(self, choice: object) -> ToolChoice:
        if isinstance(choice, str):
            return choice
        if not isinstance(choice, dict):
            raise InvalidRequestError(f'tool_choice must be "auto", "none", "required" or a tool, not {brief(choice)}.')
        if choice.get("type") != "allowed_tools":
            return {"type": "function", "function": {"name": self._chosen("tool_choice", choice)}}
        if (mode := choice.get("mode")) not in ("auto", "required"):
            raise InvalidRequestError(f'tool_choice.mode must be "auto" or "required", not {brief(mode)}.')
        allowed = {self._chosen(*each) for each in objects_in("tool_choice.tools", choice.get("tools"))}
        self.functions = [each for each in self.functions if each["function"]["name"] in allowed]
        return str(mode)

    def _chosen(self, where: str, choice: Json) -> str:
        if (kind := choice.get("type")) not in ("function", "custom"):
            raise InvalidRequestError(f"{where} has the type {brief(kind)}, which is not supported.")
        if (name := function_name(where, choice)) not in self.by_function_name:
            raise InvalidRequestError(f"{where} names {brief(name)}, which is not among the tools.")
        return name


def _searches_nothing(tool: Json) -> bool:
    """Codex offers this tool by default. It may search only the server's cache of web pages, and vattn has none."""
    return tool.get("type") == "web_search" and tool.get("external_web_access") is False


def _description(where: str, tool: Json) -> str:
    return checked_text(f"{where}.description", tool.get("description") or "")


def _custom_parameters(where: str, format: object) -> Json:
    description = "The tool's whole input, as plain text."
    if isinstance(format, dict) and format.get("type") == "grammar":
        grammar = checked_text(f"{where}.format.definition", format.get("definition"))
        description += f" It must match this grammar:\n{grammar}"
    argument = {"type": "string", "description": description}
    return {"type": "object", "properties": {CUSTOM_ARGUMENT: argument}, "required": [CUSTOM_ARGUMENT]}
