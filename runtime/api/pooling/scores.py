"""/v1/score, which scores documents against queries, and /v1/rerank, which also sorts them."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, Field, NonNegativeInt, SkipValidation
from typing_extensions import TypedDict  # Before Python 3.12, pydantic does not accept typing's.

from vattn.runtime.api.calls.adapter import CallContext, ResponseWriter, Route
from vattn.runtime.api.calls.events import Event, Pooled, Usage
from vattn.runtime.api.calls.json_parts import Json, JsonParts, encode_items, json_array, json_object
from vattn.runtime.api.calls.request import CallRequest
from vattn.runtime.api.calls.validation import Switch, Text
from vattn.runtime.api.common.limits import check_prompt_count
from vattn.runtime.api.openai.errors import ERROR_FORMAT
from vattn.runtime.api.openai.fields import Count
from vattn.runtime.api.pooling.fields import Inputs, PoolingBody, PoolingResponse, read_inputs, usage_json
from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.frontend.pooling import scores_of
from vattn.runtime.outputs import Vector
from vattn.runtime.pooling import Input, PoolingTask
from vattn.runtime.sampling_params import checked_text

SCORE_FIELDS = (("queries", "documents"), ("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2"))


class ScoreBody(PoolingBody):
    """Give queries and documents. The other fields for inputs are vLLM's other names for those two."""

    examples: ClassVar[Sequence[Json]] = [{"queries": "Who wrote Emma?", "documents": ["Jane Austen did.", "No."]}]

    queries: Inputs | None = None
    documents: Inputs | None = None
    items: Inputs | None = None
    text_1: Inputs | None = None
    text_2: Inputs | None = None
    data_1: Inputs | None = None
    data_2: Inputs | None = None

    def adapt(self, context: CallContext) -> tuple[CallRequest, ResponseWriter]:
        given = self.model_fields_set & {name for names in SCORE_FIELDS for name in names}
        if not (names := next((names for names in SCORE_FIELDS if given == set(names)), None)):
            has = ", ".join(sorted(given)) or "neither"
            raise InvalidRequestError(f"Give queries and documents, or text_1 and text_2. The body has {has}.")
        queries, documents = (read_inputs(name, getattr(self, name), context) for name in names)
        task = self.task(documents, queries)
        return CallRequest((), pooling=task), ScoreWriter(self.response_fields("score", context), task)


class Document(TypedDict):
    text: str


class RerankBody(PoolingBody):
    examples: ClassVar[Sequence[Json]] = [{"query": "Who wrote Emma?", "documents": ["Jane Austen did.", "No."]}]

    query: Text
    documents: SkipValidation[str | Annotated[list[str | Document], Field(min_length=1)]]
    top_n: Count = 0  # 0 is all.
    return_documents: Switch = True

    def adapt(self, context: CallContext) -> tuple[CallRequest, ResponseWriter]:
        given: list[Any] = self.documents if isinstance(self.documents, list) else [self.documents]
        if not given:
            raise InvalidRequestError("documents must not be an empty list.")
        if context.limits:
            check_prompt_count(context.limits, len(given))
        documents: list[Input] = [
            checked_text(f"documents[{index}]", each.get("text", each) if isinstance(each, dict) else each)
            for index, each in enumerate(given)
        ]
        task = self.task(documents, [self.query])
        writer = RerankWriter(self.response_fields("rerank", context), task, self.top_n, self.return_documents)
        return CallRequest((), pooling=task), writer


class ScoreWriter(ResponseWriter):
    def __init__(self, fields: Json, task: PoolingTask) -> None:
        self._fields, self._task = fields, task
        self._vectors: dict[int, Vector] = {}

    def write(self, choice: int, events: Sequence[Event], usage: Usage) -> list[str]:
        (self._vectors[choice],) = (event.vector for event in events if isinstance(event, Pooled))
        return []

    def end(self, usage: Usage) -> list[str]:
        scores = scores_of(self._task, [self._vectors[index] for index in range(len(self._vectors))])
        return json_object(self._fields | self._results(scores) | {"usage": usage_json(usage)})

    def _results(self, scores: list[float]) -> Json:
        data = ({"index": index, "object": "score", "score": score} for index, score in enumerate(scores))
        return {"data": json_array([encode_items(data, items_per_part=256)])}


class RerankWriter(ScoreWriter):
    def __init__(self, fields: Json, task: PoolingTask, top_n: int, return_documents: bool) -> None:
        super().__init__(fields, task)
        self._top_n = top_n or None
        # They are written now, because a large body is adapted on a thread and `end` runs on the event loop.
        self._documents: list[dict[str, JsonParts]] = [
            {"document": json_object({"text": text})} if return_documents else {} for text in task.inputs
        ]

    def _results(self, scores: list[float]) -> Json:
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: self._top_n]
        results = ({"index": index, **self._documents[index], "relevance_score": scores[index]} for index in best)
        return {"results": json_array(map(json_object, results))}


class Score(BaseModel):
    index: NonNegativeInt
    score: float


class ScoreResponse(PoolingResponse):
    data: list[Score]


class RankedDocument(BaseModel):
    index: NonNegativeInt
    document: Document | None = None
    relevance_score: float


class RerankResponse(PoolingResponse):
    results: list[RankedDocument]


SCORE_ROUTE = Route(ScoreBody, ScoreResponse, ERROR_FORMAT)
RERANK_ROUTE = Route(RerankBody, RerankResponse, ERROR_FORMAT)
