"""Starts the subprocesses that become ranks, when they are needed or ahead of that."""

import contextlib
import logging
import multiprocessing.connection
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

log = logging.getLogger(__name__)

DEATH_SECONDS = 30.0  # a process that is stuck in the CUDA driver outlives SIGKILL

Started = tuple[multiprocessing.connection.Connection, psutil.Process]


class Spawner:
    """It may hold *standby* processes, which have done their imports and wait. They use no GPU."""

    def __init__(self) -> None:
        self._standbys: list[tuple[contextlib.ExitStack, Started]] = []

    def take(self, cleanup: contextlib.ExitStack) -> Started:
        """A process that `cleanup` will end."""
        while self._standbys:
            its_cleanup, (pipe, process) = self._standbys.pop()
            with contextlib.suppress(psutil.Error):
                if process.status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED):
                    cleanup.enter_context(its_cleanup)
                    return pipe, process
            its_cleanup.close()
        return cleanup.enter_context(_subprocess())

    def keep_standbys(self, count: int) -> None:
        try:
            while len(self._standbys) < count:
                cleanup = contextlib.ExitStack()
                self._standbys.append((cleanup, cleanup.enter_context(_subprocess())))
        except OSError as error:
            log.warning("No standby process could be started, so a restart will take longer: %s", error)

    def close(self) -> None:
        while self._standbys:
            self._standbys.pop()[0].close()


@contextlib.contextmanager
def _subprocess() -> Iterator[Started]:
    """Start a rank. multiprocessing would run the user's script again. A new session keeps Ctrl-C from the rank."""
    ours, theirs = multiprocessing.Pipe()
    path = os.pathsep.join([*map(os.path.abspath, sys.path), str(Path(__file__).parents[3])])
    # Without -P, a file in the working directory could stand in for a library.
    command = [
        sys.executable,
        "-P",
        "-c",
        "import gc; gc.disable(); from vattn.workers.transport.rank_process import main; main()",
        str(theirs.fileno()),
    ]
    with ours:
        with theirs:
            process = subprocess.Popen(
                command,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": path},
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )
        try:
            yield ours, psutil.Process(process.pid)
        finally:
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(DEATH_SECONDS)
