"""`vattn generate` and `vattn chat`."""

import contextlib
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

import vattn
from vattn.cli.options import Model, with_engine_flags, with_sampling_flags
from vattn.runtime.errors import EngineError, InvalidRequestError
from vattn.runtime.sampling_params import SamplingParams

System = Annotated[str | None, typer.Option(help="A system message.")]


def _answer(llm: "vattn.LLM", prompt: Any, params: SamplingParams) -> str:
    """Print the answer as it comes, and return it. Reasoning goes to standard error."""
    text, thought = "", False
    with contextlib.closing(llm.stream(prompt, params)) as pieces:
        for piece in pieces:
            output = piece.outputs[0]
            print(output.reasoning, end="", file=sys.stderr, flush=True)
            thought |= bool(output.reasoning)
            if thought and output.text and not text:
                print("\n", file=sys.stderr)
            print(output.text, end="", flush=True)
            text += output.text
    print()
    if output.finish_reason == "error":
        raise EngineError(str(output.stop_reason))
    return text


def _sampling_params(llm: "vattn.LLM", flags: dict[str, Any]) -> SamplingParams:
    """The answer is greedy and unlimited, unless the engine's sampling defaults or the flags say otherwise."""
    greedy: dict[str, Any] = {"temperature": 0, "max_tokens": None}
    return SamplingParams(**greedy | llm._frontend.sampling_defaults.fields | flags)


def _read(read: Callable[[], str]) -> str:
    """Read text from standard input. It may have a byte order mark and Windows' line ends."""
    text = read().removeprefix("\ufeff").replace("\r\n", "\n")
    if any("\udc80" <= character <= "\udcff" for character in text):
        raise InvalidRequestError(f"Standard input is not valid {sys.stdin.encoding}.")
    return text


def _system_messages(system: str | None) -> list[dict[str, str]]:
    return [{"role": "system", "content": system}] if system else []


@with_engine_flags
@with_sampling_flags
def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="The prompt, or - to read it from standard input.")],
    chat: Annotated[
        bool | None,
        typer.Option(
            "--chat/--raw", help="Send it as a user's message (if the model has a chat template), or continue it."
        ),
    ] = None,
    system: System = None,
    *,
    sampling: dict[str, Any],
    settings: dict[str, Any],
) -> None:
    """Stream the answer to one prompt."""
    prompt = _read(sys.stdin.read) if prompt == "-" else prompt
    if not prompt:
        raise InvalidRequestError("The prompt is empty.")
    if system and chat is False:
        raise InvalidRequestError("--system needs a chat template, which --raw leaves out.")
    with vattn.LLM(model, **settings) as llm:
        params = _sampling_params(llm, sampling)
        as_chat = chat or system or (chat is None and llm.has_chat_template)
        _answer(llm, [*_system_messages(system), {"role": "user", "content": prompt}] if as_chat else prompt, params)


@with_engine_flags
@with_sampling_flags
def chat(model: Model, system: System = None, *, sampling: dict[str, Any], settings: dict[str, Any]) -> None:
    """Hold a conversation. /clear starts a new one, Ctrl-C drops an answer, and Ctrl-D leaves."""
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # Importing it gives input() line editing and history.
    with vattn.LLM(model, **settings) as llm:
        params = _sampling_params(llm, sampling)
        if not llm.has_chat_template:
            raise InvalidRequestError(f"{model} has no chat template. Give one with --chat-template.")
        messages = _system_messages(system)
        with contextlib.suppress(EOFError):
            while True:
                line = _read(lambda: input("> " if sys.stdin.isatty() else "")).strip()
                if line == "/clear":
                    messages = _system_messages(system)
                elif line:
                    asked = [*messages, {"role": "user", "content": line}]
                    try:
                        messages = [*asked, {"role": "assistant", "content": _answer(llm, asked, params)}]
                    except KeyboardInterrupt:
                        print()
                    except InvalidRequestError as error:
                        print(f"vattn: {error} /clear starts a new conversation.", file=sys.stderr)
