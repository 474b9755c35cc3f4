"""What completions and chat completions have in common: sampling fields in, a reply or a stream of events out."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, ClassVar

from vattn.runtime.api.limits import check_choices, check_params, check_prompt_count
from vattn.runtime.api.openai_body import Body
from vattn.runtime.api.openai_errors import Json
from vattn.runtime.api.openai_logprobs import LogprobWriter
from vattn.runtime.config import ServerLimits
from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.frontend import Frontend
from vattn.runtime.outputs import CompletionOutput, RequestOutput
from vattn.runtime.prompts import Prompt
from vattn.runtime.sampling_params import SamplingParams, brief

# The fields of SamplingParams that a body gives under the same name, with the same meaning.
SAMPLING = [each.name for each in fields(SamplingParams) if each.name not in ("max_tokens", "logprobs", "detokenize")]
DONE = "data: [DONE]\n\n"

# ASCII only: some clients would end a line at U+2028.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def _read_response_format(value: Any) -> Json | None:
    """As the fields of StructuredOutputsParams."""
    given = Body(value, "response_format")
    kind, described = given.take("type"), given.take("json_schema")
    given.refuse_the_rest()
    if kind not in ("text", "json_object", "json_schema"):
        raise InvalidRequestError(
            f"response_format's type must be text, json_object or json_schema, not {brief(kind)}."
        )
    if kind != "json_schema":
        return {"json_object": True} if kind == "json_object" else None
    if not isinstance(described, dict) or described.get("schema") is None:
        raise InvalidRequestError('response_format needs "json_schema": {"name": ..., "schema": ...}.')
    return {"json": described["schema"]}


class Call(ABC):
    """A request that has passed every check. Run its `generations`, then ask for the `response` or for `events`."""

    id_prefix: ClassVar[str]
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self, frontend: Frontend, body: Body, model: str, request_id: str | None, limits: ServerLimits | None
    ) -> None:
        self.id = f"{self.id_prefix}-{body.text('request_id') or request_id or uuid.uuid4().hex}"
        self.stream = body.switch("stream")
        self._frontend, self._head = frontend, {"id": self.id, "created": int(time.time()), "model": model}
        self._opening = "data: " + to_json(self._head | {"object": self.chunk_object})[:-1] + ',"choices":['
        self._read_stream_options(body)
        self._with_token_ids = body.switch("return_token_ids", frontend.tokenizer is None)
        self._namer = None if body.switch("return_tokens_as_token_ids") else frontend.tokenizer
        self._logprobs: LogprobWriter | None = None
        self._special_tokens = True
        if (keep := body.count("truncate_prompt_tokens", -1)) == 0:
            raise InvalidRequestError("truncate_prompt_tokens must be at least 1, or -1 for as many as fit.")

        sampling = {name: value for name in SAMPLING if (value := body.take(name)) is not None}
        if constraint := _read_response_format(body.take("response_format", {"type": "text"})):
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
        self.generations = frontend.prepare_all([(prompt, params) for prompt in prompts], keep, self._special_tokens)

        self._n, self._completion_tokens = params.n, 0
        self._prompt_tokens = sum(len(generation.prompt_token_ids) for generation in self.generations)
        self._cached_tokens = [0] * len(prompts)
        self._begun: set[int] = set()  # the choices that a stream has told of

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

    def last_events(self) -> str:
        return (f'{self._opening}],"usage":{to_json(self._usage())}}}\n\n' if self._usage_last else "") + DONE

    @abstractmethod
    def _read(self, body: Body, sampling: Json) -> tuple[list[Prompt], SamplingParams]:
        """Take the fields that are this kind of call's own."""

    @abstractmethod
    def _write(self, choice: Json, piece: RequestOutput, output: CompletionOutput, first: bool, streamed: bool) -> None:
        """Add the text and the log-probabilities to `choice`."""

    def _read_stream_options(self, body: Body) -> None:
        options = Body(body.take("stream_options", {}), "stream_options")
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
