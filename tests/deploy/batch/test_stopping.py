"""However a job is stopped, its finished rows are kept, and its message says what to do next."""

import asyncio
import contextlib
import logging
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.deploy.batch.support import answers, count_rows, expected_answers, read_rows, requests, run, write_lines
from tests.deploy.checkout import ROOT
from tests.support import wait_until
from vattn import ConfigError, EngineError
from vattn.deploy.batch import output as output_module
from vattn.deploy.batch import pending, progress
from vattn.deploy.batch.answering import Answerer
from vattn.deploy.batch.dispatch import Dispatcher
from vattn.deploy.batch.entries import Entry
from vattn.deploy.batch.identity import Identity
from vattn.deploy.batch.output import open_output
from vattn.deploy.batch.rows import invalid_entry_row

IDENTITY = Identity("in", "0" * 64, "model", "commit:0", {})
ENTRIES = [Entry(line, f"r{line}") for line in (1, 2, 5, 10, 11, 12, 20)]


@pytest.fixture
def answered(monkeypatch):
    """The lines that this process gives to an engine."""
    lines, answer = [], Answerer.answer
    monkeypatch.setattr(Answerer, "answer", lambda self, entry: lines.append(entry.line) or answer(self, entry))
    return lines


@contextlib.contextmanager
def stuck_job(model, source, target, stuck_line):
    """`vattn batch`, once it has finished every line but `stuck_line`, which never ends."""
    code = f"""if True:
        import asyncio, signal
        from vattn.cli.main import main
        from vattn.deploy.batch.answering import Answerer

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it ignored
        answer = Answerer.answer
        Answerer.answer = lambda self, entry: asyncio.Future() if entry.line == {stuck_line} else answer(self, entry)
        main()
    """
    files = target, target.with_name(target.name + ".job.pending")

    def others_are_saved():
        assert job.poll() is None, job.stderr.read()
        rows = {row for file in files if file.exists() for row in file.read_bytes().splitlines(True)}
        return sum(row.endswith(b"\n") for row in rows) == count_rows(source) - 1

    command = [sys.executable, "-c", code, "batch", model, "-i", source, "-o", target, "--device", "cpu"]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as job:
        try:
            wait_until(others_are_saved, 300)
            yield job
        finally:
            job.kill()


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)], ids=["SIGTERM", "Ctrl-C"])
def test_rows_behind_a_slow_first_line_survive_a_signal(tiny, tmp_path, answered, stop, status):
    source, target = write_lines(tmp_path / "in", lines := requests(30)), tmp_path / "out"
    with stuck_job(tiny, source, target, stuck_line=1) as job:
        job.send_signal(stop)
        log = job.communicate(timeout=100)[1]
    assert job.returncode == status, log
    # SIGTERM may come between the last row's write and its count.
    assert re.search(r"\. 2[89] of 30 rows are saved; run the same command again to resume\.\n$", log), log
    run(tiny, source, target)
    assert answered == [1]
    assert answers(target) == expected_answers(tiny, lines)
    assert sorted(os.listdir(tmp_path)) == ["in", "out", "out.job"]


def test_a_running_job_is_left_alone_and_a_killed_one_resumes(tiny, tmp_path, answered):
    source, target = write_lines(tmp_path / "in", lines := requests(30)), tmp_path / "out"
    with stuck_job(tiny, source, target, stuck_line=4):
        wait_until(lambda: count_rows(target) == 3)
        with pytest.raises(ConfigError, match="still running"):
            run(tiny, source, target)
    kept = target.read_bytes()
    run(tiny, source, target)
    assert answered == [4]
    assert target.read_bytes().startswith(kept)
    assert answers(target) == expected_answers(tiny, lines)


def save(path, lines, identity=IDENTITY):
    """One run, which finishes those of `lines` that have no row yet, in that order. Returns all that had none."""
    with open_output(path, identity, iter(ENTRIES)) as output:
        unanswered = {entry.line: entry for entry in output.unanswered()}
        for line in lines:
            if line in unanswered:
                output.save(invalid_entry_row(output.job_id, unanswered[line]))
    return list(unanswered)


LINES = [entry.line for entry in ENTRIES]


@given(st.permutations(LINES), st.lists(st.integers(0, 7)).map(sorted), st.sampled_from([0, 2**20]), st.integers(0, 60))
def test_rows_that_finish_in_any_order_are_made_once_and_end_in_the_inputs_order(
    tmp_path_factory, order, stops, garbage_bytes, torn_bytes
):
    path = tmp_path_factory.mktemp("order") / "out"
    pending_path, done = path.with_name("out.job.pending"), 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pending, "MIN_GARBAGE_BYTES", garbage_bytes)
        patch.setattr(os, "fsync", lambda _: None)  # it would take most of the time
        for stop in [*stops, len(order)]:
            assert save(path, order[:stop]) == sorted(order[done:])
            done = stop
            if pending_path.exists():  # as if a kill had come while one more row was written
                data = pending_path.read_bytes()
                pending_path.write_bytes(data + data[:torn_bytes])
    assert [row["error"]["line"] for row in read_rows(path)] == LINES
    assert sorted(os.listdir(path.parent)) == ["out", "out.job"]


def test_the_pending_file_does_not_grow_with_the_rows_that_have_passed_through_it(tmp_path, monkeypatch):
    monkeypatch.setattr(pending, "MIN_GARBAGE_BYTES", 2000)
    with open_output(tmp_path / "out", IDENTITY, (Entry(line) for line in range(1, 101))) as output:
        entries = list(output.unanswered())
        output.save(invalid_entry_row(output.job_id, entries[-1]))  # so that the file is never empty
        for earlier, later in zip(entries[:-2:2], entries[1:-1:2], strict=True):
            output.save(invalid_entry_row(output.job_id, later))
            output.save(invalid_entry_row(output.job_id, earlier))
            assert (tmp_path / "out.job.pending").stat().st_size < 3000
        output.save(invalid_entry_row(output.job_id, entries[-2]))
    assert [row["error"]["line"] for row in read_rows(tmp_path / "out")] == list(range(1, 101))


def test_a_damaged_pending_row_is_run_again_and_the_others_are_not(tmp_path):
    save(tmp_path / "out", [2, 5, 10])
    first, second, third = (tmp_path / "out.job.pending").read_bytes().splitlines(True)
    (tmp_path / "out.job.pending").write_bytes(first + second[:40] + b"\0" * 9 + b"\n" + third)
    assert save(tmp_path / "out", LINES) == [1, 5, 11, 12, 20]


@pytest.mark.parametrize("kept", [1, 9, 40, -1])
def test_a_pending_file_that_was_cut_in_its_first_row_takes_further_rows_and_resumes(tmp_path, kept):
    save(path := tmp_path / "out", [1, 5])
    pending = tmp_path / "out.job.pending"
    pending.write_bytes(pending.read_bytes()[:kept])
    save(path, [10, 11])
    assert save(path, LINES) == [2, 5, 12, 20]


def test_pending_rows_protect_an_empty_output_until_it_is_deleted(tmp_path):
    save(path := tmp_path / "out", [2, 5])
    with pytest.raises(ConfigError, match="belongs to a job with another model"):
        save(path, [], IDENTITY._replace(model_fingerprint="commit:1"))
    assert save(path, []) == [1, 10, 11, 12, 20]
    path.unlink()
    assert save(path, []) == LINES


def test_a_file_that_has_the_pending_files_name_is_left_alone(tmp_path):
    (tmp_path / "out.job.pending").write_text("my notes")
    with pytest.raises(ConfigError, match=r"out\.job\.pending is in the way"):
        save(tmp_path / "out", LINES)
    assert (tmp_path / "out.job.pending").read_text() == "my notes"


def test_progress_never_counts_a_row_that_a_kill_would_lose(tmp_path, monkeypatch, caplog):
    """At each line of progress, a copy of the files is resumed."""
    (tmp_path / "job").mkdir()
    resumable, others_done = [], asyncio.Event()

    class Engine:
        capacity = 2

        async def answer(self, entry):
            await (others_done.wait() if entry.line == 1 else asyncio.sleep(0))
            return invalid_entry_row(output.job_id, entry)

    def on_log(record):
        copy = shutil.copytree(tmp_path / "job", tmp_path / str(len(resumable)))
        resumable.append((int(re.search(r"(\d)/7", record.getMessage())[1]), 7 - len(save(copy / "out", []))))
        if resumable[-1][0] == 6:
            others_done.set()

    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    monkeypatch.setattr(progress.log, "filters", [on_log])
    with (
        caplog.at_level(logging.INFO, "vattn"),
        open_output(tmp_path / "job/out", IDENTITY, iter(ENTRIES)) as output,
        contextlib.closing(progress.Progress(7, 0)) as shown,
    ):
        asyncio.run(Dispatcher([Engine()], output, shown).run(output.unanswered()))
    assert sorted(set(resumable)) == [(count, count) for count in range(1, 8)]


def stop_at_line_10(monkeypatch, change, then_fail):
    answer = Answerer.answer

    def answer_or_stop(self, entry):
        if entry.line == 10:
            change()
            if then_fail:
                self.close()
        return answer(self, entry)

    monkeypatch.setattr(Answerer, "answer", answer_or_stop)


@pytest.mark.parametrize("how", ["appended", "replaced"])
def test_both_remedies_that_the_message_gives_for_a_changed_input_work(tiny, tmp_path, monkeypatch, how):
    """A file that is replaced does not stop the job, which still reads the old one. So there the engine fails."""
    source, target, lines = tmp_path / "in", tmp_path / "out", requests(21)

    def change():
        if how == "replaced":
            source.unlink()
        write_lines(source, lines)

    write_lines(source, lines[:20])
    with monkeypatch.context() as patch:
        stop_at_line_10(patch, change, then_fail=how == "replaced")
        advice = "To resume, restore that content and run the same command again. .* choose another --output-file"
        with pytest.raises(EngineError, match=advice):
            run(tiny, source, target, max_num_seqs=1)
    with pytest.raises(ConfigError, match="before it was changed"):
        run(tiny, source, target)
    run(tiny, source, tmp_path / "other")
    assert answers(tmp_path / "other") == (expected := expected_answers(tiny, lines))
    kept = target.read_bytes()
    run(tiny, write_lines(source, lines[:20]), target)
    assert answers(target) == expected[:20]
    assert kept
    assert target.read_bytes().startswith(kept)


def test_an_input_that_was_only_touched_resumes_with_the_same_command(tiny, tmp_path, monkeypatch):
    source, target = write_lines(tmp_path / "in", requests(20)), tmp_path / "out"
    with monkeypatch.context() as patch:
        stop_at_line_10(patch, lambda: os.utime(source, (0, 0)), then_fail=False)
        with pytest.raises(EngineError, match=r"rows are saved; run the same command again to resume\.$"):
            run(tiny, source, target, max_num_seqs=1)
    run(tiny, source, target)
    assert count_rows(target) == 20


def test_a_job_that_finishes_although_its_input_was_replaced_says_so(tiny, tmp_path, monkeypatch, caplog):
    source = write_lines(tmp_path / "in", requests(12))
    stop_at_line_10(monkeypatch, lambda: write_lines(tmp_path / "new", requests(1)).replace(source), then_fail=False)
    run(tiny, source, tmp_path / "out")
    assert count_rows(tmp_path / "out") == 12
    assert "The rows answer its earlier content" in caplog.text


def test_a_deleted_output_is_not_called_saved(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(output_module, "SYNC_SECONDS", 0)
    stop_at_line_10(monkeypatch, (tmp_path / "out").unlink, then_fail=False)
    with pytest.raises(EngineError, match=r"was deleted or replaced while the job wrote it, so its rows are lost\.$"):
        run(tiny, write_lines(tmp_path / "in", requests(12)), tmp_path / "out")
