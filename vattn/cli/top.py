"""`vattn top`."""

import asyncio
import contextlib
import time
from collections import deque
from typing import Annotated

import typer
from rich.console import Console
from rich.live import Live

from vattn.cli.options import ApiKey
from vattn.runtime.api.common.listening import find_api_key
from vattn.runtime.errors import ConfigError, InvalidRequestError, UnavailableError

WINDOW_SECONDS = 10  # Rates and latencies cover this long a time.
TIMEOUT_SECONDS = 10


def top(
    url: Annotated[str, typer.Argument(help="A vattn server, as in http://HOST:8000.", show_default=False)],
    api_key: ApiKey = None,
    interval: Annotated[float, typer.Option(min=0.1, max=3600, help="Seconds between readings.")] = 1.0,
    once: Annotated[bool, typer.Option("--once", help="Print one view and exit, as it does into a pipe.")] = False,
) -> None:
    """Watch a server's slots and pages, its queue, throughput and latency. Ctrl-C leaves."""
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(_watch(url, find_api_key(api_key), interval, once))


async def _watch(url: str, api_key: str | None, interval: float, once: bool) -> None:
    # These load aiohttp, which the commands that run an engine do not need.
    from vattn.bench.remote import Remote
    from vattn.cli.top_view import Reading, view

    console, readings = Console(highlight=False), deque[Reading]()
    async with Remote(url, api_key, TIMEOUT_SECONDS) as remote:

        async def read() -> None:
            try:
                status = await remote.get("/status")
            except InvalidRequestError as error:
                raise ConfigError(f"`vattn top` needs a vattn server. {error}") from None
            if not (isinstance(status, dict) and isinstance(status.get("engines"), dict) and "model" in status):
                raise ConfigError(f"`vattn top` needs a vattn server, and {remote.root}/status is not vattn's.")
            readings.append(Reading(time.monotonic(), status["model"], status["engines"], status.get("sharing", ())))
            while len(readings) > 2 and readings[1].time <= readings[-1].time - WINDOW_SECONDS:
                readings.popleft()

        await read()
        if once or not console.is_terminal:
            await asyncio.sleep(interval)
            await read()
            return console.print(view(remote.root, readings[0], readings[-1], console.width, console.height))
        with Live(console=console, screen=True, auto_refresh=False) as live:
            problem = ""
            while True:
                live.update(view(remote.root, readings[0], readings[-1], *console.size, problem), refresh=True)
                await asyncio.sleep(interval)
                try:
                    await read()
                    problem = ""
                except UnavailableError as error:  # The server may come back.
                    problem = str(error)
