"""Turns one prompt's sampled tokens into outputs.

This runs on the thread that reads the output, not on the engine's, so detokenizing never delays a step.
"""

import functools
from collections.abc import Callable, Sequence

from vattn.runtime.engine.factory import AnyEngine
from vattn.runtime.errors import EngineError
from vattn.runtime.outputs import CompletionOutput, PromptScores, RequestOutput, token_logprobs
from vattn.runtime.scheduling.request import Request
from vattn.runtime.scored_tokens import ScoredTokens
from vattn.runtime.text.chat.reply_spec import ReplySpec
from vattn.runtime.text.output_parser import OutputParser
from vattn.runtime.text.tokenizer import Tokenizer


class Generation:
    """A checked prompt and its `n` requests, one for each choice. Only one thread at a time may read it."""

    def __init__(
        self,
        empty_output: RequestOutput,
        requests: list[Request],
        engine: AnyEngine,
        tokenizer: Tokenizer | None,
        reply: ReplySpec | None,
    ) -> None:
        self.request_id, self.prompt = empty_output.request_id, empty_output.prompt
        self.prompt_token_ids = empty_output.prompt_token_ids
        self.prompt_length = requests[0].prompt_length
        self.requests, self.params = requests, requests[0].params
        self._engine, self._tokenizer = engine, tokenizer if self.params.detokenize else None
        self._token_text = self._tokenizer.token_text if self._tokenizer else None
        # For each unfinished choice, the position in its request's tokens up to which `read` has returned them.
        self._read_positions = {index: request.prompt_length for index, request in enumerate(requests)}
        self._reply = reply
        self._parsers: dict[int, OutputParser] = {}
        self.streams_tool_calls = False  # Set it before the first `read`, to get `tool_call_deltas` in the pieces.
        self._started = self._is_compact = False

    @functools.cached_property
    def prompt_token_ids(self) -> list[int]:
        """Made from the request's array, if `compact` has dropped the list that it came with."""
        return self.requests[0].tokens[: self.prompt_length].tolist()

    def compact(self) -> None:
        """Keep the prompt in arrays for as long as possible, as a server that holds thousands of prompts must.

        Its ids become a list only when output is read, and pieces get `prompt_scores` in place of `prompt_logprobs`.
        """
        self._is_compact = True
        del self.prompt_token_ids

    @property
    def finished(self) -> bool:
        """Whether `read` has returned the last piece."""
        return not self._read_positions

    def unread_groups(self, max_items: int) -> list[tuple[list[int], int]]:
        """Split the unfinished choices into groups to `read`, each with its number of tokens and log-probabilities.

        A group ends with the choice that takes it past `max_items`.
        """
        params, groups, choices, items = self.params, [], list[int](), 0
        if not (self._started or self._is_compact) and params.prompt_logprobs is not None:
            items = self.prompt_length * (params.prompt_logprobs + 2)
        items_per_token = 1 if params.logprobs is None else params.logprobs + 2
        for index, start in self._read_positions.items():
            if choices and items > max_items:
                groups.append((choices, items))
                choices, items = [], 0
            choices.append(index)
            items += (len(self.requests[index].tokens) - start) * items_per_token
        return [*groups, (choices, items)]

    def empty_output(self) -> RequestOutput:
        """Return an output with no choices yet, to which the pieces can be added."""
        return RequestOutput(self.request_id, self.prompt, self.prompt_token_ids)

    def set_listener(self, notify: Callable[[], object], streaming: bool) -> None:
        """Make the engine's loop call `notify` at every token if `streaming`, and else when a request finishes.

        Stop strings are found by the reader, so a request that has any is always notified at every token.
        """
        for request in self.requests:
            request.notify, request.streaming = notify, streaming or bool(self.params.stop)

    def abort(self) -> None:
        self._engine.finish(self.requests)

    def read(self, choices: Sequence[int] | None = None) -> RequestOutput | None:
        """Return all output since the last `read`, of the given choices or of all, or None if there is none."""
        first = self.requests[0]
        if not self._started and len(first.tokens) == first.prompt_length and not first.finish_reason:
            return None  # The first piece carries the prompt's log-probabilities, which the first choice computes.
        piece = self.empty_output()
        piece.outputs = [output for index in choices or [*self._read_positions] if (output := self._read_choice(index))]
        if not piece.outputs:
            return None
        piece.num_cached_tokens, piece.finished = first.cached_tokens or 0, self.finished
        if not self._started and self.params.prompt_logprobs is not None:
            scores = PromptScores(first.prompt_logprobs, self._token_text)
            if self._is_compact:
                piece.prompt_scores = scores
            else:
                piece.prompt_logprobs = list(scores)
        self._started = True
        if first.finish_reason:  # The engine no longer needs them, and a large call lives on long after this prompt.
            first.prompt_logprobs = ScoredTokens()
        return piece

    def _read_choice(self, index: int) -> CompletionOutput | None:
        request, start = self.requests[index], self._read_positions[index]
        output = CompletionOutput(index, finish_reason=request.finish_reason)
        if request.engine_error:
            raise EngineError(str(request.engine_error))
        if output.finish_reason and request.request_error:
            output.stop_reason = str(request.request_error)
        output.token_ids = request.tokens[start:].tolist()
        if output.token_ids and output.token_ids[-1] in request.stop_ids:  # The engine may not have marked it yet.
            output.finish_reason, last = "stop", output.token_ids[-1]
            output.stop_reason = last if last in (self.params.stop_token_ids or ()) else None
        if not output.token_ids and not output.finish_reason:
            return None
        if self._tokenizer:
            if not (parser := self._parsers.get(index)):
                parser = self._parsers[index] = OutputParser(
                    self._tokenizer,
                    self.prompt_token_ids,
                    self.params,
                    request.stop_ids,
                    self._reply,
                    self.streams_tool_calls,
                )
            parser.parse(output)
            if parser.stop_string:
                self._engine.finish([request], "stop")
        self._read_positions[index] = end = start + len(output.token_ids)
        if self.params.logprobs is not None:
            scored = request.logprobs.rows(start - request.prompt_length, end - request.prompt_length)
            output.logprobs = [token_logprobs(each, self._token_text) for each in scored]
        if output.finish_reason:
            del self._read_positions[index]
            request.logprobs = ScoredTokens()  # A large call lives on long after this choice.
        return output
