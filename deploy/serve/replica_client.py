"""How the gateway calls the engine replicas: one of them for a call that generates, or all of them at once."""

import asyncio
import contextlib
import contextvars
import uuid
import zlib
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any

from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from vattn.deploy.serve.settings import Settings
from vattn.runtime.engine.routing import SaltedPrompt, prefix_hashes
from vattn.runtime.errors import EngineError, OverloadedError, UnavailableError, VattnError
from vattn.runtime.thread_offload import run_in_thread

# Returns what a call is routed by: the name of its model or adapter, if it gives one, and its first prompt.
PromptReader = Callable[[], tuple[str | None, SaltedPrompt]]

CANCEL_DELAY_SECONDS = 1  # cancelled calls are gathered for this long, so that one message to a replica names them all


class ReplicaFullError(OverloadedError):
    """One replica has refused a call because its queue is full. Nothing of the call has run."""

    replica_id = ""


class ReplicaLacksModelError(UnavailableError):
    """One replica has refused a call because the call's model has failed there. Nothing of the call has run."""

    replica_id = ""


class ReplicaClient:
    """Calls the methods of `Replica`'s services. Cancelling a call, or closing a stream, cancels it on the replica."""

    def __init__(self, handle: DeploymentHandle[Any], settings: Settings) -> None:
        self._handle, self._settings = handle, settings
        self.scales_to_zero = settings.min_replicas == 0
        self.has_several_models = settings.several is not None
        self._call: Any = handle.options(method_name="call")
        self._call_stream: Any = handle.options(method_name="call_stream", stream=True)
        self._cancelled_call_ids: list[str] = []
        self._cancel_tasks: set[asyncio.Task[None]] = set()

    async def call(self, name: str, *args: Any, prompt: PromptReader | None = None, num_bytes: int = 0) -> Any:
        """Run the method `name` on the replica that the router picks for `prompt`, and return its result."""
        prefix, full_replicas = await self._prefix_hashes(prompt, num_bytes), list[str]()
        while True:
            with self._attempt(self._call, name, *args, prefix=prefix, full_replicas=full_replicas) as response:
                return _raise_if_error(await response)

    async def stream(
        self, name: str, *args: Any, prompt: PromptReader | None = None, num_bytes: int = 0
    ) -> AsyncGenerator[list[Any], None]:
        """Like `call`, for a method that yields. Each list has the one or more items that came in one Ray message."""
        prefix, full_replicas = await self._prefix_hashes(prompt, num_bytes), list[str]()
        while True:
            with self._attempt(self._call_stream, name, *args, prefix=prefix, full_replicas=full_replicas) as response:
                async for message in response:
                    if items := message[:-1] if isinstance(message[-1], VattnError) else message:
                        yield items
                    _raise_if_error(message[-1])
                return

    def by_model(self, model: str | None) -> PromptReader | None:
        """The `prompt` for a call that is routed by its model alone."""
        return (lambda: (model, ("", None))) if self.has_several_models else None

    async def broadcast(self, name: str, *args: Any, timeout: float | None = None) -> list[Any]:
        """Run a method on every running replica, and return the result or exception of each. This starts no replica."""
        try:
            response = self._handle.broadcast("call", name, *args)
            return await response.results_async(timeout_s=timeout, return_exceptions=True)
        except DeploymentUnavailableError:
            if self.scales_to_zero:
                return []
            raise UnavailableError("No replica is running.") from None

    async def broadcast_or_raise(self, name: str, *args: Any) -> list[Any]:
        """Like `broadcast`, but raises if the method has failed on any replica."""
        results = await self.broadcast(name, *args)
        with _translate_ray_errors():
            return [_raise_if_error(result) for result in results]

    @contextlib.contextmanager
    def _attempt(self, method: Any, *args: Any, prefix: list[int], full_replicas: list[str]) -> Iterator[Any]:
        """Send a call to one replica. If that refuses, add it to `full_replicas`, and let the caller's loop try again.

        The router avoids `full_replicas` while there are others. So if a replica refuses twice, all of them do.
        """
        call_id = uuid.uuid4().hex
        hints = {"prefix": prefix, "full_replicas": full_replicas, "max_num_seqs": self._settings.max_num_seqs}
        response = method.remote(*args, call_id=call_id, **hints)
        try:
            with _translate_ray_errors():
                yield response
        except (asyncio.CancelledError, GeneratorExit):
            response.cancel()
            self._repeat_cancellation(call_id)
            raise
        except (ReplicaFullError, ReplicaLacksModelError) as error:
            if error.replica_id in full_replicas:
                raise
            full_replicas.append(error.replica_id)

    def _repeat_cancellation(self, call_id: str) -> None:
        """Ray can lose a cancellation that reaches a replica just as the call starts, so tell the replicas again."""

        async def tell_replicas() -> None:
            await asyncio.sleep(CANCEL_DELAY_SECONDS)
            call_ids, self._cancelled_call_ids = self._cancelled_call_ids, []
            with contextlib.suppress(UnavailableError):
                await self.broadcast("python.cancel_calls", call_ids)

        if not self._cancelled_call_ids:
            # The task gets an empty context. In the call's own, Serve would cancel the message along with the call.
            self._cancel_tasks.add(task := asyncio.create_task(tell_replicas(), context=contextvars.Context()))
            task.add_done_callback(self._cancel_tasks.discard)
        self._cancelled_call_ids.append(call_id)

    async def _prefix_hashes(self, prompt: PromptReader | None, num_bytes: int) -> list[int]:
        # A malformed call is routed without a prefix, and the replica then says what is wrong with it.
        with contextlib.suppress(ValueError, TypeError, LookupError, OverflowError):
            if prompt and (self.has_several_models or self._settings.engine["enable_prefix_caching"]):
                # On the event loop, parsing a huge body would pause every stream. `num_bytes` is the body's size.
                return await run_in_thread("parse", num_bytes, lambda: self._hashes_of(*prompt()))
        return []

    def _hashes_of(self, model: str | None, salted: SaltedPrompt) -> list[int]:
        """With several models, the model counts as a first block. So a call goes where its model is likely awake."""
        names = self._settings.model_names
        name = (model if model and model not in names else names[0]).encode()
        hashes = prefix_hashes(*salted, weights=name)
        return [zlib.crc32(name), *hashes] if self.has_several_models else hashes


class BothRolesClient(ReplicaClient):
    """With prefill apart from decode. Calls go to the decode replicas, and most broadcasts to the others too."""

    # The application is ready while a decode replica is, and only those know the ids of calls and requests.
    DECODE_ONLY = ("http.check_health", "python.cancel_calls", "grpc.abort")

    def __init__(self, handle: DeploymentHandle[Any], settings: Settings, prefill: DeploymentHandle[Any]) -> None:
        super().__init__(handle, settings)
        self._prefill = ReplicaClient(prefill, settings)

    async def broadcast(self, name: str, *args: Any, timeout: float | None = None) -> list[Any]:
        """The decode replicas come first, since a sleep or a pause may let their requests finish."""
        results = await super().broadcast(name, *args, timeout=timeout)
        if name not in self.DECODE_ONLY:
            with contextlib.suppress(UnavailableError):
                results += await self._prefill.broadcast(name, *args, timeout=timeout)
        return results


def _raise_if_error(result: Any) -> Any:
    if isinstance(result, Exception):
        raise result
    return result


@contextlib.contextmanager
def _translate_ray_errors() -> Iterator[None]:
    try:
        yield
    except BackPressureError as error:
        raise OverloadedError(error.message) from None
    except DeploymentUnavailableError as error:
        raise UnavailableError(error.message) from None
    except RayActorError:
        raise EngineError("The replica that had this request has died.") from None
