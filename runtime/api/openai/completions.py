"""/v1/completions."""

from typing import Any, ClassVar

from vattn.runtime.api.openai.body import Body
from vattn.runtime.api.openai.call import Call
from vattn.runtime.api.openai.errors import Json
from vattn.runtime.api.openai.logprobs import LogprobWriter, by_token_id
from vattn.runtime.api.openai.shapes import PROMPT
from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.outputs import CompletionOutput, RequestOutput, TokenLogprobs
from vattn.runtime.prompts import Prompt
from vattn.runtime.sampling_params import SamplingParams, brief


def _prompts(prompt: Any) -> list[Any]:
    several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    prompts = prompt if several else [prompt]
    for each in prompts:
        if not isinstance(each, str | list):
            raise InvalidRequestError(f"A prompt must be text or a list of token ids, not {brief(each)}.")
    return prompts


class CompletionCall(Call):
    example: ClassVar[Json] = {"prompt": "One, two,", "echo": True, "max_tokens": 20}  # echo allows 0 tokens
    id_prefix = "cmpl"
    response_object = chunk_object = "text_completion"

    def _read(self, body: Body, sampling: Json) -> tuple[list[Prompt], SamplingParams]:
        prompts = _prompts(body.need("prompt", PROMPT))
        self._special_tokens = body.switch("add_special_tokens", True)
        self._echo = body.switch("echo")
        max_tokens = body.count("max_tokens", 0 if self._echo else 1)
        self._prompt_only = max_tokens == 0  # the engine makes one token all the same, which is dropped
        # As in vLLM, a null asks for as many as fit, and only leaving the field out asks for the default.
        if "max_tokens" in body.names:
            sampling["max_tokens"] = 1 if self._prompt_only else max_tokens
        if (top := body.count("logprobs")) is not None:
            self._logprobs, sampling["logprobs"] = LogprobWriter(top, self._namer), top
        if self._echo and top is not None:
            sampling.setdefault("prompt_logprobs", top)
        params = SamplingParams(**sampling)
        if body.count("best_of", 1) not in (None, 1, params.n):
            raise InvalidRequestError("best_of is not supported. Leave it out, or send the same as n.")
        self._offsets: dict[int, int] = {}  # by choice
        self._prompt_logprobs: dict[str, list[TokenLogprobs | None]] = {}  # only a stream's first piece has them
        return prompts, params

    def _write(self, choice: Json, piece: RequestOutput, output: CompletionOutput, first: bool, streamed: bool) -> None:
        if self._prompt_only:
            output.text, output.token_ids, output.logprobs = "", [], []
            if output.finish_reason != "error":
                output.finish_reason, output.stop_reason = "length", None
        echo = first and self._echo
        choice["text"] = self._prompt_text(piece) + output.text if echo else output.text
        choice["logprobs"] = self._logprobs and self._scores(self._logprobs, choice["index"], piece, output, echo)
        if first and self._with_token_ids:
            choice["prompt_token_ids"] = piece.prompt_token_ids
        if self._with_prompt_logprobs:
            choice["prompt_logprobs"] = by_token_id(piece.prompt_logprobs or ())

    def _prompt_text(self, piece: RequestOutput) -> str:
        return piece.prompt or (self._tokenizer.decode(piece.prompt_token_ids) if self._tokenizer else "")

    def _scores(
        self, writer: LogprobWriter, index: int, piece: RequestOutput, output: CompletionOutput, echo: bool
    ) -> Json:
        token_ids, scored = output.token_ids, list[TokenLogprobs | None](output.logprobs or ())
        if echo:
            token_ids = piece.prompt_token_ids + token_ids
            known = self._prompt_logprobs.setdefault(piece.request_id, piece.prompt_logprobs or [])
            scored = known + [None] * (len(piece.prompt_token_ids) - len(known)) + scored  # it may have failed early
        offset = self._offsets.get(index, 0)
        written = writer.for_completion(token_ids, scored, offset)
        self._offsets[index] = offset + sum(map(len, written["tokens"]))
        return written
