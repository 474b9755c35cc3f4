"""A local Ray cluster that `serve run` starts for a config file, with ports and folders of its own."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import yaml

from tests.runtime.api.http.serving import ROOT, Site
from tests.support import spare_port, wait_until

SERVE = str(Path(sys.executable).with_name("serve"))


class Cluster:
    def __init__(self, folder, config):
        config["http_options"]["port"] = port = spare_port()
        config["grpc_options"]["port"] = spare_port()
        self.site, self.grpc_address = Site(port), f"127.0.0.1:{config['grpc_options']['port']}"
        self.env = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        self.env |= {"RAY_TMPDIR": str(folder), "RAY_AUTH_TOKEN": secrets.token_hex(), "RAY_USAGE_STATS_ENABLED": "0"}
        (folder / "serve.yaml").write_text(yaml.safe_dump(config))
        self.log, self.config, self.folder = folder / "log", config, folder
        self.while_loading = []  # the status of /health, and whether there was any worker by then
        with self.log.open("w") as out:
            command = [SERVE, "run", "--address", "local", folder / "serve.yaml"]
            self.process = subprocess.Popen(command, env=self.env, cwd=folder, stdout=out, stderr=out)

    def wait_for_engines(self, count):
        def ready():
            assert self.process.poll() is None, self.log.read_text()
            with contextlib.suppress(ConnectionError, TimeoutError):  # the proxy holds calls until the gateway is up
                if self.site.send("/health/live")[0] == 200:
                    self.while_loading.append((self.site.send("/health")[0], bool(self.processes("ray::WorkerActor"))))
                    return self.while_loading[-1][0] == 200 and len(self.by_engine("num_requests_running")) == count

        wait_until(ready, 400)

    def by_engine(self, name, site=None):
        return {s.labels["engine"]: s.value for s in (site or self.site).samples() if s.name == f"vattn:{name}"}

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
def serve_run(config):
    # pytest's folders are too deep for the paths of Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        cluster = Cluster(Path(folder), config)
        try:
            yield cluster
        finally:
            for process in [*cluster.processes(), cluster.process] if cluster.process.poll() is None else ():
                with contextlib.suppress(psutil.Error):
                    process.kill()
            cluster.process.wait()
