import json
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support import random_prompts, save_random_llama

ROOT = Path(__file__).parents[2]


def test_it_times_the_ways_asked_for_and_leaves_no_server(tmp_path):
    model, requests = save_random_llama(tmp_path / "model", vocab_size=2000), tmp_path / "requests.jsonl"
    rows = [{"prompt_token_ids": prompt, "max_tokens": len(prompt)} for prompt in random_prompts([5, 20, 30])]
    requests.write_text("\n".join(map(json.dumps, rows)))
    flags = ["--requests", requests, "--clients=2", "--device=cpu", "--max-model-len=256", "--no-eager-allocation"]
    ways = ["in_process", "http", "grpc", "batch"]  # Serve's gRPC proxy would listen on every interface.
    command = [sys.executable, "-m", "benchmarks.serving_overhead", model, *flags, *(f"--way={way}" for way in ways)]
    in_process, *served, batch = map(json.loads, subprocess.check_output(command, text=True, cwd=ROOT).splitlines())
    assert [line["way"] for line in (in_process, *served, batch)] == ways
    assert [line["tokens"] for line in served] == [55, 55]
    assert served[0]["characters"] == served[1]["characters"] > 55
    assert not [each for each in psutil.process_iter(["cmdline"]) if model in (each.info["cmdline"] or ())]
