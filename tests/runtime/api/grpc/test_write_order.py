import asyncio

from vattn.runtime.api.grpc.write_order import WriteQueue


def test_waiters_go_in_order_with_other_work_between_and_a_cancelled_one_is_passed():
    async def run():
        queue, order = WriteQueue(), []
        for _ in range(2):  # it starts again after it has run dry
            waiters = [queue.wait() for _ in range(4)]
            waiters.pop(1).cancel()
            for name, waiter in zip("abc", waiters, strict=True):
                waiter.add_done_callback(lambda _, name=name: order.append(name))
            for _ in range(12):
                order.append(".")
                await asyncio.sleep(0)
        return "".join(order)

    order = asyncio.run(run())
    assert order.replace(".", "") == "abcabc"
    assert "b..c" in order
