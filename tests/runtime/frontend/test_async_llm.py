import asyncio
import contextlib

import pytest

from tests.support import assert_greedy, greedy, wait_until
from vattn import AsyncLLM, EngineError, InvalidRequestError

HI = [{"role": "user", "content": "hi"}]


@pytest.fixture
def llm(wordy):
    with AsyncLLM(wordy, device="cpu") as llm:
        yield llm


async def streamed(llm, prompt, params):
    return "".join([piece.outputs[0].text async for piece in llm.stream(prompt, params)])


def test_tasks_run_together_on_one_loop_after_another(llm, wordy):
    async def main():
        calls = llm.generate(["a", "b c"], greedy()), llm.chat(HI, greedy()), streamed(llm, HI, greedy())
        return await asyncio.gather(*calls, llm.generate(""), return_exceptions=True)

    for _ in range(2):
        results, (chat,), text, refusal = asyncio.run(main())
        for result in [*results, chat]:
            assert_greedy(wordy, result)
        assert text == chat.outputs[0].text
        assert isinstance(refusal, InvalidRequestError)


def test_cancelling_a_task_or_closing_a_stream_aborts_its_requests(llm):
    async def main():
        tasks = [*map(asyncio.create_task, [llm.generate(["a", "b"], greedy(None)), streamed(llm, "c", greedy(None))])]
        async with contextlib.aclosing(llm.stream("d", greedy(None))) as pieces:
            await anext(pieces)
            await asyncio.to_thread(wait_until, lambda: llm.stats().running == 4)
        for task in tasks:
            task.cancel()
        await asyncio.to_thread(wait_until, lambda: llm.stats().finished == {"abort": 4})

    asyncio.run(main())


def test_it_sleeps_and_wakes(llm, wordy):
    async def main():
        await llm.sleep()
        with pytest.raises(EngineError, match="asleep"):
            await llm.generate("a")
        await llm.wake_up()
        return await llm.generate("a", greedy())

    assert_greedy(wordy, asyncio.run(main())[0])


def test_leaving_the_block_fails_what_still_runs(llm):
    async def main():
        async with llm:
            task = asyncio.create_task(llm.generate("a", greedy(None)))
            await asyncio.to_thread(wait_until, lambda: llm.stats().running)
        await task

    with pytest.raises(EngineError, match="closed"):
        asyncio.run(main())
