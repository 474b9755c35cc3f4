"""What a protocol must provide. The `openai` folder is the example, and `routes.py` is the table of routes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from pydantic import BaseModel

from vattn.runtime.api.calls.events import Event, Usage
from vattn.runtime.api.calls.json_parts import Json
from vattn.runtime.api.calls.request import CallRequest
from vattn.runtime.api.calls.validation import RequestModel, Text, validate
from vattn.runtime.api.common.error_reports import ErrorReport
from vattn.runtime.config import ServerLimits
from vattn.runtime.errors import UnknownModelError
from vattn.runtime.frontend.processor import Frontend
from vattn.runtime.prompts import Prompt
from vattn.runtime.sampling_params import brief


class CallContext(NamedTuple):
    """What an adapter may know besides the body."""

    frontend: Frontend
    model_name: str  # For the response.
    request_id: str | None = None  # From the X-Request-Id header.
    limits: ServerLimits | None = None  # A batch job has none.


class ResponseWriter(ABC):
    """Writes one call's response. Both methods return the text that can be sent now, in any number of parts.

    The response is either server-sent events, or one JSON object, all of which `end` returns.
    """

    @abstractmethod
    def write(self, choice: int, events: Sequence[Event], usage: Usage) -> list[str]:
        """Take the next events of a choice, which is numbered over all prompts. If not streamed, they are all of it.

        In a stream this runs for every token, on the event loop. Large groups of events are written on a thread.
        """

    @abstractmethod
    def end(self, usage: Usage) -> list[str]:
        """Every choice has finished. This runs on the event loop."""


class Body(RequestModel):
    model: Text | None = None


class CallBody(Body, ABC):
    """The body of a route that runs the model."""

    @classmethod
    def prompt_for_routing(cls, fields: Json) -> Prompt:
        """The first prompt of a body that is not validated yet. Ray Serve picks the replica that has it cached.

        If this raises, or the prompt is empty, the call goes to the least busy replica.
        """
        return ""

    @abstractmethod
    def adapt(self, context: CallContext) -> tuple[CallRequest, ResponseWriter]: ...


class QueryBody(Body, ABC):
    """The body of a route that needs only the tokenizer."""

    @abstractmethod
    def answer(self, frontend: Frontend) -> Json: ...


class ErrorFormat(NamedTuple):
    body: Callable[[ErrorReport], Json]
    last_events: Callable[[ErrorReport], str]  # Ends a stream that fails after it has begun.
    schema: type[BaseModel]  # Of `body`, for /openapi.json.


BodyType = TypeVar("BodyType", bound=Body, covariant=True)


@dataclass(frozen=True)
class Route(Generic[BodyType]):
    body: type[BodyType]
    response_schema: type[BaseModel]  # For /openapi.json.
    errors: ErrorFormat

    def read(self, value: Any, model_names: Sequence[str]) -> BodyType:
        """Validate a parsed body, or raise InvalidRequestError."""
        model = value.get("model") if isinstance(value, dict) else None
        if model and isinstance(model, str):
            check_model_name(model, model_names)
        return validate(self.body, value)


def check_model_name(name: str, model_names: Sequence[str]) -> None:
    if name not in model_names:
        raise UnknownModelError(f"The model {brief(name)} does not exist. Served: {', '.join(model_names)}.")
