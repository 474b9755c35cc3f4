"""/v1/embeddings."""

import base64
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import BaseModel, NonNegativeInt

from vattn.runtime.api.calls.adapter import CallContext, ResponseWriter, Route
from vattn.runtime.api.calls.events import Event, Pooled, Usage
from vattn.runtime.api.calls.json_parts import Json, JsonParts, json_array, json_object
from vattn.runtime.api.calls.request import CallRequest
from vattn.runtime.api.calls.validation import Switch, must_be
from vattn.runtime.api.openai.errors import ERROR_FORMAT
from vattn.runtime.api.openai.fields import PositiveCount
from vattn.runtime.api.pooling.fields import Inputs, PoolingBody, PoolingResponse, read_inputs, usage_json
from vattn.runtime.pooling import PoolingParams


class EmbeddingsBody(PoolingBody):
    examples: ClassVar[Sequence[Json]] = [{"input": ["One text.", "Another."]}]

    input: Inputs
    encoding_format: Annotated[Literal["float", "base64"], must_be("float or base64")] = "float"
    dimensions: PositiveCount | None = None
    add_special_tokens: Switch = True
    normalize: Switch | None = None  # vLLM's earlier name for use_activation.

    def adapt(self, context: CallContext) -> tuple[CallRequest, ResponseWriter]:
        params = PoolingParams(self.dimensions, self.normalize if self.use_activation is None else self.use_activation)
        task = self.task(read_inputs("input", self.input, context), None, params, self.add_special_tokens)
        writer = EmbeddingsWriter(self.response_fields("embd", context), len(task.inputs), self.encoding_format)
        return CallRequest((), pooling=task), writer


class EmbeddingsWriter(ResponseWriter):
    def __init__(self, fields: Json, count: int, encoding_format: str) -> None:
        self._fields, self._in_base64 = fields, encoding_format == "base64"
        self._data = [JsonParts()] * count

    def write(self, choice: int, events: Sequence[Event], usage: Usage) -> list[str]:
        (vector,) = (event.vector for event in events if isinstance(event, Pooled))
        embedding = base64.b64encode(vector.astype("<f4").tobytes()).decode() if self._in_base64 else vector.tolist()
        self._data[choice] = json_object({"index": choice, "object": "embedding", "embedding": embedding})
        return []

    def end(self, usage: Usage) -> list[str]:
        return json_object(self._fields | {"data": json_array(self._data), "usage": usage_json(usage)})


class Embedding(BaseModel):
    index: NonNegativeInt
    embedding: list[float] | str


class EmbeddingsResponse(PoolingResponse):
    data: list[Embedding]


ROUTE = Route(EmbeddingsBody, EmbeddingsResponse, ERROR_FORMAT)
