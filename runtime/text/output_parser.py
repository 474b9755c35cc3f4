"""Turns one choice's tokens into its text, reasoning and tool calls.

The stages are: detokenize, split off the reasoning, look for stop strings in the answer, and take out the tool calls.
"""

from collections.abc import Collection, Sequence

from vattn.runtime.outputs import CompletionOutput
from vattn.runtime.sampling_params import SamplingParams
from vattn.runtime.text.chat.harmony import HarmonyParser
from vattn.runtime.text.chat.reasoning import ReasoningParser
from vattn.runtime.text.chat.reply_spec import ReplySpec
from vattn.runtime.text.chat.tool_call_parser import ToolCallParser
from vattn.runtime.text.detokenizer import Detokenizer
from vattn.runtime.text.stop_strings import StopStringMatcher
from vattn.runtime.text.tokenizer import Tokenizer


class OutputParser:
    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        params: SamplingParams,
        stop_token_ids: Collection[int] = (),
        reply: ReplySpec | None = None,
        tool_call_deltas: bool = False,
    ) -> None:
        """`stop_token_ids` includes the EOS tokens. `reply` is None if the output is plain text."""
        self._tokenizer, self._params = tokenizer, params
        self._detokenizer = Detokenizer(tokenizer, prompt, params, reply.markers if reply else ())
        self._textless_ids = () if params.include_stop_str_in_output else stop_token_ids
        self._stops = list(params.stop or ())
        self._matcher = StopStringMatcher(self._stops, params.include_stop_str_in_output) if self._stops else None
        self._num_tokens = 0
        self._reasoning: ReasoningParser | HarmonyParser | None = None
        self._tool_calls: ToolCallParser | None = None
        self._stop_at_reasoning_end: str | None = None
        if reply and reply.reasoning:
            format, prefilled = reply.reasoning, reply.prefilled_reasoning
            self._reasoning = HarmonyParser(prefilled) if format.is_harmony else ReasoningParser(format, prefilled)
            self._stop_at_reasoning_end = next((s for s in self._stops if s.strip() == reply.reasoning.end), None)
        if reply and reply.tool_format:
            self._tool_calls = ToolCallParser(reply.tool_format, reply.tools, reply.prefilled_answer, tool_call_deltas)
        self.stop_string: str | None = None  # the one that ended the output

    def parse(self, output: CompletionOutput) -> None:
        """Fill in the choice's next piece from its `token_ids`. At a stop string, drop the later tokens and finish."""
        token_ids = output.token_ids
        if token_ids and token_ids[-1] in self._textless_ids:
            token_ids = token_ids[:-1]
        if not self._matcher:
            self._add_text(output, "".join(map(self._detokenizer.add, token_ids)))
        else:
            for count, token_id in enumerate(token_ids, 1):
                self._add_token(output, token_id, self._matcher)
                if self.stop_string:
                    del output.token_ids[count:]
                    break
        if output.finish_reason and not self.stop_string:
            self._add_text(output, self._detokenizer.flush(), ended=True)
        if self.stop_string:
            output.finish_reason, output.stop_reason = "stop", self.stop_string
        elif output.finish_reason and self._matcher:
            output.text += self._matcher.flush()
        if self._tool_calls:
            self._tool_calls.parse(output)

    def _add_token(self, output: CompletionOutput, token_id: int, matcher: StopStringMatcher) -> None:
        """Add one token, when there are stop strings.

        They apply to the answer. The exceptions are those that are exactly a special token or the reasoning's end
        marker: a model does not write those in passing, so they also end the output during the reasoning. The end
        marker may have white space around it, since the matcher never sees that either.
        """
        self._num_tokens += 1
        reasoning, spelling = self._reasoning, self._tokenizer.special_tokens.get(token_id)
        was_reasoning = bool(reasoning and not reasoning.found_end)
        is_in_a_stop = spelling is not None and any(spelling in stop for stop in self._stops)
        if spelling and is_in_a_stop and reasoning and reasoning.in_reasoning and self._stops_at(spelling):
            self._add_text(output, "", ended=True)
            self.stop_string = spelling
        elif spelling and is_in_a_stop and self._detokenizer.skips(token_id):
            if not (reasoning and reasoning.in_reasoning):
                self._add_text(output, "", ended=True)  # The reply has not begun with reasoning, or is past it.
                if not self.stop_string:
                    output.text += matcher.feed(spelling, may_stop=self._may_stop, hidden=True)
                    self.stop_string = matcher.found
        else:
            self._add_text(output, self._detokenizer.add(token_id))
            if was_reasoning and reasoning and reasoning.found_end and self._stops_at(self._stop_at_reasoning_end):
                output.text, self.stop_string = "", self._stop_at_reasoning_end

    def _add_text(self, output: CompletionOutput, text: str, ended: bool = False) -> None:
        if self._reasoning:
            reasoning, text = self._reasoning.feed(text, ended)
            output.reasoning += reasoning
        if self._matcher:
            # A token may complete a stop string and then end in the middle of a character.
            in_answer = not self._reasoning or self._reasoning.in_answer
            lookahead = self._detokenizer.flush().rstrip("\ufffd") if in_answer and not ended else ""
            text = self._matcher.feed(text, lookahead, self._may_stop)
            self.stop_string = self._matcher.found
        output.text += text

    @property
    def _may_stop(self) -> bool:
        return self._num_tokens > self._params.min_tokens

    def _stops_at(self, text: str | None) -> bool:
        return self._may_stop and text in self._stops
