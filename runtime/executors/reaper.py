"""Kills some processes when this one ends, however it ends. Run as a script, it is the process that does so."""

import contextlib
import subprocess
import sys
from collections.abc import Iterable, Iterator

import psutil


@contextlib.contextmanager
def reaping(pids: Iterable[int]) -> Iterator[None]:
    """They are killed at the end of the block too."""
    command = [sys.executable, "-P", __file__, *map(str, pids)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True) as reaper:
        try:
            yield
        finally:
            reaper.communicate(b"\n")  # closing would not do: a forked child may hold the pipe open


def _main() -> None:
    processes = []
    for pid in sys.argv[1:]:
        with contextlib.suppress(psutil.Error):
            processes.append(psutil.Process(int(pid)))
    sys.stdin.readline()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()  # psutil spares a process that has only inherited the id


if __name__ == "__main__":
    _main()
