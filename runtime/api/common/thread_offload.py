"""Takes the work on a request's bytes off the loop. Large requests take turns, so that small ones find a thread."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

LARGE_BYTES = 2**20
_for_large = ThreadPoolExecutor(2, "vattn-large")


async def apart(size: int, work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_for_large if size > LARGE_BYTES else None, work)
