"""Saved measurements, and `vattn plot`."""

import contextlib
import json
import re
import sys

import pytest

from vattn import ConfigError
from vattn.bench import results
from vattn.bench.recording import recording
from vattn.bench.workloads import NAMES


def write(path, *lines, encoding="utf-8"):
    path.write_text("\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines), encoding)
    return path


def texts_in(svg):
    return re.findall(r"<!-- (.*?) -->", svg.read_text())


def test_workloads_are_compared_with_the_first_file_by_their_medians(vattn, tmp_path):
    theirs = ["INFO: started", {"vllm": "0.26"}, {"workload": "chat", "seconds": 24}, {"workload": "x", "seconds": 1}]
    ours = [{"workload": "chat", "seconds": seconds, "label": "mine"} for seconds in (30, 16, 1)]
    files = f"$v_$={write(tmp_path / 'a', *theirs, encoding='utf-16')}", write(tmp_path / "b=c", *ours)
    assert vattn("plot", *files, "-o", tmp_path / "out.svg", "--title", "One card")[0] == 0
    wanted = {"One card", "$v_$'s time divided by mine's (higher is better)", "24 s", "1.50×", "16 s"}
    assert wanted <= set(texts_in(tmp_path / "out.svg"))
    assert "x" not in texts_in(tmp_path / "out.svg")


def test_one_file_may_hold_both_engines_in_any_order(vattn, tmp_path):
    times = {"vattn": 2, "vLLM": 3}
    lines = [{"workload": name, "seconds": times[label], "label": label} for label in times for name in NAMES]
    command = ["plot", write(tmp_path / "a.jsonl", *lines), "-o", tmp_path / "out.svg", "--baseline"]
    assert vattn(*command, "vLLM")[0] == 0
    texts = texts_in(tmp_path / "out.svg")
    assert ([text for text in texts if text in NAMES], texts.count("1.50×")) == ([*NAMES], 10)
    assert "one of the labels vattn, vLLM, not 'vllm'" in vattn(*command, "vllm")[2]


def test_several_models_are_compared_in_a_panel_each(vattn, tmp_path):
    times = [
        ("vLLM", "small", 3),
        ("vattn", "large", 10),
        ("vattn", "small", 2),
        ("vLLM", "large", 12),
        ("vLLM", "x", 1),
    ]
    lines = [{"workload": "few", "label": label, "model": model, "seconds": each} for label, model, each in times]
    assert vattn("plot", write(tmp_path / "a.jsonl", *lines), "-o", tmp_path / "out.svg")[0] == 0
    wanted = ["1.50×", "small", "1.20×", "large", "vLLM's time divided by vattn's (higher is better)"]
    assert [text for text in texts_in(tmp_path / "out.svg") if text in (*wanted, "x", "2.00 s")] == wanted


def test_results_of_one_model_each_are_compared_whatever_it_is_called(vattn, tmp_path):
    lines = [{"workload": "few", "label": name, "model": name, "seconds": each} for name, each in (("a", 3), ("b", 2))]
    assert vattn("plot", write(tmp_path / "a.jsonl", *lines), "-o", tmp_path / "out.svg")[0] == 0
    assert "1.50×" in texts_in(tmp_path / "out.svg")


def test_each_kind_gets_a_picture_with_a_curve_for_each_label(vattn, tmp_path):
    lines = [{"kind": "profile", "batch": n, "step_seconds": n / 100, "label": m} for n in (1, 2) for m in ("_a", "b")]
    file = write(tmp_path / "all.jsonl", *lines, {"workload": "chat", "seconds": 2})
    assert vattn("plot", file, "-o", tmp_path / "out.svg")[0] == 0
    assert {"_a", "b", "Step latency, ms"} <= set(texts_in(tmp_path / "out-profile.svg"))
    assert {"all", "chat", "2"} <= set(texts_in(tmp_path / "out-workload.svg"))


@pytest.mark.parametrize(
    ("line", "picture", "cause"),
    [
        ("nothing", "a.png", "holds no measurements"),
        ('{"workload": "chat", ', "a.png", "line 1, is not valid JSON"),
        ({"workload": "chat", "seconds": "24"}, "a.png", "has workload 'chat' and seconds '24'"),
        ({"workload": "chat"}, "a.png", "have no seconds"),
        ({"kind": "other"}, "a.png", "of a kind that has a plot"),
        ({"workload": "chat", "seconds": 1}, "a.jsonl", "must end in .png"),
    ],
)
def test_what_cannot_be_drawn_is_refused(vattn, tmp_path, line, picture, cause):
    status, _, err = vattn("plot", write(tmp_path / "a.jsonl", line), "-o", tmp_path / picture)
    assert status == 2
    assert cause in err


def test_lines_are_saved_at_once_and_outlast_a_missing_matplotlib(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    file = write(tmp_path / "a.jsonl", {"workload": "old", "seconds": 1})
    with recording(file, "b") as record:
        record({"workload": "new", "seconds": 2})
        assert [(line["workload"], line["label"]) for line in results.read(file)] == [("old", "a"), ("new", "b")]
    assert "Plots need matplotlib" in caplog.text
    assert list(tmp_path.iterdir()) == [file]


def test_a_line_typed_with_spaces_counts(tmp_path):
    file = write(tmp_path / "a.jsonl", '{ "workload": "a", "seconds": 1 }', "{not this}", {"workload": "b"})
    assert [line["workload"] for line in results.read(file)] == ["a", "b"]


def test_what_was_measured_is_drawn_though_a_later_run_fails(tmp_path):
    with contextlib.suppress(ConfigError), recording(tmp_path / "a.jsonl", "b") as record:
        record({"workload": "chat", "seconds": 2})
        raise ConfigError
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("line", "encoding", "cause"),
    [({"prompt_tokens": 1}, "utf-8", "something other than"), ({"workload": "a", "seconds": 1}, "utf-16", "in UTF-8")],
)
def test_a_file_that_more_lines_would_spoil_is_left_alone(tmp_path, line, encoding, cause):
    file = write(tmp_path / "a.jsonl", line, encoding=encoding)
    before = file.read_bytes()
    with pytest.raises(ConfigError, match=cause), recording(file, "b"):
        pass
    assert file.read_bytes() == before
