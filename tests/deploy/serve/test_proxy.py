"""Our handlers for Serve's gRPC proxy, on a real gRPC server whose servicer stands in for Ray."""

import asyncio
from unittest.mock import Mock

import grpc
import pytest

from vattn.deploy.serve import add_grpc_services, proxy
from vattn.protos.v1 import inference_pb2 as pb
from vattn.protos.v1.inference_pb2_grpc import InferenceStub

OWN_CONNECTION = [("grpc.use_local_subchannel_pool", 1)]  # By default, channels to one address share a connection.


@pytest.mark.parametrize("method", ["Generate", "GenerateStream"])
def test_a_burst_of_large_calls_holds_back_only_the_large_calls_of_its_own_connection(method, monkeypatch):
    monkeypatch.setattr(proxy, "RAY_SECONDS_PER_CALL", 3600)
    passed_on = []

    async def generate(request, context):
        passed_on.append(request.prompts[0].request_id)
        return pb.GenerateResponse()

    async def generate_stream(request, context):
        yield await generate(request, context)

    async def send(channel, name, length):
        call = getattr(InferenceStub(channel), method)(
            pb.GenerateRequest(prompts=[{"request_id": name, "text": "a" * length}])
        )
        await (call if method == "Generate" else call.read())

    async def main():
        server = grpc.aio.server()
        add_grpc_services(Mock(Generate=generate, GenerateStream=generate_stream), server)
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        await server.start()
        async with (
            grpc.aio.insecure_channel(address, OWN_CONNECTION) as heavy,
            grpc.aio.insecure_channel(address, OWN_CONNECTION) as other,
        ):
            burst = [asyncio.create_task(send(heavy, "burst", 10_000)) for _ in range(20)]
            await asyncio.wait(burst, return_when=asyncio.FIRST_COMPLETED)
            await send(heavy, "small", 10)
            await send(other, "large", 10_000)
            for call in burst:
                call.cancel()
        await server.stop(None)

    asyncio.run(asyncio.wait_for(main(), 30))
    assert passed_on == ["burst", "small", "large"]
