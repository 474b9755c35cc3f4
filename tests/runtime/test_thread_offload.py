import asyncio
import sys
import threading

import pytest

from vattn.runtime.thread_offload import SWITCH_SECONDS_WHILE_BUSY, run_in_thread


def test_a_job_waits_only_for_its_own_kind_and_size_and_a_cancelled_one_never_runs():
    release, started, usual = threading.Event(), [], sys.getswitchinterval()

    def block():
        started.append(1)
        release.wait(60)

    async def run():
        jobs = [asyncio.create_task(run_in_thread("grammar", 680_000, block)) for _ in range(50)]
        while not started:
            await asyncio.sleep(0.01)
        for kind, size in [("grammar", 100), ("tokenize", 680_000)]:
            interval = await asyncio.wait_for(run_in_thread(kind, size, sys.getswitchinterval), 30)
            assert interval == pytest.approx(SWITCH_SECONDS_WHILE_BUSY, rel=0.1)
        for job in jobs[10:]:
            job.cancel()
        await asyncio.wait(jobs[10:])
        release.set()
        await asyncio.gather(*jobs[:10])

    try:
        asyncio.run(run())
    finally:
        release.set()
    assert len(started) == 10
    assert sys.getswitchinterval() == pytest.approx(usual, rel=0.01)
