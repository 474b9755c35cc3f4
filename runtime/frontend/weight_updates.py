"""Replaces a running model's weights. Requests wait from an update's start to its end, and no older cache is kept."""

import contextlib
import difflib
import threading
from collections.abc import Callable, Collection, Iterator, Sequence

from vattn.protos.worker_pb2 import Command, WeightUpdate
from vattn.runtime.engine.factory import AnyEngine, hold_requests, release_requests, replicas_of, run_on_replicas
from vattn.runtime.errors import EngineError, InvalidRequestError
from vattn.runtime.sampling_params import brief
from vattn.workers.spec.model_config import ModelConfig
from vattn.workers.spec.weights.manifest import WeightManifest

DTYPES = ("bfloat16", "float16", "float32", "float64")


class WeightUpdates:
    """One update at a time: `start`, any number of `write`, and then `finish` or `abandon`."""

    def __init__(self, engine: AnyEngine, model: ModelConfig, manifest: WeightManifest) -> None:
        self._engine, self._model, self.manifest = engine, model, manifest
        self._sent: set[str] | None = None  # the names that the update in progress has written
        self._lock = threading.RLock()

    @property
    def in_progress(self) -> bool:
        return self._sent is not None

    @contextlib.contextmanager
    def none_in_progress(self) -> Iterator[None]:
        """No other thread can start an update during the block."""
        with self._lock:
            if self.in_progress:
                raise InvalidRequestError("A weight update is in progress; finish it first.")
            yield

    def check_possible(self) -> None:
        if self._model.quantization:
            raise InvalidRequestError(
                f"{self._model.name} is a quantised checkpoint, whose weights cannot be updated. Start from an "
                "unquantised one, with --quantization fp8 if you like."
            )
        if not self.manifest.shapes:
            raise InvalidRequestError(f"vattn cannot update the weights of {self._model.architecture}.")

    def checked_name(self, name: object, shape: Sequence[int], dtype: str) -> str | None:
        """The name under which the workers hold a tensor, or None for one that has no bearing on the output."""
        if not isinstance(name, str):
            raise InvalidRequestError(f"A tensor's name must be text, not {brief(name)}.")
        if not (found := self.manifest.find(name)):
            if self.manifest.may_ignore(name):
                return None
            near = difflib.get_close_matches(name[:200], self.manifest.shapes, 1)
            hint = f" The closest name is {near[0]}." if near else ""
            raise InvalidRequestError(f"{self._model.name} has no tensor {name[:200]!r}.{hint}")
        if tuple(shape) != (expected := self.manifest.shapes[found]):
            raise InvalidRequestError(f"{name} has the shape {list(shape)}, but the model's has {list(expected)}.")
        if dtype not in DTYPES:
            raise InvalidRequestError(f"{name} is in {dtype[:50]}; new weights must be in {', '.join(DTYPES)}.")
        return found

    def start(self) -> None:
        """The requests that the engine has already finish first, on the old weights, unless a pause holds them."""
        self.check_possible()
        with self.none_in_progress():
            replicas = replicas_of(self._engine)
            if not all(each.has_weights or each.error for each in replicas):
                raise EngineError("The engine is asleep; wake it up first, if only with the tag weights.")
            try:
                hold_requests(self._engine, "update", "wait")
                self._engine.reset_prefix_cache()
            except BaseException:
                release_requests(self._engine, "update")
                raise
            self._sent = set()
            for replica in replicas:
                replica.weights.begin()

    def write(self, names: Collection[str], message_for: Callable[[int], WeightUpdate]) -> None:
        """Send each replica, by its number, a message that changes these tensors. If this raises, `abandon`."""
        with self._lock:
            if self._sent is None:
                raise InvalidRequestError("No weight update is in progress; start one first.")
            self._sent.update(names)
            for replica in replicas_of(self._engine):
                replica.weights.write(names)
            run_on_replicas(self._engine, lambda number: Command(update=message_for(number)))

    def finish(self) -> None:
        with self._lock:
            if self._sent is None:
                raise InvalidRequestError("No weight update is in progress; start one first.")
            if not self._end(self._sent):
                raise EngineError("Workers were lost during the weight update. Send it again.")

    def abandon(self) -> None:
        """If it has written anything, the engine takes no requests until another update has written that again."""
        with self._lock:
            if self.in_progress:
                self._end(None)

    def _end(self, names: Collection[str] | None) -> bool:
        complete = [replica.weights.end(names) or bool(replica.error) for replica in replicas_of(self._engine)]
        self._sent = None
        release_requests(self._engine, "update")
        return all(complete)
