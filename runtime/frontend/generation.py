"""One prompt's output, read from its requests on the reader's thread, so that text never holds up the engine."""

from collections.abc import Callable

from vattn.runtime.engine.core import Engine
from vattn.runtime.errors import EngineError
from vattn.runtime.outputs import CompletionOutput, Logprob, RequestOutput, TokenLogprobs
from vattn.runtime.scheduling.request import Request, Scored
from vattn.runtime.text.detokenizer import Detokenizer
from vattn.runtime.text.tokenizer import Tokenizer
from vattn.runtime.text.tools.reply import Reply, ReplyParser


class Generation:
    """A prompt that has passed every check. One thread at a time reads it."""

    def __init__(
        self,
        blank: RequestOutput,
        requests: list[Request],
        engine: Engine,
        tokenizer: Tokenizer | None,
        reply: Reply | None,
    ) -> None:
        self.request_id, self.prompt, self.prompt_token_ids = blank.request_id, blank.prompt, blank.prompt_token_ids
        self.requests, self.params = requests, requests[0].params
        self._engine, self._tokenizer = engine, tokenizer if self.params.detokenize else None
        self._read = {index: request.prompt_length for index, request in enumerate(requests)}  # of those still open
        self._detokenizers: dict[int, Detokenizer] = {}
        self._markers = reply.markers if reply else []
        self._parsers = [ReplyParser(reply) for _ in requests] if reply else []
        self._started = False

    @property
    def finished(self) -> bool:
        """Whether `read` has returned the last piece."""
        return not self._read

    @property
    def backlog(self) -> int:
        """About how many tokens and log-probabilities `read` would work through."""
        params, tokens = self.params, 0
        for index, start in self._read.items():
            tokens += len(self.requests[index].tokens) - start
        work = tokens if params.logprobs is None else tokens * (params.logprobs + 2)
        if not self._started and params.prompt_logprobs is not None:
            work += len(self.prompt_token_ids) * (params.prompt_logprobs + 2)
        return work

    def empty_output(self) -> RequestOutput:
        """An output with nothing in it, to `add` the pieces to."""
        return RequestOutput(self.request_id, self.prompt, self.prompt_token_ids)

    def watch(self, notify: Callable[[], object], streaming: bool) -> None:
        """Have the engine's thread call `notify` when there is something to read: at every token, or at the end."""
        for request in self.requests:
            request.notify, request.streaming = notify, streaming or bool(self.params.stop)

    def abort(self) -> None:
        self._engine.finish(self.requests)

    def read(self) -> RequestOutput | None:
        """All that has come since the last call, if anything has."""
        first = self.requests[0]
        if not self._started and len(first.tokens) == first.prompt_length and not first.finish_reason:
            return None  # the first piece tells of the prompt, which only the first choice scores
        piece = self.empty_output()
        piece.outputs = [output for index in list(self._read) if (output := self._read_choice(index))]
        piece.num_cached_tokens, piece.finished = first.cached_tokens or 0, self.finished
        if not self._started and self.params.prompt_logprobs is not None:
            piece.prompt_logprobs = [None, *map(self._logprobs, first.prompt_logprobs)]
        self._started = True
        return piece if piece.outputs else None

    def _read_choice(self, index: int) -> CompletionOutput | None:
        request, start = self.requests[index], self._read[index]
        output = CompletionOutput(index, finish_reason=request.finish_reason)
        if request.error:
            raise EngineError(str(request.error))
        if output.finish_reason:
            output.stop_reason = request.fault
        output.token_ids = request.tokens[start:].tolist()
        if output.token_ids and output.token_ids[-1] in request.stop_ids:  # the engine may be about to say so
            output.finish_reason, last = "stop", output.token_ids[-1]
            output.stop_reason = last if last in (self.params.stop_token_ids or ()) else None
        if not output.token_ids and not output.finish_reason:
            return None
        if self._tokenizer:
            if index not in self._detokenizers:
                self._detokenizers[index] = Detokenizer(
                    self._tokenizer, self.prompt_token_ids, self.params, self._markers
                )
            self._write_text(output, request, self._detokenizers[index])
            if self._parsers:
                self._parsers[index].split(output)
        self._read[index] = end = start + len(output.token_ids)
        if self.params.logprobs is not None:
            scored = request.logprobs[start - request.prompt_length : end - request.prompt_length]
            output.logprobs = [*map(self._logprobs, scored)]
        if output.finish_reason:
            del self._read[index]
        return output

    def _write_text(self, output: CompletionOutput, request: Request, detokenizer: Detokenizer) -> None:
        """Also cuts the output short at a stop string."""
        texts = []
        for count, token in enumerate(output.token_ids, 1):
            if token in request.stop_ids and not self.params.include_stop_str_in_output:
                break
            texts.append(detokenizer.add(token))
            if detokenizer.stop:
                del output.token_ids[count:]
                output.finish_reason, output.stop_reason = "stop", detokenizer.stop
                self._engine.finish([request], "stop")
                break
        if output.finish_reason and not detokenizer.stop:
            texts.append(detokenizer.flush())
        output.text = "".join(texts)

    def _logprobs(self, scored: Scored) -> TokenLogprobs:
        own_rank, token_ids, values = scored
        entries: TokenLogprobs = {}
        for rank, (token, value) in enumerate(zip(token_ids, values, strict=True)):
            entries[token] = Logprob(
                value, rank or own_rank, self._tokenizer.token_text(token) if self._tokenizer else None
            )
        return entries
