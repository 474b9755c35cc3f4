"""Converts outputs to messages and back. The client imports this too, so it must load no torch."""

from collections.abc import Callable, Iterable

from vattn.protos.v1 import inference_pb2 as pb
from vattn.runtime.outputs import CompletionOutput, Logprob, RequestOutput, TokenLogprobs, ToolCall


def write_prompt_fields(message: pb.RequestOutput, index: int, result: RequestOutput) -> None:
    """Write the fields that describe the prompt. A stream sends them once, in its first message."""
    message.prompt_index, message.request_id = index, result.request_id
    message.prompt_token_ids.extend(result.prompt_token_ids)
    if result.prompt is not None:
        message.prompt = result.prompt


def read_prompt_fields(message: pb.RequestOutput) -> RequestOutput:
    prompt = message.prompt if message.HasField("prompt") else None
    return RequestOutput(message.request_id, prompt, message.prompt_token_ids[:])


def write_piece(message: pb.RequestOutput, index: int, piece: RequestOutput) -> None:
    """This runs for every streamed token, so it skips the fields that keep their defaults."""
    if index:
        message.prompt_index = index
    for output in piece.outputs:
        choice = message.outputs.add(index=output.index, text=output.text, token_ids=output.token_ids)
        if output.logprobs:
            _write_logprobs(choice.logprobs.add, output.logprobs)
        if output.reasoning:
            choice.reasoning = output.reasoning
        for tool_call in output.tool_calls:
            choice.tool_calls.add(**vars(tool_call))
        if output.finish_reason:
            choice.finish_reason = output.finish_reason
            if isinstance(output.stop_reason, str):
                choice.stop_string = output.stop_reason
            elif output.stop_reason is not None:
                choice.stop_token_id = output.stop_reason
    if prompt_logprobs := piece.prompt_scores or piece.prompt_logprobs:
        _write_logprobs(message.prompt_logprobs.add, prompt_logprobs)
    if piece.num_cached_tokens:
        message.num_cached_tokens = piece.num_cached_tokens
    if piece.finished:
        message.finished = True


def read_piece(message: pb.RequestOutput, empty_output: RequestOutput, with_logprobs: bool) -> RequestOutput:
    piece = RequestOutput(empty_output.request_id, empty_output.prompt, empty_output.prompt_token_ids)
    piece.num_cached_tokens, piece.finished = message.num_cached_tokens, message.finished
    if message.prompt_logprobs:
        piece.prompt_logprobs = [_read_logprobs(each) or None for each in message.prompt_logprobs]
    for choice in message.outputs:
        output = CompletionOutput(choice.index, choice.text, choice.token_ids[:], reasoning=choice.reasoning)
        output.tool_calls = [ToolCall(each.id, each.name, each.arguments) for each in choice.tool_calls]
        if with_logprobs:
            output.logprobs = [*map(_read_logprobs, choice.logprobs)]
        if choice.finish_reason:
            output.finish_reason, reason = choice.finish_reason, choice.WhichOneof("stop_reason")
            output.stop_reason = getattr(choice, reason) if reason else None
        piece.outputs.append(output)
    return piece


def _write_logprobs(add_position: Callable[[], pb.TokenLogprobs], positions: Iterable[TokenLogprobs | None]) -> None:
    for entries in positions:
        add_entry = add_position().entries.add
        for token, each in (entries or {}).items():
            add_entry(token_id=token, logprob=each.logprob, rank=each.rank, decoded_token=each.decoded_token)


def _read_logprobs(message: pb.TokenLogprobs) -> TokenLogprobs:
    return {
        each.token_id: Logprob(each.logprob, each.rank, each.decoded_token if each.HasField("decoded_token") else None)
        for each in message.entries
    }
