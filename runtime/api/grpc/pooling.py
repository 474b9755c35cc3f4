"""Converts the messages of Embed and Score, both ways. The client imports this too, so it must load no torch."""

from collections.abc import Sequence
from typing import Any

from vattn.protos.v1 import inference_pb2 as pb
from vattn.runtime.api.grpc.requests import write_ids
from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.outputs import EmbeddingOutput, EmbeddingRequestOutput, ScoringOutput, ScoringRequestOutput
from vattn.runtime.pooling import Input, PoolingParams, PoolingTask
from vattn.runtime.prompts import for_each_prompt
from vattn.runtime.sampling_params import checked_text

PoolingMessage = pb.EmbedRequest | pb.ScoreRequest


def write_task(task: PoolingTask) -> tuple[str, PoolingMessage]:
    """The method to call, and its request. It has the fields that `embed` and `score` can set."""
    options = pb.PoolingParams(**vars(task.params), truncate_prompt_tokens=task.truncate_to)
    if task.queries is None:
        return "Embed", pb.EmbedRequest(inputs=_write_inputs(task.inputs), params=options)
    queries, documents = _write_inputs(task.queries), _write_inputs(task.inputs)
    return "Score", pb.ScoreRequest(queries=queries, documents=documents, params=options)


def read_task(request: PoolingMessage) -> PoolingTask:
    given = {field.name: value for field, value in request.params.ListFields()}
    if isinstance(request, pb.EmbedRequest):
        inputs, queries = _read_inputs("inputs", request.inputs), None
    else:
        inputs, queries = _read_inputs("documents", request.documents), _read_inputs("queries", request.queries)
    return PoolingTask(
        inputs,
        queries,
        PoolingParams(given.get("dimensions"), given.get("use_activation")),
        given.get("truncate_prompt_tokens"),
        given.get("truncation_side"),
        given.get("add_special_tokens", True),
        given.get("priority", 0),
        given.get("cache_salt"),
    )


def count_inputs(request: PoolingMessage) -> int:
    if isinstance(request, pb.EmbedRequest):
        return len(request.inputs)
    return max(len(request.queries), len(request.documents))


def serialize_result(result: EmbeddingRequestOutput | ScoringRequestOutput) -> bytes:
    """A response with this one result. Several that are joined read as one response with all their results."""
    fields: dict[str, Any] = {name: getattr(result, name) for name in ("prompt_token_ids", "num_cached_tokens")}
    message = pb.PoolingOutput(request_id=result.request_id, **fields, **vars(result.outputs))
    return pb.PoolingResponse(results=[message]).SerializeToString()


def read_results(response: pb.PoolingResponse) -> list[Any]:
    return [_read_result(each) for each in response.results]


def _read_result(message: pb.PoolingOutput) -> EmbeddingRequestOutput | ScoringRequestOutput:
    prompt = message.prompt_token_ids[:], message.num_cached_tokens
    if message.HasField("score"):
        return ScoringRequestOutput(message.request_id, ScoringOutput(message.score), *prompt)
    return EmbeddingRequestOutput(message.request_id, EmbeddingOutput(message.embedding[:]), *prompt)


def _write_inputs(inputs: list[Input]) -> list[pb.PoolingInput]:
    def write(given: Input, what: str) -> pb.PoolingInput:
        if isinstance(given, str):
            return pb.PoolingInput(text=checked_text(what, given))
        return pb.PoolingInput(token_ids=write_ids(what, given))

    return for_each_prompt(write, [(each, "The input") for each in inputs])


def _read_inputs(name: str, messages: Sequence[pb.PoolingInput]) -> list[Input]:
    if not messages:
        raise InvalidRequestError(f"The request has no {name}.")
    if not all(each.WhichOneof("input") for each in messages):
        raise InvalidRequestError(f"Each of the {name} needs text or token_ids.")
    return [each.text if each.HasField("text") else each.token_ids.ids[:] for each in messages]
