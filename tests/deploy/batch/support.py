import json
import sys

from tests.support import greedy, random_prompts
from vattn import LLM
from vattn.deploy.batch.job import run_job
from vattn.runtime.config import EngineConfig


def write_lines(path, lines):
    path.write_text("".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in lines))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def count_rows(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def requests(count, longest=12):
    """Of mixed lengths, so that they finish out of order."""
    fixed = {"temperature": 0, "ignore_eos": True}
    return [
        {"custom_id": f"r{nth}", "prompt": prompt, "max_tokens": longest - nth * 5 % 12, **fixed}
        for nth, prompt in enumerate(random_prompts([6] * count))
    ]


def answers(path):
    return [(row["custom_id"], row["response"]["body"]["choices"][0]["token_ids"]) for row in read_rows(path)]


def expected_answers(model, lines):
    with LLM(model, device="cpu") as llm:
        results = llm.generate([line["prompt"] for line in lines], [greedy(line["max_tokens"]) for line in lines])
    return [(line["custom_id"], result.outputs[0].token_ids) for line, result in zip(lines, results, strict=True)]


def run(model, source, target, **settings):
    run_job(EngineConfig(str(model), device="cpu", **settings), source, target, [str(model)])


def command(model, source, target, *flags):
    arguments = ["batch", model, "-i", source, "-o", target, "--device", "cpu", *flags]
    return [sys.executable, "-m", "vattn", *map(str, arguments)]
