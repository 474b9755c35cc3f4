import json
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support import random_prompts, save_random_llama

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "serving_overhead.py"


def test_it_times_every_way_and_leaves_no_server(tmp_path):
    model, requests = save_random_llama(tmp_path / "model", vocab_size=2000), tmp_path / "requests.jsonl"
    rows = [{"prompt_token_ids": prompt, "max_tokens": len(prompt)} for prompt in random_prompts([5, 20, 30])]
    requests.write_text("\n".join(map(json.dumps, rows)))
    flags = ["--requests", requests, "--clients=2", "--device=cpu", "--max-model-len=256", "--no-eager-allocation"]
    lines = subprocess.check_output([sys.executable, SCRIPT, model, *flags], text=True).splitlines()
    in_process, *served = map(json.loads, lines)
    assert [line["way"] for line in (in_process, *served)] == ["in_process", "http", "grpc"]
    assert [line["tokens"] for line in served] == [55, 55]
    assert served[0]["characters"] == served[1]["characters"] > 55
    assert not [each for each in psutil.process_iter(["cmdline"]) if model in (each.info["cmdline"] or ())]
