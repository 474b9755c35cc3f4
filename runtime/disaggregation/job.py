"""What a decode engine asks of a prefill engine."""

from array import array
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

from vattn.kvmem.spec import LayerSpec
from vattn.runtime.executors.base import Executor
from vattn.runtime.scheduling.images import PromptImage


class CacheLayout(NamedTuple):
    """Two engines can exchange their caches' bytes if these are equal."""

    dtype: str
    kv_cache_dtype: str
    kv_layout: str
    state_bytes: int
    pipeline_parallel_size: int
    layers: tuple[LayerSpec, ...]

    @classmethod
    def of(cls, executor: Executor) -> Self:
        config, geometry = executor.config, executor.info.geometry
        formats = config.dtype, config.kv_cache_dtype, config.kv_layout
        return cls(*formats, geometry.state_bytes, config.pipeline_parallel_size, geometry.specs)


@dataclass(frozen=True)
class PrefillJob:
    """Compute `tokens`, and send the cache of all from `start` on, but for the last.

    The last token is there because a drafter's K and V at a position may depend on the token after it.
    """

    tokens: "array[int]"
    start: int  # the decode engine has the tokens before it
    key: bytes  # of the streams
    receivers: Sequence[str]  # the addresses of the decode engine's ranks
    timeout: float
    layout: CacheLayout
    # The rest is the request's.
    priority: int
    cache_salt: str | None
    adapter_name: str | None
    adapter_digest: bytes  # empty without an adapter
    images: Sequence[PromptImage]
    prompt_key: bytes


class Prefillers(Protocol):
    """The prefill engines, as a decode engine sees them. Its own thread calls these, so neither may wait."""

    @property
    def is_available(self) -> bool:
        """Whether any of them is likely to take a job."""

    def submit(self, job: PrefillJob) -> Future[None]:
        """Have one of them run the job. Cancelling the future ends the job."""
