"""What the model reads in place of a file that a tool has returned, or of an image if it takes none.

An agent sends a tool's result again with every later turn, so a refusal would end its conversation for good.
"""

import functools
import logging
from typing import Literal

log = logging.getLogger(__name__)


@functools.cache  # So the log has one line for each kind.
def note_in_place_of(kind: Literal["image", "file", "audio"]) -> str:
    log.warning("A tool's result has %s content. The model cannot read that, so it gets a note in its place.", kind)
    return f"[The tool returned {kind} content, which you cannot see. You can read only text.]"
