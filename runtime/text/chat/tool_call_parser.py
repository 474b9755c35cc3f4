"""Takes the tool calls out of an answer while it is being generated."""

import secrets
import string

from vattn.runtime.outputs import CompletionOutput, ToolCall, ToolCallDelta
from vattn.runtime.text.json_schema import Schema
from vattn.runtime.text.tool_formats.base import ToolFormat
from vattn.runtime.text.tool_formats.reader import NotAToolCallError, OutputEndedError, Parse, TextReader
from vattn.runtime.tool_choice import ToolConfig

ID_LENGTH = 9  # Mistral's templates accept no other length.


class ToolCallParser:
    """Parses one choice. A tool call is reported once it is complete, and one that is broken stays in the content.

    With `deltas`, its name and arguments are also reported as they come. The last brace of the arguments is held
    back until the tool call is complete, so a client can never parse the arguments of one that was cut off.
    """

    def __init__(self, format: ToolFormat, tools: ToolConfig, prefilled: str = "", deltas: bool = False) -> None:
        self._format, self._tools, self._wants_deltas = format, tools, deltas
        self._reader = TextReader(self._open_call_in(prefilled))
        self._content_start = len(self._reader.text)  # Text before this position has been reported or dropped.
        self._output = CompletionOutput(0)  # the piece that is being filled
        self._parser = self._read_answer()
        self._num_started = self._num_complete = 0
        self._call: ToolCall | None = None  # the one being read, unless it is one too many
        self._fragments: list[str] = []  # of its arguments
        self._held_brace = ""

    def parse(self, output: CompletionOutput) -> None:
        """Split the `text` of the choice's next piece into content and tool calls."""
        reader, self._output = self._reader, output
        reader.text += output.text
        reader.ended, output.text = bool(output.finish_reason), ""
        # A stop string that is the format's own closing marker does not cut a tool call short.
        stopped_early = isinstance(output.stop_reason, str) and output.stop_reason not in self._format.call_end
        reader.cut_off = output.finish_reason != "stop" or stopped_early
        next(self._parser, None)
        has_unfinished_deltas = self._wants_deltas and self._num_started > self._num_complete
        if output.finish_reason == "stop" and self._num_complete and not has_unfinished_deltas:
            output.finish_reason = "tool_calls"

    def start_call(self, name: str) -> Schema:
        if name not in self._tools.schemas:
            raise NotAToolCallError
        if self._tools.parallel or not self._num_complete:
            self._call, self._fragments, self._held_brace = ToolCall(_new_id(), name, ""), [], ""
            self._num_started += 1
            if self._wants_deltas:
                self._output.tool_call_deltas.append(ToolCallDelta(self._num_started - 1, self._call.id, name))
        return self._tools.schemas[name]

    def add_arguments(self, fragment: str) -> None:
        if self._call and fragment:
            self._fragments.append(fragment)
            self._add_delta(self._held_brace + fragment.removesuffix("}"))
            self._held_brace = "}" if fragment.endswith("}") else ""

    def _finish_call(self) -> None:
        if self._call:
            self._add_delta(self._held_brace)
            self._call.arguments = "".join(self._fragments)
            self._output.tool_calls.append(self._call)
            self._num_complete += 1
        self._call, self._content_start = None, self._reader.position

    def _add_delta(self, arguments: str) -> None:
        if self._wants_deltas and arguments:
            deltas, index = self._output.tool_call_deltas, self._num_started - 1
            if not deltas or deltas[-1].index != index:
                deltas.append(ToolCallDelta(index))
            deltas[-1].arguments += arguments

    def _read_answer(self) -> Parse[None]:
        reader, marker = self._reader, self._format.start_marker
        if self._format.optional_prefix is not None:
            yield from reader.skip_space()
            yield from reader.accept(self._format.optional_prefix)
            yield from self._try_calls()
            while not reader.ended:
                reader.position = len(reader.text)
                self._report_content(reader.text[self._content_start :])
                yield
        else:
            while True:
                # White space before a tool call is dropped, so it waits until something else follows it.
                self._report_content(reader.text[self._content_start : reader.position].rstrip())
                if not (yield from reader.take_before(marker)):
                    if not (yield from reader.peek(marker)):
                        break
                    yield from self._try_calls()
        self._report_content(reader.text[self._content_start :])

    def _try_calls(self) -> Parse[None]:
        """Read tool calls. If one is broken, its text is left to be reported as content."""
        reader = self._reader
        try:
            yield from self._read_calls()
            yield from reader.skip_space()
            self._content_start = reader.position
        except OutputEndedError:
            reader.position = len(reader.text)
            if self._call and self._wants_deltas:  # The client already has this text, as arguments.
                self._content_start = reader.position
        except NotAToolCallError:
            pass
        self._call = None

    def _read_calls(self) -> Parse[None]:
        reader, format = self._reader, self._format
        separator, is_whole_reply = format.separator.strip(), format.optional_prefix is not None
        yield from reader.expect(format.list_start)
        while True:
            yield from reader.expect(format.call_start)
            yield from format.read_call(reader, self)
            yield from reader.expect(format.call_end, or_end=True)
            if is_whole_reply and not (yield from reader.at_end()) and not (yield from reader.peek(separator)):
                raise NotAToolCallError
            self._finish_call()
            if not (format.list_start or is_whole_reply) or (yield from reader.at_end()):
                return
            if format.list_end and (yield from reader.accept(format.list_end)):
                return
            yield from reader.expect(separator)

    def _report_content(self, text: str) -> None:
        """Report `text`, which begins at `_content_start`, and drop from the reader what is no longer needed."""
        reader = self._reader
        self._output.text += text
        self._content_start += len(text)
        done = min(self._content_start, reader.position)
        reader.text, reader.position = reader.text[done:], reader.position - done
        self._content_start -= done

    def _open_call_in(self, prefilled: str) -> str:
        """The end of the prefilled answer, from the start of a tool call that it leaves unfinished."""
        format = self._format
        if format.optional_prefix is not None:
            return prefilled
        _, marker, rest = prefilled.rpartition(format.start_marker)
        closing = (format.list_end if format.call_end else "") or format.call_end.strip()
        return marker + rest if marker and not (closing and closing in rest) else ""


def _new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH))
