"""Streams completions from any OpenAI-compatible server, and records when their tokens arrive."""

import json
import time
from array import array
from dataclasses import dataclass, field
from typing import Any, Self

import aiohttp

from vattn.bench.remote import Remote, printable
from vattn.runtime.errors import ConfigError, InvalidRequestError, UnavailableError, VattnError

# Optional fields of a request, best set first. If a server refuses one set, the next is tried.
OPTIONS: tuple[dict[str, Any], ...] = (
    {
        "ignore_eos": True,
        "return_token_ids": False,  # Servers differ in their default, and echoing the prompt costs time.
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    },
    {"ignore_eos": True, "stream_options": {"include_usage": True}},
    {"stream_options": {"include_usage": True}},
    {},
)


@dataclass
class Stream:
    """The arrival times of one response's events. An event may hold several tokens or none, and a token no text."""

    error: VattnError | None = None
    finished: bool = False
    token_ids: list[int] = field(default_factory=list)  # if the request asked for them
    cached_tokens: int | None = None  # of the prompt, if the server says
    _counted: int = 0  # output tokens so far, according to the server's usage
    # The times of the events that raised that count, of those that had text, and of all.
    _with_tokens: "array[float]" = field(default_factory=lambda: array("d"))
    _with_text: "array[float]" = field(default_factory=lambda: array("d"))
    _all: "array[float]" = field(default_factory=lambda: array("d"))
    _uncounted: bool = False  # Some event came without usage.

    @property
    def times(self) -> "array[float]":
        """When tokens arrived. Without usage, the events with text stand for them, or all events if none has text."""
        times = (self._with_text or self._all) if self._uncounted else self._with_tokens
        return times[: self._counted or None]

    @property
    def tokens(self) -> int:
        return self._counted or len(self.times)

    def add(self, event: dict[str, Any], now: float) -> None:
        if "error" in event or event.get("object") == "error":
            raise UnavailableError(f"A stream ended in an error: {printable(event.get('error', event))}")
        before, usage = self._counted, event.get("usage")
        if usage:
            self._counted = int(usage["completion_tokens"])
            if (cached := (usage.get("prompt_tokens_details") or {}).get("cached_tokens")) is not None:
                self.cached_tokens = int(cached)
        for choice in event.get("choices") or ():
            if (reason := choice.get("finish_reason")) in ("error", "abort"):
                raise UnavailableError(f"A stream ended in an error: {printable(choice.get('stop_reason') or reason)}")
            self.finished |= bool(reason)
            self._uncounted |= not usage
            self.token_ids += choice.get("token_ids") or ()
            self._all.append(now)
            if self._counted > before:
                self._with_tokens.append(now)
            if choice.get("text"):
                self._with_text.append(now)


@dataclass
class Completions:
    remote: Remote
    model: str
    max_model_len: int | None
    options: dict[str, Any]

    @classmethod
    async def connect(cls, remote: Remote, model: str | None, prompt: list[int], with_token_ids: bool = False) -> Self:
        """Find the model's name, and try short requests to find which optional fields the server accepts.

        `with_token_ids` asks for each reply's token ids, and refuses a server that sends none.
        """
        try:
            listed = {card["id"]: card.get("max_model_len") for card in (await remote.get("/v1/models"))["data"]}
        except (InvalidRequestError, ConfigError, LookupError, TypeError):
            listed = {}
        if (model := model or next(iter(listed), None)) is None:
            raise ConfigError(f"{remote.root}/v1/models lists no model. Check the URL, or give the name as MODEL.")
        for options in OPTIONS:
            if with_token_ids and "return_token_ids" in options:
                options = options | {"return_token_ids": True}
            server = cls(remote, model, limit if isinstance(limit := listed.get(model), int) else None, options)
            probe = await server.stream(server.body(prompt, 1))
            if not isinstance(error := probe.error, InvalidRequestError):
                break
        if isinstance(error, InvalidRequestError) and (model in listed or not listed):  # The name was right.
            raise InvalidRequestError(f"{error}\nThe prompt had token ids up to {max(prompt)}; see --vocab-size.")
        if error:
            raise error
        if with_token_ids and not probe.token_ids:
            raise ConfigError(
                f"{remote.root} sends no token ids for return_token_ids, so a conversation's next turn could not "
                "repeat its reply. Choose another --workload."
            )
        return server

    def body(self, prompt: list[int], output: int) -> bytes:
        fields = {"model": self.model, "prompt": prompt, "max_tokens": output, "temperature": 0, "stream": True}
        return json.dumps(fields | self.options, separators=(",", ":")).encode()

    async def stream(self, body: bytes) -> Stream:
        stream, rest = Stream(), b""
        try:
            async with await self.remote.open("/v1/completions", body) as response:
                while data := await response.content.readany():
                    now = time.perf_counter()
                    *lines, rest = (rest + data).split(b"\n")
                    for line in lines:
                        if line.startswith(b"data:") and (text := line[5:].strip()) != b"[DONE]":
                            stream.add(json.loads(text.decode()), now)
            if not (stream.finished and stream.times):
                raise UnavailableError("A stream ended before it had both a token and a finish_reason.")
        except VattnError as error:
            stream.error = error
        except (aiohttp.ClientError, TimeoutError) as error:
            stream.error = self.remote.connection_error(error)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            stream.error = UnavailableError(f"A stream held something other than a completion: {printable(error)}")
        return stream
