"""Real jobs on a real Ray cluster."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile

import psutil
import pytest

from tests.deploy.batch.support import (
    answers,
    command,
    expected_answers,
    read_rows,
    requests,
    write_lines,
)
from tests.deploy.checkout import ROOT, copy_source
from tests.support import SMOLLM2, spare_port, wait_until
from vattn.deploy.batch.parallel import with_absolute_paths
from vattn.runtime.config import EngineConfig

UNSET = ["RAY_ADDRESS", "CUDA_VISIBLE_DEVICES"]
PORTS = ["port", "dashboard-port", "dashboard-agent-listen-port", "ray-client-server-port"]


class Cluster:
    def __init__(self, folder):
        ports = [spare_port() for _ in PORTS]
        self.address = f"http://127.0.0.1:{ports[1]}"
        self.env = {name: value for name, value in os.environ.items() if name not in UNSET} | {
            "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "RAY_TMPDIR": folder,
            # On a busy machine, Ray would give up on the dashboard, which takes the jobs, and go on without it.
            "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "400",
            "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "400",
        }
        start = ["ray", "start", "--head", "--block", "--disable-usage-stats", "--node-ip-address=127.0.0.1"]
        start += ["--num-cpus=1", "--num-gpus=0", f"--object-store-memory={100 << 20}"]
        start += ["--min-worker-port=0", "--max-worker-port=0", "--no-monitor"]
        start += [f"--{name}={port}" for name, port in zip(PORTS, ports, strict=True)]
        self.head = subprocess.Popen(start, env=self.env, stdout=subprocess.PIPE, text=True)

    def wait_until_ready(self):
        assert any("Ray runtime started" in line for line in self.head.stdout)

    def submit(self, entrypoint, checkout=None):
        options = ["--working-dir", "."] if checkout else []
        submit = ["ray", "job", "submit", "--address", self.address, *options, "--", *map(str, entrypoint)]
        return subprocess.Popen(
            submit, cwd=checkout, env=self.env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    def processes(self, title=""):
        found = []
        for process in psutil.Process(self.head.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                found += [process] * " ".join(process.cmdline()).startswith(title)
        return found

    def close(self):
        for process in [*self.processes(), self.head]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.head.communicate()


@pytest.fixture(scope="module")
def cluster():
    # pytest's folders are too deep for the paths of Ray's sockets.
    with (
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder,
        contextlib.closing(Cluster(folder)) as cluster,
    ):
        cluster.wait_until_ready()
        yield cluster


def finished(job):
    log = job.communicate()[0]
    assert job.returncode == 0, log
    return log


def test_an_installed_job_runs_smollm2_on_three_workers(cluster, tmp_path):
    files = ["-i", ROOT / "examples/batch.jsonl", "-o", tmp_path / "out"]
    log = finished(cluster.submit(["vattn", "batch", SMOLLM2, *files, "--tensor-parallel-size", 3]))
    assert "3 answered and 0 failed" in log
    france, italy, count = (row["response"]["body"]["choices"][0] for row in read_rows(tmp_path / "out"))
    assert "Paris" in france["message"]["content"]
    assert "Rome" in italy["message"]["content"]
    assert "five" in count["text"]


HELD_BACKEND = """
import os, pathlib, time
from vattn.workers.attention.sdpa import TorchSdpa

class Held(TorchSdpa):
    calls = 0

    def attend(self, *arguments):
        self.calls += 1
        if self.calls == 60:
            (hold := pathlib.Path({folder!r}, f"held-{{os.getpid()}}")).touch()
            while hold.exists():
                time.sleep(0.05)
        return super().attend(*arguments)
"""


def test_a_job_from_a_checkout_runs_two_split_engines_and_outlives_one(cluster, tiny, tmp_path):
    """Every rank is held in its 30th step, so both engines have answered some lines and are at work on others."""
    source, target = write_lines(tmp_path / "in", lines := requests(60, longest=16)), tmp_path / "out"
    checkout = copy_source(tmp_path / "checkout")
    (checkout / "held.py").write_text(HELD_BACKEND.format(folder=str(tmp_path)))
    flags = ["--data-parallel-size", 2, "--tensor-parallel-size", 2, "--max-num-seqs", 4]
    job = cluster.submit(command(tiny, source, target, *flags, "--attention-backend", "held:Held"), checkout)
    wait_until(lambda: len([*tmp_path.glob("held-*")]) == 4 or job.poll() is not None, 400)
    assert job.poll() is None, job.communicate()[0]
    engines = cluster.processes("ray::EngineActor")
    assert (len(engines), len(cluster.processes("ray::WorkerActor"))) == (2, 4)
    assert all("working_dir_files" in engine.cwd() for engine in engines)
    engines[0].kill()
    for hold in tmp_path.glob("held-*"):
        hold.unlink()
    log = finished(job)
    assert "Its lines go to the other engines" in log
    assert "blocking ray.get" not in log
    assert answers(target) == expected_answers(tiny, lines)
    wait_until(lambda: not cluster.processes("ray::EngineActor") and not cluster.processes("ray::WorkerActor"))


REFUSALS = [  # the output, more flags, and the cause
    ("out", [], "would land in Ray's temporary copy"),
    ("{folder}/one", ["--device", "cuda"], "The workers need 1"),
    ("{folder}/two", ["--device", "cuda", "--data-parallel-size", "2"], "2 engines need 2 GPUs"),
]


def test_what_cannot_work_in_a_ray_job_is_refused_and_not_waited_for(cluster, tiny, tmp_path):
    """The commands share one Ray job and one process, because starting those takes most of the time."""
    checkout = copy_source(tmp_path / "checkout")
    write_lines(checkout / "in", requests(1))
    commands = [
        ["vattn", "batch", tiny, "-i", "in", "-o", target.format(folder=tmp_path), *flags]
        for target, flags, _ in REFUSALS
    ]
    script = f"""if True:
        import sys
        from vattn.cli.main import main

        for sys.argv in {commands!r}:
            try:
                main()
            except SystemExit as stop:
                print("exit status", stop.code, file=sys.stderr)
    """
    (checkout / "refusals.py").write_text(script)
    *logs, _ = finished(cluster.submit([sys.executable, "refusals.py"], checkout)).split("exit status 2\n")
    for log, (*_, cause) in zip(logs, REFUSALS, strict=True):
        assert cause in log


def test_actors_get_absolute_paths_and_names_stay_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("defaults", "vllm"):
        (tmp_path / name).mkdir()
    config = with_absolute_paths(EngineConfig("org/model", generation_config="defaults"))
    assert (config.model, config.generation_config) == ("org/model", str(tmp_path / "defaults"))
    assert with_absolute_paths(EngineConfig("org/model", generation_config="vllm")).generation_config == "vllm"
