"""Finds where a conversation's next turn will leave the current prompt."""

from collections.abc import Mapping, Sequence

from vattn.runtime.text.chat.reasoning import REASONING_FORMATS

THOUGHT_STARTS = {each.markers[0] for each in REASONING_FORMATS.values() if not each.is_harmony}
MAX_THOUGHT_TOKENS = 8  # the most that a template writes of a thought that it opens, or opens and closes


def last_shared_position(prompt: Sequence[int], added_tokens: Mapping[str, int]) -> int:
    """How many of the prompt's tokens a later prompt is likely to repeat, which is where a snapshot is taken.

    A template may end the prompt with `<think>`, and leave that out when it renders the next turn. The position is then
    just before that marker. Otherwise it is before the last token, which must be computed again for its logits.

    It reads token ids, so it also works for a chat that the client has rendered itself.
    """
    markers = {added_tokens.get(text) for text in THOUGHT_STARTS}
    tail = range(max(len(prompt) - MAX_THOUGHT_TOKENS, 0), len(prompt))
    return next((position for position in tail if prompt[position] in markers), len(prompt) - 1)
