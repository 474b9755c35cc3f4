"""Separates the reasoning at the start of a reply from the answer."""

from typing import NamedTuple

from vattn.runtime.text.tool_formats.reader import MARKER, partial_marker_start


class ReasoningFormat(NamedTuple):
    start: str
    end: str
    space_before: str = ""  # the white space that a chat template writes before `start`
    space_after: str = ""  # and after `end`
    is_harmony: bool = False  # The reasoning is one of several messages in the reply; see harmony.py.

    @property
    def markers(self) -> list[str]:
        return [*MARKER.findall(self.start), self.end] + ["<|start|>", "<|constrain|>", "<|call|>"] * self.is_harmony

    def is_in(self, template: str) -> bool:
        """Other templates have Harmony's end marker too."""
        return (self.start if self.is_harmony else self.end) in template


THINK_TAGS = ReasoningFormat("<think>", "</think>", space_after="\n\n")
MISTRAL_THINK = ReasoningFormat("[THINK]", "[/THINK]")

# The keys are the values of --reasoning-parser, which are vLLM's.
REASONING_FORMATS = {
    **dict.fromkeys(["qwen3", "deepseek_r1", "deepseek_v3", "glm45", "glm47", "nemotron_v3"], THINK_TAGS),
    "mistral": MISTRAL_THINK,
    "gemma4": ReasoningFormat("<|channel>thought", "<channel|>"),
    "openai_gptoss": ReasoningFormat("<|channel|>analysis<|message|>", "<|end|>", is_harmony=True),
}


class ReasoningParser:
    """Parses one choice. White space next to the markers belongs to neither the reasoning nor the answer."""

    def __init__(self, format: ReasoningFormat, prefilled: str | None) -> None:
        """`prefilled` is the reasoning so far if the prompt has opened it, and else None."""
        self._format = format
        self._held = ""
        self._skip_space = prefilled is not None and not prefilled.strip()
        self._undecided = prefilled is None  # The reply may still turn out to begin with the start marker.
        self.in_reasoning = prefilled is not None
        self.found_end = False

    @property
    def in_answer(self) -> bool:
        """Whether all further text is passed on as the answer, unchanged."""
        return not (self._undecided or self.in_reasoning or self._skip_space)

    def feed(self, text: str, ended: bool = False) -> tuple[str, str]:
        """Return the reasoning and the answer that have become certain."""
        start, end = self._format.start, self._format.end
        text, reasoning, self._held = self._held + text, "", ""
        if self._undecided:
            if text.lstrip().startswith(start):
                text, self.in_reasoning, self._skip_space = text.lstrip().removeprefix(start), True, True
            elif start.startswith(text.lstrip()) and not ended:
                self._held = text
                return "", ""
            self._undecided = False
        if self.in_reasoning:
            reasoning, marker, text = self._without_leading_space(text).partition(end)
            if not marker:
                certain = (reasoning if ended else reasoning[: partial_marker_start(reasoning, end)]).rstrip()
                self._held = reasoning[len(certain) :]
                return certain, ""
            self.in_reasoning, self.found_end, self._skip_space = False, True, True
        return reasoning.rstrip(), self._without_leading_space(text)

    def _without_leading_space(self, text: str) -> str:
        if self._skip_space:
            text = text.lstrip()
            self._skip_space = not text
        return text
