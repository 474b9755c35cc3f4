"""Small runs of the paper's evaluation."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

from benchmarks.paper import attention, layouts
from benchmarks.paper.__main__ import app
from vattn.bench import plots, results
from vattn.bench.traces import Row
from vattn.kvmem.geometry import Geometry
from vattn.kvmem.spec import CacheSpec
from vattn.workers.attention.sdpa import TorchSdpa


class Wrong(TorchSdpa):
    def attend(self, q, keys, values, spans):
        return super().attend(q, values, keys, spans)


def run(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_every_call_is_timed_for_every_size(tmp_path):
    sizes = ["--page-size", "64KiB", "--page-size", "128KiB"]
    lines = run("calls", "--device", "cpu", "--count", 4, *sizes, "-o", tmp_path / "calls.jsonl")
    wanted = [(size << 10, call) for size in (64, 128) for call in ("create", "map", "unmap", "release")]
    assert [(line["page_bytes"], line["call"]) for line in lines] == wanted
    assert all(0 < line["median_seconds"] <= line["max_seconds"] for line in lines)
    assert (tmp_path / "calls.png").exists()


def test_attention_gets_a_speed_only_if_its_result_is_right(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(attention, "CHUNK", 16)
    monkeypatch.setattr(attention, "TIMING_SECONDS", 0.001)
    flags = ["--context", 16, "--context", 64, "--backend", "torch-sdpa", "--backend", f"{__name__}:Wrong"]
    lines = run("attention", tiny, "--device", "cpu", *flags, "-o", tmp_path / "a.jsonl")
    right = {(line["case"], line["context"]): line for line in lines if line["kernel"] == "torch-sdpa"}
    assert len(right) == len(lines) / 2 == 7
    assert all("is off by" in line["problem"] for line in lines if line["kernel"] != "torch-sdpa")
    decode, prefill = right["a batch of 128 tokens", 16], right["a whole prompt", 64]
    assert decode["bytes_per_second"] * decode["seconds"] == pytest.approx(128 * 256, rel=0.01)
    assert prefill["flops_per_second"] * prefill["seconds"] == pytest.approx(2 * 64 * 64 * 128, rel=0.01)
    assert (tmp_path / "a.png").exists()


def test_each_policy_gets_its_first_tokens_and_two_get_their_steps(tiny, tmp_path):
    flags = ["--prompt-tokens", 300, "--runs", 1, "--batch", 2, "--context", 64, "--steps", 24, "--page-size", "4KiB"]
    lines = run("policies", tiny, "--device", "cpu", *flags)
    firsts = [line for line in lines if line["kind"] == "first_token"]
    assert len({(line["policy"], line["situation"]) for line in firsts}) == len(firsts) == 6
    assert all(0 <= line["mapping_wait_seconds"] < line["seconds"] for line in firsts)
    steps = [line for line in lines if line["kind"] == "steps"]
    assert [line["mapping"] for line in steps] == ["synchronous", "in the background"]
    assert all(len(line["step_seconds"]) >= 24 and line["mapped_bytes"] > 0 for line in steps)
    assert [path.name for path in plots.draw(lines, tmp_path / "p.svg")] == ["p-steps.svg", "p-first_token.svg"]


def test_a_replay_counts_what_can_be_worked_out_by_hand():
    tens = Geometry((CacheSpec(1, 8, 1),), slots=1, max_tokens=40, page_bytes=160)
    rows = [Row(5, 3)] * 8  # each holds 5, 6 and 7 tokens; the last four get in at the fourth step
    assert layouts.replay(rows, tens, 4 * 160, ahead=False) == {
        "unused_share": (0.5 + 0.4 + 0.3 + 0.5) / 4,
        "greatest_batch": 4,
        "mean_batch": 4,
        "preemptions": 0,
    }
    assert layouts.replay(rows, replace(tens, page_bytes=640), 4 * 160, ahead=False)["greatest_batch"] == 1
    assert layouts.replay([Row(10, 3)] * 5, tens, 4 * 160, ahead=True)["preemptions"] == 2


def test_the_four_layouts_hold_what_their_pages_allow(tmp_path):
    (tmp_path / "t.csv").write_text("prompt_tokens,output_tokens\n" + "100,2\n" * 200 + "2047,2\n")
    model = Path(layouts.__file__).parents[1] / "llama-3-8b"
    run("layouts", model, f"T={tmp_path / 't.csv'}", "--kv-cache-memory", "1GiB", "-o", tmp_path / "l.jsonl")
    batches = {line["layout"]: line["greatest_batch"] for line in results.read(tmp_path / "l.jsonl")}
    # 8,192 tokens, at 2,048, 1,024, 128 and 112 a request.
    assert batches == {"static reservation": 4, "per-layer": 8, "interleaved": 64, "16-token blocks": 73}
    assert (tmp_path / "l.png").exists()
