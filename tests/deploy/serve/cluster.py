"""A local Ray cluster that `serve run` starts, with ports and folders of its own."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.runtime.api.http.serving import ROOT, Site
from tests.runtime.executors.support import is_alive
from tests.support import wait_until

SERVE = str(Path(sys.executable).with_name("serve"))

# Ray's own command, with two defaults changed for which `serve run` has no flag. The dashboard is a dozen processes.
SERVE_SCRIPT = """
import functools, signal
import ray
from ray.serve import config, scripts

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it ignored
ray.init = functools.partial(ray.init, include_dashboard=False)
config.HTTPOptions.model_fields["port"].default = {port}
config.HTTPOptions.model_rebuild(force=True)
scripts.cli()
"""


def wait_for_processes(condition):
    """Like `wait_until`, but asks rarely: each call through Serve takes CPU time from processes that start."""
    wait_until(lambda: condition() or time.sleep(0.5), 400)


class Cluster:
    def __init__(self, folder, port, arguments):
        self.site, self.log = Site(port), folder / "log"
        self.env = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        self.env |= {"RAY_TMPDIR": str(folder), "RAY_AUTH_TOKEN": secrets.token_hex(), "RAY_USAGE_STATS_ENABLED": "0"}
        self.env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), self.env.get("PYTHONPATH")]))
        self.env["VATTN_TEST_SLOW"] = str(folder / "slow")
        self.while_loading = []  # the status of /health, and whether there was any worker by then
        (folder / "serve").write_text(SERVE_SCRIPT.format(port=port))
        with self.log.open("w") as out:
            command = [sys.executable, folder / "serve", "run", "--address", "local", *arguments]
            self.process = subprocess.Popen(command, env=self.env, cwd=folder, stdout=out, stderr=out)

    def wait_for_engines(self, count):
        def ready():
            assert self.process.poll() is None, self.log.read_text()
            with contextlib.suppress(ConnectionError, TimeoutError):  # the proxy holds calls until the gateway is up
                if self.site.send("/health/live")[0] == 200:
                    self.while_loading.append((self.site.send("/health")[0], bool(self.processes("ray::WorkerActor"))))
                    return self.while_loading[-1][0] == 200 and len(self.by_engine("num_requests_running")) == count

        wait_for_processes(ready)

    def by_engine(self, name):
        name = f"vattn:{name}"
        return {s.labels["engine"]: s.value for s in self.site.samples(name) if s.name == name}

    @contextlib.contextmanager
    def slow_steps(self):
        """For workers with the back end `SlowOnDemand`. At full speed, endless requests take every core."""
        (flag := Path(self.env["VATTN_TEST_SLOW"])).touch()
        try:
            yield
        finally:
            flag.unlink()

    def run(self, *command):
        """The output of a command that joins the cluster."""
        (raylet,) = self.processes("raylet")
        address = next(each.partition("=")[2] for each in raylet.cmdline() if each.startswith("--gcs-address="))
        env = self.env | {"RAY_ADDRESS": address}
        result = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, timeout=400)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def processes(self, title=""):
        found = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error, IndexError):
                if title in process.cmdline()[0]:
                    found.append(process)
        return found

    @contextlib.contextmanager
    def stopping(self, stop_signal):
        """Sends the signal. After the block, `serve run` must exit with 0 and leave no process behind."""
        started = self.processes()
        try:
            self.process.send_signal(stop_signal)
            yield
            assert self.process.wait(200) == 0, self.log.read_text()
            wait_until(lambda: not any(map(is_alive, started)))
        finally:
            kill(started)


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


@contextlib.contextmanager
def serve_run(port, *arguments):
    # pytest's folders are too deep for the paths of Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        cluster = Cluster(Path(folder), port, arguments)
        try:
            yield cluster
        finally:
            if cluster.process.poll() is None:
                kill([*cluster.processes(), cluster.process])
            cluster.process.wait()
