"""Starts the ranks of the `mp` executor by forking a process that has already imported torch.

A new interpreter spends about 3 s on imports, and the tests start well over a hundred ranks. Only the call of `Popen`
is replaced: the executor's own code still makes the pipe and the environment, and kills the rank.
"""

import contextlib
import functools
import gc
import importlib
import itertools
import os
import signal
import subprocess
import sys
import threading
import traceback
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from types import SimpleNamespace

import psutil

_forking = threading.Lock()  # Data-parallel replicas start their ranks from several threads.


class ForkedRank:
    """Has the part of `subprocess.Popen` that the executor uses."""

    def __init__(self, command, pass_fds, env, stdin, start_new_session):
        with _forking:
            server = next(_servers())
            server.send((command[command.index("-c") + 1], env, os.getcwd()))
            for descriptor in (*pass_fds, 2):
                send_handle(server, descriptor, None)
            self.pid = server.recv()
        self._process = psutil.Process(self.pid)

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.kill()

    def wait(self, timeout):
        self._process.wait(timeout)


FORKING_SUBPROCESS = SimpleNamespace(**vars(subprocess) | {"Popen": ForkedRank})


def is_forked_rank(process):
    return __file__ in process.cmdline() and process.ppid() != os.getpid()


@functools.cache
def _servers():
    """Two take turns, so that the ranks of a model hash strings differently, as separate interpreters do."""
    return itertools.cycle([_start_server() for _ in range(2)])


def _start_server():
    ours, theirs = Pipe()
    with theirs:
        subprocess.Popen(
            [sys.executable, "-P", __file__, str(theirs.fileno())],
            pass_fds=[theirs.fileno()],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
    return ours


def _serve(tests):
    """Forks a rank for each request, until the tests' process ends."""
    gc.disable()
    importlib.import_module("vattn.workers.transport.rank_process")
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the ranks.
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            request, pipe, stderr = tests.recv(), recv_handle(tests), recv_handle(tests)
            if not (pid := os.fork()):
                tests.close()
                _run_rank(*request, pipe, stderr)
            os.close(pipe)
            os.close(stderr)
            tests.send(pid)


def _run_rank(code, env, folder, pipe, stderr):
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.setsid()
        # gloo's polling thread spins if it wakes on the core of a thread that holds its lock, and preempts that thread.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        os.dup2(stderr, 2)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(env)
        sys.path[:0], sys.argv = env["PYTHONPATH"].split(os.pathsep), ["-c", str(pipe)]
        sys.modules["torch"].seed()  # Otherwise all ranks would inherit one state of the generator.
        exec(code, {})
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
    os._exit(0)
