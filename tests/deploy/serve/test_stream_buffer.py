import asyncio

import pytest

from vattn.deploy.serve.stream_buffer import MAX_MESSAGE_BYTES, StreamBuffer
from vattn.protos.v1 import inference_pb2 as pb

QUARTER = "a" * (MAX_MESSAGE_BYTES // 4)


@pytest.mark.parametrize("piece", [QUARTER, pb.Prompt(text=QUARTER)], ids=["http", "grpc"])
def test_a_large_response_goes_in_bounded_messages_with_no_pause_between_them(piece):
    async def main():
        buffer, sizes = StreamBuffer(), []

        async def produce():
            for _ in range(10):
                await buffer.put(piece)

        producer = asyncio.create_task(produce())
        producer.add_done_callback(lambda _: buffer.close())
        while message := await buffer.take():
            sizes.append(len(message))
            await buffer.wait_until_full(timeout=3600)
        return sizes

    assert asyncio.run(asyncio.wait_for(main(), 60)) == [4, 4, 2]


def test_the_tokens_that_come_during_a_pause_share_a_message():
    async def main():
        buffer = StreamBuffer()
        for token in "abc":
            await buffer.put(token)
            await buffer.wait_until_full(timeout=0)
        assert await buffer.take() == ["a", "b", "c"]
        await buffer.put("d")
        buffer.close()
        assert [await buffer.take(), await buffer.take()] == [["d"], []]

    asyncio.run(main())
