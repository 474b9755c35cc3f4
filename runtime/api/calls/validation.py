"""The base of every protocol's pydantic models, and the field types whose errors read as plain sentences."""

import difflib
import json
import logging
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, NoReturn, TypeVar

import pydantic
from pydantic import BaseModel, BeforeValidator, ConfigDict, GetPydanticSchema, ValidationError, ValidationInfo
from pydantic_core import core_schema

from vattn.runtime.api.calls.json_parts import Json
from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.json_text import read_json_text
from vattn.runtime.sampling_params import Bounds, brief, checked_text

log = logging.getLogger(__name__)

MAX_LOGGED_NAMES = 256  # Clients choose the names, so they must not be able to fill the log or the memory.
_logged_names: set[str] = set()


def parse_json(data: bytes | str) -> Any:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a JSON number")

    try:
        return read_json_text(data, parse_constant=refuse)
    except RecursionError:
        raise InvalidRequestError("The body's JSON is nested too deeply.") from None
    except ValueError as error:
        raise InvalidRequestError(f"The body is not valid JSON: {error}.") from None


def must_be(expected: str) -> GetPydanticSchema:
    """For `Annotated`: any error in the field is reported as "FIELD must be EXPECTED, not VALUE."."""
    return GetPydanticSchema(
        lambda kind, handler: core_schema.custom_error_schema(handler(kind), "must_be", custom_error_message=expected)
    )


def within(bounds: Bounds) -> GetPydanticSchema:
    """For `Annotated`: the field is a number within the bounds."""
    limits: dict[str, Any] = {"ge" if bounds.low_allowed else "gt": bounds.low, "le": bounds.high, "strict": True}
    number = core_schema.int_schema(**limits) if bounds.kind is int else core_schema.float_schema(**limits)
    return GetPydanticSchema(
        lambda *_: core_schema.custom_error_schema(number, "must_be", custom_error_message=bounds.description)
    )


def _check_text(value: object, info: ValidationInfo) -> str:
    return checked_text(str(info.field_name), value)


Text = Annotated[str, BeforeValidator(_check_text)]  # Unlike `str`, it refuses a lone surrogate.
Switch = Annotated[bool, must_be("true or false")]
JsonObject = Annotated[dict[Any, Any], must_be("a JSON object")]


def _describe_other_fields(schema: Json, model: type["RequestModel"]) -> None:
    """Make the JSON schema say what `RequestModel._select_fields` does."""
    properties = schema["properties"]
    for name, field in properties.items():
        if name not in schema.get("required", ()) and {"type": "null"} not in field.get("anyOf", ()):
            properties[name] = {"anyOf": [field, {"type": "null"}]}
    for name, harmless in model.unsupported.items():
        properties.setdefault(name, {"enum": [*harmless, None], "description": "Not supported."})
    for name in sorted(model.ignored):
        properties.setdefault(name, {"description": "Ignored."})
    if model.examples:
        schema["examples"] = list(model.examples)


class RequestModel(BaseModel):
    """A JSON object in a request. No value is converted, a null counts as absent, and an unknown field is ignored."""

    model_config = ConfigDict(strict=True, frozen=True, json_schema_extra=_describe_other_fields)

    # Features that would change the result and that vattn lacks. Each is refused, except with one of the values
    # listed, which ask for nothing and which clients send by default.
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    # Fields that are known not to need any action. Unlike unknown ones, they are not logged.
    ignored: ClassVar[frozenset[str]] = frozenset()
    # Fields for which a null means something else than leaving them out.
    nullable: ClassVar[frozenset[str]] = frozenset()
    examples: ClassVar[Sequence[Json]] = ()  # For /openapi.json.

    @pydantic.model_validator(mode="before")
    @classmethod
    def _select_fields(cls, value: object) -> object:
        if not isinstance(value, dict):
            return value
        selected, fields = {}, cls.model_fields
        for name, given in value.items():
            if given is None and name not in cls.nullable:
                continue
            if name in fields:
                selected[name] = given
            elif name in cls.unsupported:
                _refuse_unless_harmless(name, given, cls.unsupported[name])
            elif name not in cls.ignored and len(_logged_names) < MAX_LOGGED_NAMES:
                _log_unknown_field(name, fields)
        return selected


Model = TypeVar("Model", bound=RequestModel)


def validate(model: type[Model], value: object) -> Model:
    """Raises InvalidRequestError with one sentence about the first field that is wrong."""
    try:
        return model.model_validate(value)
    except ValidationError as errors:
        error = errors.errors(include_url=False)[0]
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"])[1:] or "The body"
    match error["type"]:
        case "value_error":  # One of our validators has raised it, in its own words.
            raise InvalidRequestError(str(error["ctx"]["error"]))
        case "missing":
            raise InvalidRequestError(f"{field} is required.")
        case "model_type":
            expected = "a JSON object"
        case _:
            expected = error["msg"].removeprefix("Input should be ")
    raise InvalidRequestError(f"{field} must be {expected}, not {brief(error['input'])}.")


def _refuse_unless_harmless(name: str, value: object, harmless: tuple[object, ...]) -> None:
    if not any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in harmless):
        alternative = f" or send {json.dumps(harmless[0])}" if harmless else ""
        raise InvalidRequestError(f"{name} is not supported. Leave it out{alternative}.")


def _log_unknown_field(name: str, known: Mapping[str, object]) -> None:
    if (shown := brief(name)) in _logged_names:
        return
    _logged_names.add(shown)
    near = difflib.get_close_matches(name[:100], known, 1, 0.8)
    hint = f" Did you mean {near[0]}?" if near else ""
    last = " No more such names will be logged." if len(_logged_names) >= MAX_LOGGED_NAMES else ""
    log.warning("Ignoring the unknown request field %s.%s%s", shown, hint, last)
