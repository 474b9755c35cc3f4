"""`vattn bench` and its workloads."""

import asyncio
import hashlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from vattn import AsyncLLM, CompletionOutput, ConfigError, EngineError, RequestOutput
from vattn.bench import workloads
from vattn.bench.offline import Timer
from vattn.runtime.scheduling.stats import Stats

LINE = '{"prompt_token_ids": [5, 6], "max_tokens": 3}'
# Newer versions of typer use pydantic themselves, so that one is refused only to vattn's own modules.
WITHOUT_LIBRARIES = """
import builtins, sys
sys.modules.update(dict.fromkeys(["fastapi", "ray", "aiohttp", "uvloop", "uvicorn", "matplotlib"]))

def checked_import(name, globals=None, *rest, real=builtins.__import__, **more):
    importer = (globals or {}).get("__name__", "")
    assert not (name.startswith("pydantic") and importer.startswith("vattn")), f"{importer} imports {name}"
    return real(name, globals, *rest, **more)

builtins.__import__ = checked_import
from vattn.cli.main import main
main()
"""
DIGESTS = {
    "single": "d19ce4916b50fb7f",
    "few": "793a18fdc4192f51",
    "mixed": "87744d6694926684",
    "prefill": "ccf54089b90d31df",
    "agent": "954b1a06a6c55ca4",
    "decode": "29f6338d75bb2fa2",
    "chat": "eb641d5d60887187",
    "summarize": "d9c21686701cf01a",
    "long": "9f97f83548a5a2ef",
    "shared_prefix": "127964aff0d868f8",
}


def write(path, *requests):
    path.write_text("".join(json.dumps({"prompt_token_ids": p, "max_tokens": n}) + "\n" for p, n in requests))
    return path


def digest(tmp_path, requests):
    return hashlib.sha256(write(tmp_path / "requests", *requests).read_bytes()).hexdigest()[:16]


class RecordingLLM:
    """Notes the requests of a workload that is too large to run here. Each output lacks `missing` tokens."""

    max_model_len = 131072

    def __init__(self, missing=0):
        self.requests, self.missing = [], missing

    async def reset_prefix_cache(self):
        pass

    def stats(self):
        return Stats(steps=len(self.requests), token_bytes=1)

    async def generate(self, prompts, params):
        ((prompt,), (each,)) = prompts, params
        self.requests.append((prompt, each.max_tokens))
        output = CompletionOutput(0, token_ids=[len(prompt) % 7] * (each.max_tokens - self.missing))
        return [RequestOutput("", None, prompt, outputs=[output])]


@pytest.mark.parametrize("name", workloads.NAMES)
def test_the_built_in_workloads_stay_those_of_the_published_figures(tmp_path, name):
    assert digest(tmp_path, workloads.built_in(name, 128256)) == DIGESTS[name]


def test_the_warm_up_and_the_agents_turns_stay_those_of_the_published_figures(tmp_path):
    warming, agent = RecordingLLM(), RecordingLLM()
    asyncio.run(Timer(warming).warm_up(128256))
    asyncio.run(Timer(agent).measure(workloads.built_in("agent", 128256), workloads.tool_results("agent", 128256)))
    assert [len(prompt) for prompt, _ in agent.requests[::24]] == [4396, 4792, 5188, 5584, 5980, 6376]
    assert digest(tmp_path, agent.requests) == "1be0891cc02191c8"
    assert digest(tmp_path, warming.requests) == "b403de21ae49d491"
    assert workloads.tool_results("chat", 128256) == []


def test_a_run_with_a_short_output_gets_no_time():
    with pytest.raises(EngineError, match="ended after 2 of its 3 output tokens"):
        asyncio.run(Timer(RecordingLLM(missing=1)).measure([([5], 3)]))


@pytest.mark.parametrize(("flags", "name", "sizes"), [([], "a", [1, 1, 1]), (["--one-call"], "a+one-call", [3])])
def test_each_request_is_a_call_unless_the_name_says_so(vattn, tiny, tmp_path, monkeypatch, flags, name, sizes):
    calls, generate = [], AsyncLLM.generate
    monkeypatch.setattr(AsyncLLM, "generate", lambda llm, *call: calls.append(len(call[0])) or generate(llm, *call))
    file = write(tmp_path / "a.jsonl", *[([5], 2)] * 3)
    status, out, _ = vattn("bench", tiny, "--device", "cpu", "--max-model-len", 32, "--requests", file, *flags)
    assert (status, json.loads(out)["workload"], calls) == (0, name, [1] * 34 + sizes)


def test_it_runs_without_the_servers_libraries(tiny, tmp_path):
    flags = ["--device", "cpu", "--max-model-len", "32", "--requests", write(tmp_path / "a.jsonl", ([5], 2))]
    command = [sys.executable, "-c", WITHOUT_LIBRARIES, "bench", tiny, *flags]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["steps"] == 2


def test_each_file_gets_a_line_and_starts_from_an_empty_cache(vattn, tiny, tmp_path):
    prompt = list(range(100))
    files = write(tmp_path / "a.jsonl", (prompt, 9)), write(tmp_path / "b.jsonl", (prompt, 4), ([7], 2))
    status, out, _ = vattn("bench", tiny, "--device", "cpu", "--load-format", "dummy", "--requests", *files)
    a, b = map(json.loads, out.splitlines())
    assert (status, a["workload"], a["steps"], b["workload"], b["cached_tokens"]) == (0, "a", 9, "b", 0)
    assert 4 <= b["steps"] <= 6  # Its two calls may arrive at different steps.
    assert a["tokens_per_second"] / a["output_tokens_per_second"] == pytest.approx(109 / 9, rel=0.1)
    assert a["peak_mapped_bytes"] >= 108 * 512
    assert 0 < a["mean_unused_share"] < 1
    assert a["mapping_wait_seconds"] <= a["seconds"]


def test_a_workload_that_does_not_fit_is_reported_after_the_others_ran(vattn, tiny, tmp_path):
    fits = write(tmp_path / "fits.jsonl", ([5], 2))
    flags = ["--device", "cpu", "--max-model-len", "32"]
    status, out, err = vattn("bench", tiny, *flags, "--workload", "single", "--requests", fits)
    assert (status, json.loads(out)["workload"]) == (2, "fits")
    assert "single did not run. This model's maximum context length is 32" in err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_may_have_a_bom_and_blank_lines(tmp_path, encoding):
    (tmp_path / "w").write_text(f"{LINE}\n\n{LINE}", encoding, newline="\r\n")
    assert workloads.read(tmp_path / "w") == [([5, 6], 3)] * 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n", "holds no requests"),
        (f"{LINE}\n{LINE[:-1]}", "line 2, is not valid JSON"),
        ("[1]", "line 1, needs prompt_token_ids"),
        (LINE.replace("5, 6", ""), "line 1, needs prompt_token_ids"),
        (LINE.replace("6", '"6"'), "line 1, needs prompt_token_ids"),
        (LINE.replace("3", "0"), "line 1, needs max_tokens"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, text, cause):
    (tmp_path / "w").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        workloads.read(tmp_path / "w")
