import contextlib
import hashlib
import json
import re
import resource
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.deploy.batch.support import (
    answers,
    command,
    count_rows,
    expected_answers,
    read_rows,
    requests,
    run,
    write_lines,
)
from tests.runtime.executors.support import rank_processes
from tests.support import SMOLLM2, save_random_llama
from vattn import ConfigError, EngineError
from vattn.deploy.batch import answering
from vattn.deploy.batch.answering import Answerer
from vattn.deploy.batch.entries import Entry
from vattn.deploy.batch.identity import Identity, identify
from vattn.deploy.batch.output import open_output
from vattn.deploy.batch.rows import invalid_entry_row
from vattn.runtime.config import EngineConfig

IDENTITY = Identity("in", "0" * 64, "model", "commit:0", {})
ENTRIES = [Entry(line, f"r{line}", fault="No.") for line in (1, 2, 5, 10, 11)]


def finish(path):
    with open_output(path, IDENTITY, iter(ENTRIES)) as output:
        for entry in output.unanswered():
            output.save(invalid_entry_row(output.job_id, entry))
    return path.read_bytes()


@pytest.fixture
def half_done(tiny, tmp_path):
    source, target = write_lines(tmp_path / "in", requests(6)), tmp_path / "out"
    run(tiny, source, target)
    target.write_text("".join(target.read_text().splitlines(True)[:4])[:-50])
    return source, target


@contextlib.contextmanager
def refused(folder, cause):
    def files():
        return {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}

    before = files()
    with pytest.raises(ConfigError, match=cause):
        yield
    assert files() == before


def test_a_job_outlives_its_worker(tiny, tmp_path, monkeypatch, caplog):
    source, target, answer = write_lines(tmp_path / "in", lines := requests(10)), tmp_path / "out", Answerer.answer

    def kill_at_line_5(self, entry):
        if entry.line == 5:
            (worker,) = rank_processes()
            worker.kill()
        return answer(self, entry)

    monkeypatch.setattr(Answerer, "answer", kill_at_line_5)
    run(tiny, source, target, max_num_seqs=1, distributed_executor_backend="mp")
    assert "The workers will be replaced" in caplog.text
    assert answers(target) == expected_answers(tiny, lines)


@given(cuts=st.lists(st.tuples(st.integers(1, 2000), st.integers(0, 3)), min_size=1, max_size=3))
def test_an_output_that_is_cut_at_any_byte_is_completed_to_the_same(tmp_path_factory, cuts):
    path = tmp_path_factory.mktemp("cut") / "out"
    whole = finish(path)
    for length, zeros in cuts:
        path.write_bytes(whole[:length] + b"\0" * zeros)
        assert finish(path) == whole


def test_a_write_that_fails_half_way_leaves_whole_rows(tmp_path):
    whole = finish(path := tmp_path / "out")
    rows = whole.splitlines(True)
    path.write_bytes(rows[0])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(rows[0] + rows[1]) + 30, limits[1]))
    try:
        with pytest.raises(EngineError, match=r"Cannot write .*File too large"):
            finish(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == rows[0] + rows[1]
    assert finish(path) == whole


def test_a_full_disk_stops_the_job_and_it_resumes_on_another(tiny, tmp_path):
    (tmp_path / "small").mkdir()
    shell, mount = ["unshare", "--map-root-user", "--mount", "sh", "-c"], "mount -t tmpfs -o size=16k none small"
    if not shutil.which("unshare") or subprocess.run([*shell, mount], cwd=tmp_path).returncode:
        pytest.skip("needs a mount namespace")
    source = write_lines(tmp_path / "in", lines := requests(60))
    script = f"{mount} && {shlex.join(command(tiny, source, 'small/out'))}; status=$?; cp small/* .; exit $status"
    done = subprocess.run([*shell, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert re.search(r"No space left on device\. \d+ of 60 rows are saved; run the same command again", done.stderr)
    assert "Traceback" not in done.stderr
    assert len(read_rows(tmp_path / "out")) < len(lines)
    assert count_rows(tmp_path / "out") + count_rows(tmp_path / "out.job.pending") > 0
    run(tiny, source, tmp_path / "out")
    assert answers(tmp_path / "out") == expected_answers(tiny, lines)


def test_an_engine_that_stops_fails_no_row(tiny, tmp_path, monkeypatch):
    source, target, answer = write_lines(tmp_path / "in", lines := requests(20)), tmp_path / "out", Answerer.answer
    with monkeypatch.context() as patch:
        patch.setattr(
            Answerer, "answer", lambda self, entry: (entry.line == 10 and self.close()) or answer(self, entry)
        )
        with pytest.raises(EngineError, match=r"The engine is closed\. \d of 20 rows are saved; run the same"):
            run(tiny, source, target, max_num_seqs=1)
    assert 0 < count_rows(target) < 10
    run(tiny, source, target)
    assert answers(target) == expected_answers(tiny, lines)


def test_a_finished_job_starts_no_engine_and_a_deleted_output_starts_over(tiny, half_done):
    source, target = half_done
    run(tiny, source, target)
    whole = target.read_bytes()
    run(tiny, source, target, max_model_len=10**6)  # no engine would start with that
    assert target.read_bytes() == whole
    target.unlink()
    run(tiny, write_lines(source, requests(2)), target)
    assert count_rows(target) == 2


def test_the_files_and_the_model_may_move(tiny, tmp_path, half_done):
    source, _ = half_done
    (moved := tmp_path / "moved").mkdir()
    for name in ("out", "out.job"):
        (tmp_path / name).rename(moved / name)
    run(shutil.copytree(tiny, moved / "model"), source.rename(moved / "other name"), moved / "out")
    assert answers(moved / "out") == expected_answers(tiny, requests(6))


def test_another_jobs_output_is_refused(tiny, tmp_path, half_done):
    source, target = half_done
    other = write_lines(tmp_path / "other", requests(7))
    with refused(tmp_path, "another input"):
        run(tiny, other, target)
    retrained = Path(shutil.copytree(tiny, tmp_path / "retrained"))
    shutil.copy(Path(save_random_llama(tmp_path / "weights", initializer_range=0.1), "model.safetensors"), retrained)
    with refused(tmp_path, "another model"):
        run(retrained, source, target)
    with refused(tmp_path, "another --dtype"):
        run(tiny, source, target, dtype="bfloat16")
    with refused(tmp_path, "is not empty, and there is no other.job"):
        run(tiny, source, other)
    (tmp_path / "link").hardlink_to(source)
    with refused(tmp_path, "is the input"):
        run(tiny, source, tmp_path / "link")
    (tmp_path / "empty").touch()
    (tmp_path / "empty.job").write_text("#SBATCH --gpus 1\n")
    with refused(tmp_path, "is in the way"):
        run(tiny, source, tmp_path / "empty")


def test_a_hub_model_is_known_by_its_commit_and_a_template_by_its_text(tmp_path):
    from huggingface_hub import try_to_load_from_cache

    if Path(SMOLLM2).is_dir():
        pytest.skip("needs the Hub's cache")
    (template := tmp_path / "template").write_text("{{ messages }}")
    identity = identify(tmp_path, "", EngineConfig(SMOLLM2, chat_template=str(template)))
    assert identity.model_fingerprint == f"commit:{Path(try_to_load_from_cache(SMOLLM2, 'config.json')).parent.name}"
    assert identity.settings["chat_template"] == "{{ messages }}"


@pytest.mark.parametrize(
    ("edit", "line"),
    [
        (lambda rows: rows[:1] + rows[2:], 2),
        (lambda rows: rows[:2] + rows[1:], 3),
        (lambda rows: rows + rows[-1:], 6),
        (lambda rows: [rows[0][:50] + b"\n", *rows[1:]], 1),
        (lambda rows: [*rows[:2], b"my notes"], 3),
        (lambda rows: [row.replace(b"batch_req_", b"batch_req_0") for row in rows], 1),
    ],
    ids=["removed", "repeated", "added", "damaged", "notes", "another job's"],
)
def test_an_output_that_was_edited_is_refused(tmp_path, edit, line):
    path = tmp_path / "out"
    path.write_bytes(b"".join(edit(finish(path).splitlines(True))))
    with refused(tmp_path, f"Line {line} of .* is not the row"):
        finish(path)


def test_an_output_that_is_deleted_meanwhile_is_not_called_done(tmp_path):
    with pytest.raises(EngineError, match="was deleted"), open_output(tmp_path / "out", IDENTITY, iter([])):
        (tmp_path / "out").unlink()


def test_a_later_format_is_refused_by_its_number(tmp_path):
    finish(tmp_path / "out")
    (tmp_path / "out.job").write_text(json.dumps({"format": "vattn-batch", "version": 999}))
    with refused(tmp_path, "format version 999"):
        finish(tmp_path / "out")


def test_a_job_that_was_stopped_in_format_version_1_resumes(tmp_path):
    """Users have such files. Never write the fixture again; add another beside it."""
    folder = shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / "job")
    (folder / "model/unread.safetensors").write_bytes(hashlib.shake_128().digest(3_000_000))  # for the fingerprint
    *kept, torn = (folder / "out.jsonl").read_bytes().splitlines(True)
    assert (len(kept), torn.endswith(b"\n")) == (3, False)
    with pytest.raises(ConfigError, match="another --kv-cache-dtype"):  # a setting that its state does not name
        run(folder / "model", folder / "in.jsonl", folder / "out.jsonl", load_format="dummy", kv_cache_dtype="fp8")
    with pytest.raises(ConfigError, match="another --tool-call-parser"):
        run(folder / "model", folder / "in.jsonl", folder / "out.jsonl", load_format="dummy", tool_call_parser="hermes")
    with pytest.raises(ConfigError, match="another --generation-config"):
        run(folder / "model", folder / "in.jsonl", folder / "out.jsonl", load_format="dummy", generation_config="auto")
    run(folder / "model", folder / "in.jsonl", folder / "out.jsonl", load_format="dummy")
    assert (folder / "out.jsonl").read_bytes().startswith(b"".join(kept))
    rows = [(row["custom_id"], row["error"] and row["error"]["code"]) for row in read_rows(folder / "out.jsonl")]
    bad, repeated = (None, "invalid_json_line"), ("a", "duplicate_custom_id")
    assert rows == [("a", None), bad, ("line-4", None), (7, None), repeated, ("z", None)]


def test_a_fault_of_the_machine_is_tried_again_and_never_becomes_a_row(tiny, tmp_path, monkeypatch):
    source, target, respond = write_lines(tmp_path / "in", lines := requests(3)), tmp_path / "out", Answerer._response
    faults = [OSError(24, "Too many open files"), MemoryError(), EngineError("Not now.")]

    async def failing(self, entry):
        if entry.line == 2 and faults:
            raise faults.pop()
        return await respond(self, entry)

    monkeypatch.setattr(answering, "RETRY_DELAYS", [0])
    monkeypatch.setattr(Answerer, "_response", failing)
    with pytest.raises(EngineError, match=r"Line 2 could not be run: .* run the same command again"):
        run(tiny, source, target)
    assert (count_rows(target), len(faults)) == (1, 1)
    run(tiny, source, target)
    assert answers(target) == expected_answers(tiny, lines)
