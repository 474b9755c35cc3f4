"""/v1/chat/completions."""

from collections.abc import Sequence
from typing import ClassVar

from vattn.runtime.api.openai.body import Body
from vattn.runtime.api.openai.call import Call
from vattn.runtime.api.openai.errors import Json
from vattn.runtime.api.openai.logprobs import LogprobWriter, by_token_id
from vattn.runtime.api.openai.shapes import MESSAGES, OBJECT, TOOL_CHOICE, TOOLS
from vattn.runtime.errors import InvalidRequestError
from vattn.runtime.outputs import CompletionOutput, RequestOutput
from vattn.runtime.prompts import Chat, Prompt
from vattn.runtime.sampling_params import SamplingParams, brief


def read_chat(body: Body) -> Chat:
    continued = body.switch("continue_final_message")
    prompted = body.switch("add_generation_prompt", not continued)
    variables = body.take("chat_template_kwargs", OBJECT, {})
    if not isinstance(variables, dict):
        raise InvalidRequestError(f"chat_template_kwargs must be a JSON object, not {brief(variables)}.")
    offer = body.take("tools", TOOLS), body.take("tool_choice", TOOL_CHOICE), body.switch("parallel_tool_calls", True)
    return Chat(body.need("messages", MESSAGES), prompted, continued, variables, *offer)


class ChatCall(Call):
    example: ClassVar[Json] = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 20}
    id_prefix = "chatcmpl"
    response_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def response(self, results: Sequence[RequestOutput]) -> Json:
        response = super().response(results)
        if self._with_token_ids:
            response["prompt_token_ids"] = results[0].prompt_token_ids
        if self._with_prompt_logprobs:
            response["prompt_logprobs"] = by_token_id(results[0].prompt_logprobs or ())
        return response

    def _read(self, body: Body, sampling: Json) -> tuple[list[Prompt], SamplingParams]:
        older = body.count("max_tokens", 1)
        sampling["max_tokens"] = body.count("max_completion_tokens", 1) or older
        top = body.count("top_logprobs") or 0
        if body.switch("logprobs"):
            self._logprobs, sampling["logprobs"] = LogprobWriter(top, self._namer), top
        elif top:
            raise InvalidRequestError("top_logprobs needs logprobs to be true.")
        self._calls_sent: dict[int, int] = {}  # by choice
        return [read_chat(body)], SamplingParams(**sampling)

    def _write(self, choice: Json, piece: RequestOutput, output: CompletionOutput, first: bool, streamed: bool) -> None:
        message = output.message
        if not first:
            del message["role"]
        if streamed and output.tool_calls:
            sent = self._calls_sent.get(output.index, 0)
            message["tool_calls"] = [{"index": at, **call} for at, call in enumerate(message["tool_calls"], sent)]
            self._calls_sent[output.index] = sent + len(output.tool_calls)
        choice["delta" if streamed else "message"] = message
        choice["logprobs"] = self._logprobs and self._logprobs.for_chat(output.token_ids, output.logprobs or ())
