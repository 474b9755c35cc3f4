"""Finds stop strings in text while it is being generated."""

from collections.abc import Sequence


class StopStringMatcher:
    """Holds back the end of the text for as long as it may be the beginning of a stop string."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops, self._include_stop = stops, include_stop
        self._longest = max(map(len, stops))
        self._held = ""
        self._hidden: set[int] = set()  # positions in the held text that take part in matching but are not output
        self._searched = 0  # No stop string may end within this many characters from the start of the held text.
        self.found: str | None = None

    def feed(self, new: str, lookahead: str = "", may_stop: bool = True, hidden: bool = False) -> str:
        """Return the text that is now certain. If a stop string is complete, set `found` and return the last text.

        `lookahead` is text that is known to follow, and that a later call will bring as `new`.
        """
        if hidden:
            self._hidden.update(range(len(self._held), len(self._held) + len(new)))
        text = self._held + new
        known = text + lookahead
        if may_stop:
            starts = ((known.find(stop, max(self._searched - len(stop) + 1, 0)), stop) for stop in self._stops)
            if matches := [(start + len(stop), start, stop) for start, stop in starts if start >= 0]:
                _, start, self.found = min(matches)
                return self._visible(known[:start]) + (self.found if self._include_stop else "")
        positions = range(max(len(text) - self._longest + 1, 0), len(text))
        end = next((at for at in positions if any(stop.startswith(text[at:]) for stop in self._stops)), len(text))
        certain = self._visible(text[:end])
        self._held, self._searched = text[end:], len(known) - end
        self._hidden = {position - end for position in self._hidden if position >= end}
        return certain

    def flush(self) -> str:
        """Return the held text, when the output has ended for another reason."""
        return self._visible(self._held)

    def _visible(self, text: str) -> str:
        if not self._hidden:
            return text
        return "".join(character for position, character in enumerate(text) if position not in self._hidden)
