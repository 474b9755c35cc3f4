"""Checks a chat's `tools` and `tool_choice`. The gRPC client uses this too, so it must not import torch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.sampling_params import brief, checked_object

TOOL_NAME_PATTERN = r"[A-Za-z0-9_.-]{1,128}"
KEYWORDS_THAT_ALLOW_OTHER_ARGUMENTS = {
    *("additionalProperties", "patternProperties", "propertyNames", "minProperties"),
    *("$ref", "allOf", "anyOf", "oneOf", "enum", "const"),
}


@dataclass(frozen=True)
class ToolConfig:
    """The tools that the prompt shows, and the tool calls that the reply may have."""

    tools: list[dict[str, Any]] = field(default_factory=list)  # for the prompt, in OpenAI's form
    schemas: dict[str, dict[str, Any]] = field(default_factory=dict)  # the arguments of each tool that may be called
    required: bool = False  # The reply must have a tool call.
    strict: bool = False  # A tool call is optional, but must match its schema.
    parallel: bool = True  # The reply may have several tool calls.


def read_tool_config(tools: Any, choice: Any, parallel: Any) -> ToolConfig:
    if not isinstance(tools, list | tuple | None):
        raise InvalidRequestError(f"tools must be a list, not {brief(tools)}.")
    if not isinstance(parallel, bool):
        raise InvalidRequestError(f"parallel_tool_calls must be true or false, not {brief(parallel)}.")
    tools = [checked_object(f"tools[{index}]", tool) for index, tool in enumerate(tools or ())]
    schemas: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(tools):
        if (name := _tool_name(f"tools[{index}]", tool)) in schemas:
            raise InvalidRequestError(f"Two tools are named {name}.")
        schemas[name] = _arguments_schema(name, tool["function"].get("parameters"))

    if isinstance(choice, Mapping):
        if (name := _tool_name("tool_choice", choice)) not in schemas:
            raise InvalidRequestError(f"tool_choice names {name}, which is not among the tools.")
        return ToolConfig(tools, {name: schemas[name]}, required=True, parallel=False)
    if choice not in (None, "auto", "none", "required"):
        raise InvalidRequestError(f'tool_choice must be "auto", "none", "required" or a function, not {brief(choice)}.')
    if choice == "required" and not tools:
        raise InvalidRequestError('tool_choice is "required", but there are no tools.')
    if choice == "none":
        return ToolConfig()
    return ToolConfig(
        tools, schemas, choice == "required", any(tool["function"].get("strict") for tool in tools), parallel
    )


def _tool_name(where: str, tool: Mapping[str, Any]) -> str:
    if tool.get("type") != "function" or not isinstance(tool.get("function"), Mapping):
        raise InvalidRequestError(f'{where} must be {{"type": "function", "function": {{"name": ...}}}}.')
    if not isinstance(name := tool["function"].get("name"), str) or not re.fullmatch(TOOL_NAME_PATTERN, name):
        raise InvalidRequestError(f"{where} needs a name of up to 128 letters, digits, _, . and -, not {brief(name)}.")
    return name


def _arguments_schema(name: str, parameters: Any) -> dict[str, Any]:
    """A tool takes only the arguments that it lists, unless its schema says otherwise.

    JSON Schema's default allows any others, and a model that is forced to call a tool may then invent them forever.
    But {"type": "object"} with no `properties` describes free-form arguments, and closing it would leave only {}.
    """
    parameters = {"properties": {}} if parameters in (None, {}) else parameters
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise InvalidRequestError(f"The parameters of {name} must be the JSON schema of an object.")
    listed, required = parameters.get("properties"), parameters.get("required", [])
    lists_all = isinstance(listed, dict) and isinstance(required, list) and listed.keys() >= {*map(str, required)}
    is_closed = lists_all and parameters.keys().isdisjoint(KEYWORDS_THAT_ALLOW_OTHER_ARGUMENTS)
    return {"type": "object", **parameters} | ({"additionalProperties": False} if is_closed else {})
