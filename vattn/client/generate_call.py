"""Writes the request of one `generate` or `stream` call and reads its responses, for both clients."""

from collections.abc import Sequence
from typing import Any

from vattn.protos.v1 import inference_pb2 as pb
from vattn.runtime.api.grpc.requests import write_chat, write_prompt
from vattn.runtime.api.grpc.results import read_piece, read_prompt_fields
from vattn.runtime.errors import UnavailableError
from vattn.runtime.outputs import RequestOutput
from vattn.runtime.prompts import Chat, Prompt, for_each_prompt
from vattn.runtime.sampling_params import SamplingParams, checked_text


class GenerateCall:
    """Send `request` to GenerateStream, `read` each response, then `end`."""

    def __init__(self, prompts: Sequence[tuple[Prompt, SamplingParams]], streaming: bool) -> None:
        self.request = pb.GenerateRequest(prompts=for_each_prompt(write_prompt, prompts), whole_outputs=not streaming)
        self.results: list[RequestOutput] = []  # empty until the prompts are accepted; filled in unless streaming
        self._with_logprobs = [params.logprobs is not None for _, params in prompts]
        self._streaming, self._unfinished = streaming, len(prompts)

    def read(self, response: pb.GenerateResponse) -> list[RequestOutput]:
        """The pieces in a response. The first response has none."""
        if not self.results:
            self.results = [read_prompt_fields(result) for result in response.results]
            return []
        pieces = []
        for message in response.results:
            result = self.results[message.prompt_index]
            pieces.append(piece := read_piece(message, result, self._with_logprobs[message.prompt_index]))
            self._unfinished -= piece.finished
            if not self._streaming:
                result.add(piece)
        return pieces

    def end(self) -> None:
        if self._unfinished:
            raise UnavailableError("The server ended the call before the output was complete.")


def tokenize_request(prompt: Any, add_special_tokens: bool) -> pb.TokenizeRequest:
    if isinstance(prompt, list | tuple):
        return pb.TokenizeRequest(chat=write_chat(Chat(prompt)))
    return pb.TokenizeRequest(text=checked_text("The prompt", prompt), add_special_tokens=add_special_tokens)
