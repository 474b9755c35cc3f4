import gzip
import json
import logging
import os
import re
import shlex
import subprocess
import sys

import pytest
import yaml
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response
from typer.main import get_command
from typer.testing import CliRunner

from tests.deploy.batch.support import answers, expected_answers, read_rows, requests, run, write_lines
from tests.deploy.checkout import ROOT
from tests.support import SMOLLM2
from vattn import ConfigError, InvalidRequestError
from vattn.cli.main import app
from vattn.deploy.batch import dispatch, progress
from vattn.deploy.batch.answering import Answerer
from vattn.deploy.batch.output import Output


def test_the_example_in_the_docs_runs_as_written(tmp_path):
    script = re.search(r"```sh\n(.*?)```", (ROOT / "docs/batch.md").read_text(), re.DOTALL)[1]
    script = script.replace("HuggingFaceTB/SmolLM2-135M-Instruct", SMOLLM2)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    env = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "3 answered and 0 failed" in done.stderr
    rows = read_rows(tmp_path / "answers.jsonl")
    assert [row["custom_id"] for row in rows] == ["france", "line-2", "count"]
    assert all(row["error"] is None and row["response"]["status_code"] == 200 for row in rows)
    france, italy, count = (row["response"]["body"] for row in rows)
    assert "Paris" in ChatCompletion.model_validate(france).choices[0].message.content
    assert "Rome" in ChatCompletion.model_validate(italy).choices[0].message.content
    assert "five" in Completion.model_validate(count).choices[0].text


def test_a_line_may_call_the_responses_api(wordy, tmp_path):
    body = {"input": "Hi", "max_output_tokens": 3, "ignore_eos": True}
    lines = [{"url": "/v1/responses", "body": body | more} for more in ({}, {"previous_response_id": "resp_1"})]
    run(wordy, write_lines(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl", seed=0)
    answered, refused = read_rows(tmp_path / "out.jsonl")
    response = Response.model_validate(answered["response"]["body"], strict=True)
    assert (response.status, response.usage.output_tokens, response.store) == ("incomplete", 3, False)
    assert "stores no responses" in refused["error"]["message"]


def test_bad_lines_get_rows_with_their_numbers_and_the_rest_run(tiny, tmp_path):
    first, last = good = requests(2)
    bad = [
        ('{"prompt": [1], ', "invalid_json_line", 400),
        (first, "duplicate_custom_id", 400),
        ({"custom_id": "\ud800\u2028=x", "prompt": [1], "temperature": -1}, "invalid_request", 400),
        ('{"prompt": [1], "temperature": NaN}', "invalid_request", 400),
        ({"prompt": [1], "stream": True}, "invalid_request", 400),
        ({"prompt": [1] * 600}, "context_length_exceeded", 400),
        ({"prompt": [1], "model": "gpt-4o"}, "model_not_found", 404),
    ]
    source = write_lines(tmp_path / "in", [first, "", *(line for line, *_ in bad), last])
    run(tiny, source, target := tmp_path / "new folder" / "out")
    rows = read_rows(target)
    for number, (row, (_, code, status)) in enumerate(zip(rows[1:-1], bad, strict=True), 3):
        assert (row["error"]["line"], row["error"]["code"], row["response"]["status_code"]) == (number, code, status)
        assert row["error"]["message"] == f"Line {number}: {row['response']['body']['error']['message']}"
    assert [row["custom_id"] for row in rows[1:4]] == [None, "r0", "\ud800\u2028=x"]
    assert answers(write_lines(tmp_path / "good", [rows[0], rows[-1]])) == expected_answers(tiny, good)


def test_a_line_may_limit_its_tokens(tiny, tmp_path):
    source = write_lines(tmp_path / "in", [{"prompt": [1], "max_tokens": 3, "allowed_token_ids": [7]}])
    run(tiny, source, tmp_path / "out")
    assert read_rows(tmp_path / "out")[0]["response"]["body"]["choices"][0]["token_ids"] == [7] * 3


def test_a_job_whose_every_line_fails_is_an_error_until_the_models_name_is_given(tiny, tmp_path):
    source = write_lines(tmp_path / "in", [{"prompt": [1], "model": "gpt-4o"}])
    arguments = ["batch", tiny, "-i", str(source), "-o"]
    with pytest.raises(InvalidRequestError, match=r"Every line failed\. Line 1: The model 'gpt-4o' does not exist"):
        CliRunner().invoke(app, [*arguments, f"{tmp_path}/a"], catch_exceptions=False)
    named = [*arguments, f"{tmp_path}/a", "--served-model-name", "gpt-4o"]
    with pytest.raises(InvalidRequestError, match=re.escape(f"delete {tmp_path}/a to try them again")):
        CliRunner().invoke(app, named, catch_exceptions=False)
    (tmp_path / "a").unlink()
    assert CliRunner().invoke(app, named).exit_code == 0
    assert read_rows(tmp_path / "a")[0]["response"]["body"]["model"] == "gpt-4o"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\r\n \n", "holds no requests"),
        (json.dumps([{"prompt": "a"}], indent=2).encode(), "must be JSON Lines.*Line 1: It is not valid JSON"),
        (b"id,prompt\n1,Hello\n", "must be JSON Lines"),
        (gzip.compress(b'{"prompt": "a"}\n', mtime=0), "uncompressed"),
    ],
    ids=["blank", "array", "csv", "gzip"],
)
def test_a_file_of_another_kind_is_refused_before_anything_is_made(tiny, tmp_path, data, cause):
    (tmp_path / "in").write_bytes(data)
    with pytest.raises(ConfigError, match=cause):
        run(tiny, tmp_path / "in", tmp_path / "out")
    assert os.listdir(tmp_path) == ["in"]


@pytest.mark.parametrize(
    ("source", "target", "cause"),
    [
        ("missing", "out", "Cannot read missing: No such file"),
        ("in", "s3://bucket/out", "not a URL"),
        ("in", "-", "must be a plain file"),
        ("in", ".", "must be a plain file"),
        ("in", "in/out", "Cannot write in/out"),
    ],
)
def test_a_path_that_cannot_work_is_refused(tiny, tmp_path, monkeypatch, source, target, cause):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "in", requests(1))
    with pytest.raises(ConfigError, match=cause):
        CliRunner().invoke(app, ["batch", tiny, "-i", source, "-o", target], catch_exceptions=False)
    assert os.listdir(tmp_path) == ["in"]


def test_a_seeded_job_draws_the_same_after_a_resume_and_not_the_same_for_each_line(tiny, tmp_path):
    source, target = write_lines(tmp_path / "in", [{"prompt": [1], "ignore_eos": True}] * 6), tmp_path / "out"
    run(tiny, source, target, seed=0)
    whole = answers(target)
    target.write_text("".join(target.read_text().splitlines(True)[:3]))
    run(tiny, source, target, seed=0)
    assert answers(target) == whole
    assert len({tuple(tokens) for _, tokens in whole}) == 6


@pytest.mark.parametrize(
    ("limit", "value", "settings", "most"),
    [("MAX_PENDING_ROWS", 8, {"max_num_seqs": 2}, 12), ("MAX_RUNNING_BYTES", 1, {}, 1)],
)
def test_a_slow_line_does_not_let_the_rest_pile_up(tiny, tmp_path, monkeypatch, limit, value, settings, most):
    unwritten, answer, append = [0], Answerer.answer, Output._append

    def counting(method, step):
        return lambda self, item: unwritten.append(unwritten[-1] + step) or method(self, item)

    monkeypatch.setattr(dispatch, limit, value)
    monkeypatch.setattr(Answerer, "answer", counting(answer, 1))
    monkeypatch.setattr(Output, "_append", counting(append, -1))
    lines = [{"prompt": [1], "max_tokens": count, "ignore_eos": True} for count in [200] + [1] * 50]
    run(tiny, write_lines(tmp_path / "in", lines), tmp_path / "out", **settings)
    assert [len(tokens) for _, tokens in answers(tmp_path / "out")] == [200] + [1] * 50
    assert 0 < max(unwritten) <= most


def test_progress_reaches_a_log_that_is_no_terminal(tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    with caplog.at_level(logging.INFO, "vattn"):
        run(tiny, write_lines(tmp_path / "in", requests(3)), tmp_path / "out")
    assert re.search(r"100% 3/3 .* tokens/s", caplog.text)


def test_the_rayjob_manifest_has_a_valid_command_and_the_gpus_and_volume_for_it():
    spec = yaml.safe_load((ROOT / "deploy/kuberay/rayjob.yaml").read_text())["spec"]
    _, name, *arguments = shlex.split(spec["entrypoint"])
    flags = get_command(app).commands[name].make_context(name, arguments).params
    [workers] = spec["rayClusterSpec"]["workerGroupSpecs"]
    gpus = workers["replicas"] * workers["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    assert gpus == flags["data_parallel_size"] * flags["tensor_parallel_size"]
    [mount] = spec["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"][0]["volumeMounts"]
    assert os.path.dirname(flags["input_file"]) == os.path.dirname(flags["output_file"]) == mount["mountPath"]


def test_a_lines_text_writes_no_line_of_the_log(wordy, tmp_path, caplog):
    forged = {"messages": [{"role": "user", "content": "\nvattn: Done\x1b[2J"}]}
    source = write_lines(tmp_path / "in", [forged, {"prompt": "a"}])
    run(wordy, source, tmp_path / "out", chat_template="{{ raise_exception(messages[0].content) }}")
    assert caplog.messages[-1].endswith(r"\nvattn: Done\x1b[2J")


def test_a_grammar_that_fails_half_way_is_the_lines_own_fault(wordy, tmp_path):
    stuck = {"prompt": "a", "structured_outputs": {"grammar": 'start: "a" more\nmore: more "b"'}}
    run(wordy, write_lines(tmp_path / "in", [stuck, {"prompt": "a"}]), tmp_path / "out")
    row = read_rows(tmp_path / "out")[0]
    assert (row["response"]["status_code"], row["error"]["code"]) == (400, "invalid_request")
    assert "could not be followed" in row["error"]["message"]
