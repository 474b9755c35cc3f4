"""Ray loses a cancellation only in a race, so here its parts are stood in for by ones that always lose."""

import asyncio
import gc
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from ray import serve

from tests.support import greedy, save_random_llama
from vattn.deploy.serve import add_grpc_services, replica_client
from vattn.deploy.serve.replica import Replica
from vattn.deploy.serve.settings import read_settings
from vattn.runtime.config import ServerLimits


@pytest.fixture(scope="module")
def replica(tmp_path_factory):
    model = save_random_llama(tmp_path_factory.mktemp("long"), max_position_embeddings=32768)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(serve, "get_replica_context", lambda: Mock(replica_id=Mock(unique_id="only")))
        patch.setattr(gc, "freeze", Mock())
        replica = Replica({"model": model, "device": "cpu"}, ["small"], ServerLimits())
    yield replica
    replica.close()


class DeafHandle:
    """Its calls run on the replica, and their responses neither come nor heed `cancel`."""

    def __init__(self, replica):
        self.replica, self.tasks = replica, []

    def options(self, method_name, stream=False):
        async def run(*args, **keywords):
            call = getattr(self.replica, method_name)(*args, **keywords)
            return [message async for message in call] if stream else await call

        def remote(*args, **keywords):
            self.tasks.append(asyncio.create_task(run(*args, **keywords)))
            return Silence()

        return SimpleNamespace(remote=remote)

    def broadcast(self, method_name, *args):
        return SimpleNamespace(results_async=lambda **_: getattr(self.replica, method_name)(*args))


class Silence(asyncio.Future):
    def __aiter__(self):
        return self

    def __anext__(self):
        return self


@pytest.mark.parametrize("stream", [False, True])
def test_a_replica_that_missed_a_cancellation_frees_that_request_and_no_other(replica, stream, monkeypatch):
    async def running(count):
        while replica._frontend.engine.stats().running != count:
            await asyncio.sleep(0.01)

    async def main():
        handle = DeafHandle(replica)
        remote, request = replica_client.ReplicaClient(handle, read_settings({"model": "m"})), ([5, 6], greedy(30_000))
        calls = [
            asyncio.ensure_future(
                anext(remote.stream("python.stream", *request)) if stream else remote.call("python.generate", *request)
            )
            for _ in range(2)
        ]
        await running(2)
        for index, call in enumerate(calls):
            assert not handle.tasks[index].done()
            call.cancel()
            await running(1 - index)

    monkeypatch.setattr(replica_client, "CANCEL_DELAY_SECONDS", 0.01)
    asyncio.run(asyncio.wait_for(main(), 60))


def test_the_proxy_passes_a_cancellation_on_only_once_the_call_has_started():
    async def main():
        sent, started, cancelled = asyncio.Event(), asyncio.Event(), asyncio.Event()

        async def check(request, context):
            sent.set()
            asyncio.get_running_loop().call_later(0.02, started.set)
            try:
                await asyncio.Future()
            finally:
                if started.is_set():
                    cancelled.set()

        services = []  # the server has only gRPC's public method, and none of the attributes of Ray's subclass
        add_grpc_services(Mock(Check=check), SimpleNamespace(add_generic_rpc_handlers=services.extend))
        details = SimpleNamespace(method="/grpc.health.v1.Health/Check")
        (method,) = filter(None, (service.service(details) for service in services))
        call = asyncio.create_task(method.unary_unary(HealthCheckRequest(), None))
        await sent.wait()
        call.cancel()
        await asyncio.wait([call])
        assert cancelled.is_set()

    asyncio.run(asyncio.wait_for(main(), 60))
