"""/v1/completions."""

import weakref
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import Field, SkipValidation

from vattn.runtime.api.calls.adapter import CallContext, ResponseWriter, Route
from vattn.runtime.api.calls.events import Event, Finish, Start, Text, Tokens
from vattn.runtime.api.calls.json_parts import Json, JsonParts, json_array, json_object, to_json
from vattn.runtime.api.calls.request import CallRequest
from vattn.runtime.api.calls.validation import Switch
from vattn.runtime.api.openai.errors import ERROR_FORMAT
from vattn.runtime.api.openai.fields import Count, GenerationBody, NonEmptyText, PositiveCount
from vattn.runtime.api.openai.logprobs import LogprobWriter, prompt_logprobs_json
from vattn.runtime.api.openai.response_schemas import CompletionResponse
from vattn.runtime.api.openai.text_offsets import OutputOffsets, prompt_offsets
from vattn.runtime.api.openai.writer import ChoicesWriter
from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.prompts import Prompt
from vattn.runtime.sampling_params import NUMBERS, SamplingParams, brief

OnePrompt = NonEmptyText | Annotated[list[Count], Field(min_length=1)]


class CompletionBody(GenerationBody):
    examples: ClassVar[Sequence[Json]] = [{"prompt": "One, two,", "echo": True, "max_tokens": 20}]
    nullable: ClassVar[frozenset[str]] = frozenset({"max_tokens"})  # As in vLLM, a null asks for as many as fit.

    prompt: SkipValidation[OnePrompt | Annotated[list[OnePrompt], Field(min_length=1)]]
    max_tokens: Count | None = SamplingParams.max_tokens
    echo: Switch = False
    logprobs: Count | None = None
    add_special_tokens: Switch = True
    best_of: PositiveCount = 1

    @classmethod
    def prompt_for_routing(cls, fields: Json) -> Prompt:
        return _split_prompts(fields["prompt"])[0]

    def adapt(self, context: CallContext) -> tuple[CallRequest, ResponseWriter]:
        prompts, score_only = _split_prompts(self.prompt), self.max_tokens == 0
        if score_only and not self.echo:
            raise InvalidRequestError(f"max_tokens must be {NUMBERS['max_tokens'].description}, or 0 with echo.")
        if self.best_of not in (1, self.n):
            raise InvalidRequestError("best_of is not supported. Leave it out, or send the same as n.")
        params = self.sampling_params(
            context,
            max_tokens=1 if score_only else self.max_tokens,
            logprobs=self.logprobs,
            prompt_logprobs=self.logprobs if self.echo else None,
        )
        request = CallRequest(
            [(prompt, params) for prompt in prompts],
            self.stream,
            truncate_to=self.truncate_prompt_tokens,
            add_special_tokens=self.add_special_tokens,
            score_only=score_only,
            prompt_in_each_choice=self.echo or self.prompt_logprobs is not None or self.returns_token_ids(context),
        )
        return request, CompletionWriter(self, context)


def _split_prompts(given: Any) -> list[Prompt]:
    """The field holds one prompt or a list of them. The front end checks the token ids."""
    is_several = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts: list[Any] = given if is_several else [given]
    for prompt in prompts:
        if not isinstance(prompt, str | list):
            raise InvalidRequestError(f"A prompt must be text or a list of token ids, not {brief(prompt)}.")
    return prompts


class _WrittenPrompt(NamedTuple):
    """What each choice of a prompt repeats. It is written once, and the choices share the parts."""

    fields: dict[str, JsonParts]
    echo_json: str  # The echoed text as a JSON string, without its closing quote.
    echo_length: int
    echo_logprobs: dict[str, JsonParts]


class CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl"
    response_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, context: CallContext) -> None:
        super().__init__(body, context)
        self._tokenizer, self._echo = context.frontend.tokenizer, body.echo
        self._add_special_tokens, self._skip_special_tokens = body.add_special_tokens, body.skip_special_tokens
        naming_tokenizer = None if body.return_tokens_as_token_ids else self._tokenizer
        self._logprobs = None if body.logprobs is None else LogprobWriter(body.logprobs, naming_tokenizer)
        self._prompts = weakref.WeakKeyDictionary[Start, _WrittenPrompt]()
        self._offsets: dict[int, OutputOffsets] = {}  # For each unfinished choice.

    def _content(self, choice: int, events: Sequence[Event]) -> Json:
        fields: Json = {"text": "", "logprobs": None}
        prompt = None
        for event in events:
            match event:
                case Text():
                    fields["text"] += event.text
                case Tokens() if self._logprobs:
                    offsets = self._offsets[choice].add(event.ids)
                    own = self._logprobs.for_completion(event.ids, event.logprobs, offsets)
                    echoed: dict[str, JsonParts] = prompt.echo_logprobs if prompt else {}
                    fields["logprobs"] = json_object(
                        {name: json_array([echoed.get(name, JsonParts()), items]) for name, items in own.items()}
                    )
                case Start():
                    if (prompt := self._prompts.get(event)) is None:
                        prompt = self._prompts[event] = self._write_prompt(event)
                    if self._logprobs:
                        self._offsets[choice] = OutputOffsets(
                            self._tokenizer, event.prompt_token_ids, self._skip_special_tokens, prompt.echo_length
                        )
                case Finish():
                    self._offsets.pop(choice, None)
        if prompt:
            fields |= prompt.fields
            if self._echo:
                fields["text"] = JsonParts([prompt.echo_json, to_json(fields["text"])[1:]])
        return fields

    def _write_prompt(self, start: Start) -> _WrittenPrompt:
        token_ids, fields, text, logprobs = start.prompt_token_ids, {}, "", {}
        if self._with_token_ids:
            fields["prompt_token_ids"] = JsonParts([to_json(token_ids)])
        if self._with_prompt_logprobs:
            fields["prompt_logprobs"] = prompt_logprobs_json(start.prompt_logprobs)
        if self._echo and self._tokenizer:
            text = start.prompt or self._tokenizer.decode(token_ids)
        if self._echo and self._logprobs:
            offsets = prompt_offsets(self._tokenizer, start.prompt, token_ids, self._add_special_tokens)
            logprobs = self._logprobs.for_echo(token_ids, start.prompt_logprobs.tokens, offsets)
        return _WrittenPrompt(fields, to_json(text)[:-1], len(text), logprobs)


ROUTE = Route(CompletionBody, CompletionResponse, ERROR_FORMAT)
