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
from vattn.runtime.api.common.directory import ModelDirectory, ServedModel
from vattn.runtime.api.common.error_reports import ErrorReport
from vattn.runtime.config import ServerLimits
from vattn.runtime.frontend.processor import Frontend
from vattn.runtime.lora_request import LoRARequest
from vattn.runtime.prompts import Prompt


class CallContext(NamedTuple):
    """What an adapter may know besides the body."""

    frontend: Frontend
    model_name: str  # For the response.
    request_id: str | None = None  # From the X-Request-Id header.
    limits: ServerLimits | None = None  # A batch job has none.
    lora_request: LoRARequest | None = None  # The LoRA adapter that the body's `model` names.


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

    def read(self, value: Any, directory: ModelDirectory) -> tuple[ServedModel, BodyType]:
        """Find a parsed body's model and validate the body, or raise InvalidRequestError."""
        return directory.resolve(requested_model(value)), validate(self.body, value)


def requested_model(body: Any) -> str | None:
    """The `model` of a body that is not validated yet. One of the wrong type is left for validation to refuse."""
    name = body.get("model") if isinstance(body, dict) else None
    return name if isinstance(name, str) else None
