"""Builds the content of a chat's message, for the protocols that have other forms of it than OpenAI's chat."""

from collections.abc import Iterable

from vattn.runtime.api.calls.json_parts import Json

Piece = str | Json  # a text, or an image's part
Content = str | list[Json]


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": url}


def content_of(pieces: Iterable[Piece]) -> Content:
    """One text, with a line for each piece, unless there is an image."""
    pieces = list(pieces)
    if len(texts := [each for each in pieces if isinstance(each, str)]) == len(pieces):
        return "\n".join(texts)
    return [{"type": "text", "text": each} if isinstance(each, str) else each for each in pieces]
