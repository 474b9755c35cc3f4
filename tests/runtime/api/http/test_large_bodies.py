import asyncio

import pytest

from vattn.runtime.api.http.large_bodies import LargeBodiesTakeTurns


@pytest.mark.parametrize("large", [(b"content-length", b"20000"), (b"transfer-encoding", b"chunked")])
def test_a_small_request_passes_a_burst_of_large_ones_and_a_stalled_upload_delays_none(large):
    finished = []

    async def app(scope, receive, send):
        while (await receive())["more_body"]:
            pass
        finished.append(scope["name"])

    def call(middleware, name, header, chunks):
        """The client sends that many chunks. With none, it stalls."""
        messages = asyncio.Queue()
        for left in reversed(range(chunks)):
            messages.put_nowait({"more_body": left > 0})
        return asyncio.create_task(middleware({"name": name, "headers": [header]}, messages.get, None))

    async def run():
        middleware = LargeBodiesTakeTurns(app)
        stalled = call(middleware, "stalled", large, 0)
        burst = [call(middleware, number, large, 3) for number in range(50)]
        await asyncio.wait_for(asyncio.gather(*burst, call(middleware, "small", (b"content-length", b"90"), 1)), 30)
        stalled.cancel()

    asyncio.run(run())
    assert finished == ["small", *range(50)]
