"""Saves a job's rows, and finds those that an earlier run saved.

The output file is in the input's order and is only ever appended to, so it is its own record of progress. A row that
is finished before an earlier one is saved among the pending rows (pending.py), and moves to the output in its turn.
"""

import contextlib
import fcntl
import io
import logging
import os
import stat
import time
import uuid
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from vattn.deploy.batch.entries import Entry
from vattn.deploy.batch.identity import Identity, load_state, save_state
from vattn.deploy.batch.pending import PendingRows, write_all
from vattn.deploy.batch.rows import Row, could_start_row, read_row
from vattn.runtime.errors import ConfigError, EngineError

log = logging.getLogger(__name__)

SYNC_SECONDS = 5.0
HOW_TO_START_OVER = "Choose another --output-file, or delete this one to start again."


class OutputLostError(EngineError):
    """The output file is gone, so the job cannot be resumed."""


class Output:
    """Saves the rows of `entries`, in whatever order they are finished."""

    def __init__(self, path: Path, file: io.FileIO, is_new: bool, identity: Identity, entries: Iterator[Entry]) -> None:
        self.path, self._file, self._entries = path, file, entries
        self.rows = self.failed = self._size = 0  # these count only what is in the output file
        self.first_error: str | None = None
        self._pending = PendingRows(path.with_name(path.name + ".job.pending"))
        self._unwritten_lines: deque[int] = deque()  # read from `entries`, and with no row in the output file yet
        self._synced_at = time.monotonic()

        state_file = path.with_name(path.name + ".job")
        state, is_empty = load_state(state_file), not os.fstat(file.fileno()).st_size
        self._pending.check_is_ours()
        if state is None and not is_empty:
            raise ConfigError(
                f"{path} is not empty, and there is no {state_file.name} to resume it by. Nothing was changed. "
                + HOW_TO_START_OVER
            )
        # An empty output may have pending rows behind a slow first line. A deleted output means "start again".
        if state and is_empty and not is_new:
            self._pending.load(state[0], after_line=0)
        if state is None or (is_empty and not self._pending):
            self.job_id = uuid.uuid4().hex[:16]
            with self._writing(state_file):
                self._pending.delete()
                save_state(state_file, self.job_id, identity)
            return
        self.job_id, earlier = state
        if difference := earlier.difference(identity):
            raise ConfigError(
                f"{path} belongs to a job with {difference}, and resumes only with that. Nothing was changed. "
                + HOW_TO_START_OVER
            )
        if not is_empty:
            self._pending.load(self.job_id, after_line=self._skip_written_entries())

    @property
    def pending_rows(self) -> int:
        return len(self._pending)

    @property
    def saved_rows(self) -> int:
        return self.rows + self.pending_rows

    def unanswered(self) -> Iterator[Entry]:
        """Yield the entries that have no saved row yet. `save` takes the rows of these."""
        for entry in self._entries:
            self._unwritten_lines.append(entry.line)
            if entry.line in self._pending:
                self._move_pending_rows()
            else:
                yield entry

    def save(self, row: Row) -> None:
        """Once this returns, the row outlives the process, however that ends."""
        if row.line == self._unwritten_lines[0]:
            self._append(row)
            self._move_pending_rows()
        else:
            with self._writing(self._pending.path):
                self._pending.add(row)

    def sync_if_due(self) -> None:
        if time.monotonic() - self._synced_at > SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        """Make the saved rows outlive the machine too."""
        with self._writing(self.path):
            os.fsync(self._file.fileno())
            self._pending.sync()
        self._synced_at = time.monotonic()
        if not os.fstat(self._file.fileno()).st_nlink:
            raise OutputLostError(f"{self.path} was deleted or replaced while the job wrote it, so its rows are lost.")

    def close(self) -> None:
        with contextlib.closing(self._pending):
            self.sync()
            if not self._pending:
                with self._writing(self._pending.path):
                    self._pending.delete()

    def _append(self, row: Row) -> None:
        with self._writing(self.path):
            try:
                write_all(self._file, row.data)
            except OSError:
                with contextlib.suppress(OSError):  # if this fails too, the next run drops the half row
                    self._file.truncate(self._size)
                raise
        self._unwritten_lines.popleft()
        self._count(row)

    def _move_pending_rows(self) -> None:
        """Append the pending rows whose turn has come to the output file."""
        with self._writing(self._pending.path):
            while self._unwritten_lines and (line := self._unwritten_lines[0]) in self._pending:
                row = read_row(self._pending.read(line), self.job_id)
                if row is None or row.line != line:
                    raise EngineError(f"{self._pending.path} was changed while the job wrote it.")
                self._append(row)
                self._pending.forget(line)
            if self._pending.is_mostly_garbage:
                self.sync()
                self._pending.compact()

    def _count(self, row: Row) -> None:
        self._size += len(row.data)
        self.rows += 1
        self.failed += row.error is not None
        self.first_error = self.first_error or row.error

    def _skip_written_entries(self) -> int:
        """Check the output file's rows against the first entries, and return the input line of the last of them."""
        last_line = 0
        with open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            for data in file:
                if not data.endswith(b"\n") and could_start_row(data, self.job_id):
                    self._file.truncate(self._size)  # the earlier run was stopped in mid-row
                    break
                entry, row = next(self._entries, None), read_row(data, self.job_id)
                if entry is None or row is None or row.line != entry.line:
                    raise ConfigError(
                        f"Line {self.rows + 1} of {self.path} is not the row that this job wrote there. Nothing was "
                        "changed. Delete the lines from that one on to resume, or choose another --output-file."
                    )
                self._count(row)
                last_line = row.line
        return last_line

    @contextlib.contextmanager
    def _writing(self, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise EngineError(f"Cannot write {error.filename or path}: {error.strerror}.") from error


def check_output_path(path: Path, input_path: Path) -> None:
    """Refuse a path at which the output would do harm or be lost."""
    if "/runtime_resources/working_dir_files/" in os.path.realpath(path):
        raise ConfigError(
            f"{path} would land in Ray's temporary copy of the working directory, which Ray deletes. "
            "Give --output-file an absolute path on storage that lasts."
        )
    with contextlib.suppress(OSError):  # the output does not exist yet
        if path.samefile(input_path):
            raise ConfigError(f"{path} is the input. Choose another --output-file.")
    with contextlib.suppress(OSError):
        if not stat.S_ISREG(path.stat().st_mode) or path.parent in (Path("/dev"), Path("/dev/fd")):
            raise ConfigError(f"--output-file must be a plain file, so that the job can resume; {path} is not one.")


@contextlib.contextmanager
def open_output(path: Path, identity: Identity, entries: Iterator[Entry]) -> Iterator[Output]:
    """Start the job that `identity` describes, or resume it if `path` has its rows."""
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            is_new = not path.exists()
            file = stack.enter_context(path.open("a+b", buffering=0))
            _lock(path, file)
            output = Output(path, file, is_new, identity, entries)
        except OSError as error:
            raise ConfigError(f"Cannot write {path}: {error.strerror}.") from error
        with contextlib.closing(output):
            yield output


def _lock(path: Path, file: io.FileIO) -> None:
    """Keep other jobs away from the output. The lock ends with the process, however that ends."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ConfigError(f"A job that is still running writes {path}. Nothing was changed.") from None
    except OSError as error:
        log.warning("%s cannot be locked (%s), so see that no other job writes it.", path, error.strerror)
