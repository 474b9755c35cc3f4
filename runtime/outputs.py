"""The classes that hold results. A stream yields *pieces*: the same classes, holding only what is new."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from vattn.runtime.scored_tokens import Scored, ScoredTokens

if TYPE_CHECKING:  # The gRPC client uses these classes, and does not load numpy.
    import numpy as np
    import numpy.typing as npt


@dataclass
class Logprob:
    logprob: float
    rank: int  # 1 is the likeliest token
    decoded_token: str | None = None


TokenLogprobs = dict[int, Logprob]  # by token id: the token itself first, then the likeliest in order
TokenText = Callable[[int], str]
Vector: TypeAlias = "npt.NDArray[np.float32]"


def token_logprobs(scored: Scored, token_text: TokenText | None) -> TokenLogprobs:
    own_rank, token_ids, values = scored
    return {
        token: Logprob(value, rank or own_rank, token_text(token) if token_text else None)
        for rank, (token, value) in enumerate(zip(token_ids, values, strict=True))
    }


@dataclass(frozen=True)
class PromptScores:
    """Iterating makes the items of `RequestOutput.prompt_logprobs` one at a time, so a server never holds them all."""

    tokens: ScoredTokens = field(default_factory=ScoredTokens)  # from the second on; fewer if the request failed early
    token_text: TokenText | None = None

    def __iter__(self) -> Iterator[TokenLogprobs | None]:
        yield None
        for scored in self.tokens.rows():
            yield token_logprobs(scored, self.token_text)


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object


@dataclass
class ToolCallDelta:
    """A part of a tool call that is still being written. Only the HTTP server asks for these."""

    index: int  # among the choice's tool calls
    id: str | None = None  # The id and the name come once, in a tool call's first delta.
    name: str | None = None
    arguments: str = ""  # the next fragment of the JSON text


@dataclass
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] | None = None
    # "stop", "length", "tool_calls", "abort", or "error" with its cause as the stop_reason
    finish_reason: str | None = None
    stop_reason: str | int | None = None  # the stop string or the one of stop_token_ids; None for an EOS token
    reasoning: str = ""  # In a chat, the reasoning and the tool calls are not part of `text`.
    tool_calls: list[ToolCall] = field(default_factory=list)  # complete ones only
    tool_call_deltas: list[ToolCallDelta] = field(default_factory=list, repr=False, compare=False)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an assistant message in OpenAI's form, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning"] = message["reasoning_content"] = self.reasoning  # Clients read one or the other.
        if self.tool_calls:
            message["content"] = self.text or None
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message

    @property
    def cumulative_logprob(self) -> float | None:
        if self.logprobs is None:
            return None
        return sum(entry[token].logprob for token, entry in zip(self.token_ids, self.logprobs, strict=True))


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput] = field(default_factory=list)  # A piece has only the choices with new output.
    prompt_logprobs: list[TokenLogprobs | None] | None = None  # None for the first token; a stream's first piece has it
    num_cached_tokens: int = 0
    finished: bool = False
    # The servers ask for this in place of `prompt_logprobs`.
    prompt_scores: PromptScores | None = field(default=None, repr=False, compare=False)
    # A pooling model's vector, on its way to a server's response or to one of the results below.
    pooled: "Vector | None" = field(default=None, repr=False, compare=False)

    def add(self, piece: "RequestOutput") -> None:
        """Append a later piece of the same stream."""
        self.prompt_logprobs = self.prompt_logprobs or piece.prompt_logprobs
        self.prompt_scores = self.prompt_scores or piece.prompt_scores
        self.num_cached_tokens, self.finished, self.pooled = piece.num_cached_tokens, piece.finished, piece.pooled
        by_index = {output.index: output for output in self.outputs}
        for new in piece.outputs:
            output = by_index.setdefault(new.index, CompletionOutput(new.index))
            output.text += new.text
            output.reasoning += new.reasoning
            output.tool_calls += new.tool_calls
            output.token_ids += new.token_ids
            if new.logprobs is not None:
                output.logprobs = output.logprobs or []
                output.logprobs += new.logprobs
            output.finish_reason, output.stop_reason = new.finish_reason, new.stop_reason
        self.outputs = [by_index[index] for index in sorted(by_index)]


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class EmbeddingRequestOutput:
    request_id: str
    outputs: EmbeddingOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True


@dataclass
class ScoringOutput:
    score: float


@dataclass
class ScoringRequestOutput:
    request_id: str
    outputs: ScoringOutput
    prompt_token_ids: list[int]  # of the query and the document
    num_cached_tokens: int = 0
    finished: bool = True
