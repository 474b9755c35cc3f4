import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_a_short_soak_answers_everything_and_ends_where_it_began():
    """In a process of its own, whose threads and files no other test changes. Its mappings take it past its time."""
    flags = ["--seconds", "0.5", "--mappings", "2000", "--warm-up", "0.5", "--context", "768", "--clients", "32"]
    done = subprocess.run([sys.executable, "-m", "benchmarks.soak", *flags], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    first, *_, last = map(json.loads, done.stdout.splitlines())
    assert last["answered"]
    assert last["page_mappings"] >= 2000
    assert last["problems"] == []
    assert 0 < last["end"]["driver"]["grpc_pool_threads"] < last["end"]["driver"]["threads"]
    for name in ("page_bytes", "mappings", "memfd_bytes", "memfd_ranges"):
        assert first["start"]["worker 0"][name] == last["end"]["worker 0"][name] == 0
