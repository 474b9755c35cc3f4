"""What the responses of completions and chat completions share: the envelope around the choices, and the usage."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from vattn.runtime.api.calls.adapter import CallContext, ResponseWriter
from vattn.runtime.api.calls.events import Event, Finish, Tokens, Usage
from vattn.runtime.api.calls.json_parts import Json, JsonParts, json_array, json_object, to_json
from vattn.runtime.api.openai.errors import DONE
from vattn.runtime.api.openai.fields import GenerationBody


class ChoicesWriter(ResponseWriter):
    """In a stream, each group of events becomes one chunk with one choice."""

    id_prefix: ClassVar[str]
    response_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: GenerationBody, context: CallContext) -> None:
        """It keeps no reference to the body, which may be large."""
        response_id = body.response_id(self.id_prefix, context)
        self._envelope: Json = {"id": response_id, "created": int(time.time()), "model": context.model_name}
        self._chunk_start = "data: " + to_json(self._envelope | {"object": self.chunk_object})[:-1] + ',"choices":['
        self._stream, self._with_token_ids = body.stream, body.returns_token_ids(context)
        self._with_prompt_logprobs = body.prompt_logprobs is not None
        self._usage_at_end = body.stream_options.include_usage
        self._usage_in_chunks = self._usage_at_end and body.stream_options.continuous_usage_stats
        self._choices: dict[int, JsonParts] = {}  # Of a response that is not streamed.

    @abstractmethod
    def _content(self, choice: int, events: Sequence[Event]) -> Json:
        """The fields of a choice that are the route's own: its text or message, and its log-probabilities."""

    def write(self, choice: int, events: Sequence[Event], usage: Usage) -> list[str]:
        fields = {"index": choice, **self._content(choice, events), "finish_reason": None}
        for event in events:
            if isinstance(event, Finish):
                fields["finish_reason"], fields["stop_reason"] = event.reason, event.stop_reason
            elif self._with_token_ids and isinstance(event, Tokens):
                fields["token_ids"] = event.ids
        if not self._stream:
            self._choices[choice] = json_object(fields)
            return []
        if self._usage_in_chunks:
            chunk_end = _chunk_end_with(usage)
        else:
            chunk_end = '],"usage":null}\n\n' if self._usage_at_end else "]}\n\n"
        return [self._chunk_start, *json_object(fields), chunk_end]

    def end(self, usage: Usage) -> list[str]:
        if self._stream:
            return [self._chunk_start, _chunk_end_with(usage), DONE] if self._usage_at_end else [DONE]
        choices = json_array(self._choices[index] for index in sorted(self._choices))
        return json_object(
            self._envelope | {"object": self.response_object, "choices": choices, "usage": _usage_json(usage)}
        )


def _chunk_end_with(usage: Usage) -> str:
    return f'],"usage":{to_json(_usage_json(usage))}}}\n\n'


def _usage_json(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
