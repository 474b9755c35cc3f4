import json
import subprocess
import sys
from pathlib import Path

from benchmarks.heavy_client_cases import CASES


def test_every_case_runs_over_http_and_grpc():
    options = ["--ways", "http", "grpc", "--scales", "1", "--seconds", "0.2"]
    command = [sys.executable, "-m", "benchmarks.heavy_clients", *options]
    *rows, http, grpc = map(json.loads, subprocess.check_output(command, cwd=Path(__file__).parents[2]).splitlines())
    assert [(row["way"], row["case"]) for row in rows] == [(way, case) for way in ("http", "grpc") for case in CASES]
    assert {outcome for row in rows for outcome in row["heavy_calls"]} <= {"answered", "refused", "disconnected"}
    assert [row["heavy_calls"] for row in rows if row["case"] == "sleep_calls"] == [{"answered": 6}] * 2
    assert min(http["worst_light_seconds"], grpc["worst_light_seconds"]) > 0
