"""Makes SIGTERM stop `serve run` cleanly: running requests finish, and the command exits with 0.

`ray.init` installs Abseil's crash handler, for SIGTERM too. That aborts the process 3 s after the signal (status 134),
and a Ray that the process started takes longer to shut down.
"""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import psutil
from ray import serve


class SigtermHook:
    """Installs the handler when it is pickled, and unpickles as None. Pass it to a deployment as an argument.

    `serve run` calls the application's builder before `ray.init`, which would replace a handler that was installed
    there. Serve has no callback for afterwards, but it then pickles the arguments in order to deploy them.
    """

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        if _is_serve_run_with_its_own_ray():
            signal.signal(signal.SIGTERM, _on_sigterm)
        return _none, ()


def _on_sigterm(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # the next one acts as Ctrl-C, which ends `serve run`
    threading.Thread(target=_drain_and_stop, name="vattn-drain", daemon=True).start()


def _drain_and_stop() -> None:
    """Deleting an application lets its requests finish. Serve's own shutdown would kill the proxy under them."""
    try:
        while names := list(serve.status().applications):
            with contextlib.suppress(TimeoutError):  # it waits only 60 s, and Serve itself enforces shutdown_timeout
                serve.delete(names[0])
    finally:
        os.kill(os.getpid(), signal.SIGTERM)


def _none() -> None:
    return None


def _is_serve_run_with_its_own_ray() -> bool:
    """On a cluster that it only joined, SIGTERM is left alone, so that the applications there keep running."""
    return (
        [Path(word).name for word in sys.argv[:2]] == ["serve", "run"]
        and threading.current_thread() is threading.main_thread()
        and any(child.name() == "raylet" for child in psutil.Process().children())
    )
