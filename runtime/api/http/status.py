"""GET /status, which `vattn top` reads. It has only counts, no text, and is computed only on request."""

from dataclasses import asdict
from typing import Any

from vattn.runtime.engine.core import Engine

STATS = (
    *("running", "waiting", "ceiling_bytes", "pool_bytes", "snapshots", "state_bytes", "adapters", "adapter_bytes"),
    *("steps", "prompt_tokens", "cached_tokens", "generation_tokens", "preemptions"),
    *("drafts", "draft_tokens", "accepted_tokens"),
)
HISTOGRAMS = ("queue_time", "time_to_first_token", "time_between_tokens")


def status_of(engine: Engine) -> dict[str, Any]:
    stats, occupancy = engine.stats(), engine.occupancy()
    states = {"failed": engine.error, "recovering": engine.recovering, "asleep": engine.is_sleeping, "ready": True}
    return {
        "state": next(state for state, holds in states.items() if holds),
        **{name: getattr(stats, name) for name in STATS},
        **{name: asdict(getattr(stats, name)) for name in HISTOGRAMS},
        "page_bytes": occupancy.page_bytes,
        "shared_pages": occupancy.shared_pages,
        "slots": [slot._asdict() for slot in occupancy.slots],
    }
