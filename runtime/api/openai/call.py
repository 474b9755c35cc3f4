"""What completions and chat completions have in common: sampling fields in, a reply or a stream of events out."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Self

from vattn.runtime.api.common.limits import (
    check_choices,
    check_label,
    check_lists,
    check_params,
    check_prompt_count,
    token_budget,
)
from vattn.runtime.api.openai.body import Body
from vattn.runtime.api.openai.errors import Json
from vattn.runtime.api.openai.logprobs import LogprobWriter
from vattn.runtime.api.openai.shapes import JSON_OBJECT, LABEL, SAMPLING, record
from vattn.runtime.config import ServerLimits
from vattn.runtime.errors import InvalidRequestError, VattnError
from vattn.runtime.frontend.processor import Frontend
from vattn.runtime.outputs import CompletionOutput, RequestOutput
from vattn.runtime.prompts import Prompt
from vattn.runtime.sampling_params import SamplingParams, brief
from vattn.runtime.text.tokenizer import Tokenizer

FORMATS = ["text", "json_object", "json_schema"]
DONE = "data: [DONE]\n\n"

# ASCII only: some clients would end a line at U+2028.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def _read_response_format(given: Body) -> Json | None:
    """As the fields of StructuredOutputsParams."""
    kind, described = given.take("type", {"enum": FORMATS}), given.take("json_schema", record({}, schema=JSON_OBJECT))
    given.refuse_the_rest()
    if kind not in FORMATS:
        raise InvalidRequestError(
            f"response_format's type must be text, json_object or json_schema, not {brief(kind)}."
        )
    if kind != "json_schema" and described is None:
        return {"json_object": True} if kind == "json_object" else None
    if not isinstance(described, dict) or not isinstance(described.get("schema"), dict | str):
        raise InvalidRequestError('response_format needs "json_schema": {"name": ..., "schema": ...}.')
    return {"json_object": {"json_object": True}, "json_schema": {"json": described["schema"]}}.get(kind)


class Call(ABC):
    """A request that has been read. `prepare` it, run its `generations`, then ask for the `response` or `events`."""

    example: ClassVar[Json]
    id_prefix: ClassVar[str]
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self, tokenizer: Tokenizer | None, body: Body, model: str, request_id: str | None, limits: ServerLimits | None
    ) -> None:
        check_label("request_id", request_id := body.text("request_id", LABEL) or request_id)
        self.id = f"{self.id_prefix}-{request_id or uuid.uuid4().hex}"
        self.stream = body.switch("stream")
        self._tokenizer, self._limits = tokenizer, limits
        self._head = {"id": self.id, "created": int(time.time()), "model": model}
        self._opening = "data: " + to_json(self._head | {"object": self.chunk_object})[:-1] + ',"choices":['
        self._read_stream_options(body)
        self._with_token_ids = body.switch("return_token_ids", tokenizer is None)
        self._namer = None if body.switch("return_tokens_as_token_ids") else tokenizer
        self._logprobs: LogprobWriter | None = None
        self._special_tokens = True
        self._keep = body.count("truncate_prompt_tokens", -1)
        if self._keep == 0:
            raise InvalidRequestError("truncate_prompt_tokens must be at least 1, or -1 for as many as fit.")

        sampling = {name: value for name, shape in SAMPLING.items() if (value := body.take(name, shape)) is not None}
        if limits:
            check_lists(limits, sampling.get)
        if constraint := _read_response_format(body.part("response_format", {"type": "text"})):
            if "structured_outputs" in sampling:
                raise InvalidRequestError("Give response_format or structured_outputs, not both.")
            sampling["structured_outputs"] = constraint
        self._with_prompt_logprobs = "prompt_logprobs" in sampling
        if self.stream and self._with_prompt_logprobs:
            raise InvalidRequestError("prompt_logprobs cannot be streamed. Leave out stream, or use echo and logprobs.")
        prompts, params = self._read(body, sampling)
        body.refuse_the_rest()
        if limits:
            check_prompt_count(limits, len(prompts))
            check_params(limits, params)
            check_choices(limits, params.n * len(prompts))
        self._prompts = [(prompt, params) for prompt in prompts]
        self._n, self._completion_tokens = params.n, 0
        self._cached_tokens = [0] * len(prompts)
        self._begun: set[int] = set()  # the choices that a stream has told of
        self.faults: list[VattnError] = []  # of the choices that have failed

    def prepare(self, frontend: Frontend) -> Self:
        spend = token_budget(self._limits) if self._limits else None
        self.generations = frontend.prepare_all(self._prompts, self._keep, self._special_tokens, reserve_tokens=spend)
        self._prompt_tokens = sum(len(generation.prompt_token_ids) for generation in self.generations)
        self._prompts.clear()
        return self

    def response(self, results: Sequence[RequestOutput]) -> Json:
        """The whole reply, from one result for each generation."""
        choices = [self._choice(nth, result, output) for nth, result in enumerate(results) for output in result.outputs]
        return self._head | {"object": self.response_object, "choices": choices, "usage": self._usage()}

    def events(self, nth: int, piece: RequestOutput) -> str:
        """The server-sent events for a piece of the nth generation. This runs for every token."""
        events = ""
        for output in piece.outputs:
            choice = to_json(self._choice(nth, piece, output, streamed=True))
            usage = f',"usage":{to_json(self._usage())}' if self._usage_always else self._no_usage
            events += f"{self._opening}{choice}]{usage}}}\n\n"
        return events

    def check_answered(self) -> None:
        """After the `response` or all `events`. If only some choices failed, the others are worth having."""
        if len(self.faults) == self._n * len(self.generations):
            raise self.faults[0]

    def last_events(self) -> str:
        return (f'{self._opening}],"usage":{to_json(self._usage())}}}\n\n' if self._usage_last else "") + DONE

    @abstractmethod
    def _read(self, body: Body, sampling: Json) -> tuple[list[Prompt], SamplingParams]:
        """Take the fields that are this kind of call's own."""

    @abstractmethod
    def _write(self, choice: Json, piece: RequestOutput, output: CompletionOutput, first: bool, streamed: bool) -> None:
        """Add the text and the log-probabilities to `choice`."""

    def _read_stream_options(self, body: Body) -> None:
        options = body.part("stream_options", {})
        self._usage_last = options.switch("include_usage")
        self._usage_always = options.switch("continuous_usage_stats") and self._usage_last
        self._no_usage = ',"usage":null' if self._usage_last else ""
        options.refuse_the_rest()

    def _choice(self, nth: int, piece: RequestOutput, output: CompletionOutput, streamed: bool = False) -> Json:
        index = nth * self._n + output.index
        choice: Json = {"index": index}
        self._write(choice, piece, output, index not in self._begun, streamed)
        self._begun.add(index)
        choice["finish_reason"] = output.finish_reason
        if output.finish_reason:
            choice["stop_reason"] = output.stop_reason
        if output.finish_reason == "error" and (fault := self.generations[nth].requests[output.index].fault):
            self.faults.append(fault)
        if self._with_token_ids:
            choice["token_ids"] = output.token_ids
        self._completion_tokens += len(output.token_ids)
        self._cached_tokens[nth] = piece.num_cached_tokens
        return choice

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens)},
        }
