"""The output file. Its rows are in the input's order and only ever appended, so it is its own record of progress."""

import contextlib
import fcntl
import io
import json
import logging
import os
import stat
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from vattn.deploy.batch.entries import Entry
from vattn.deploy.batch.identity import Identity, load_state, save_state
from vattn.deploy.batch.rows import Row, opening, row_id
from vattn.runtime.errors import ConfigError, EngineError

log = logging.getLogger(__name__)

SYNC_SECONDS = 5.0
WAY_OUT = "Nothing was changed. Choose another --output-file, or delete this one to start again."


class Output:
    """Takes the entries that an earlier run has answered from `entries`, and leaves the rest."""

    def __init__(self, path: Path, file: io.FileIO, identity: Identity, entries: Iterator[Entry]) -> None:
        self.path, self._file = path, file
        self.rows = self.failed = self._size = 0
        self.first_error: str | None = None
        self._synced_at = time.monotonic()
        state_file = state_path(path)
        state = load_state(state_file)
        if not os.fstat(file.fileno()).st_size:
            self.job_id = uuid.uuid4().hex[:16]
            with self._writing():
                save_state(state_file, self.job_id, identity)
            return
        if state is None:
            raise ConfigError(f"{path} is not empty, and there is no {state_file.name} to resume it by. {WAY_OUT}")
        self.job_id, earlier = state
        if difference := earlier.difference(identity):
            raise ConfigError(f"{path} belongs to a job with {difference}. {WAY_OUT}")
        self._resume(entries)

    def append(self, row: Row) -> None:
        with self._writing():
            written = 0
            while written < len(row.data):
                written += self._file.write(row.data[written:])
        self._count(row)
        if time.monotonic() - self._synced_at > SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        with self._writing():
            os.fsync(self._file.fileno())
        self._synced_at = time.monotonic()
        if not os.fstat(self._file.fileno()).st_nlink:
            raise EngineError(f"{self.path} was deleted or replaced while the job wrote it.")

    def _count(self, row: Row) -> None:
        self._size += len(row.data)
        self.rows += 1
        self.failed += row.error is not None
        self.first_error = self.first_error or row.error

    def _resume(self, entries: Iterator[Entry]) -> None:
        with open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            for data in file:
                if not data.endswith(b"\n") and self._is_torn(data):
                    self._file.truncate(self._size)
                    return
                entry = next(entries, None)
                row = _as_row(data, row_id(self.job_id, entry.line)) if entry else None
                if row is None:
                    raise ConfigError(
                        f"Line {self.rows + 1} of {self.path} is not the row that this job wrote there. Nothing was "
                        "changed. Delete the lines from that one on to resume, or choose another --output-file."
                    )
                self._count(row)

    def _is_torn(self, data: bytes) -> bool:
        """Whether it is the start of one of this job's rows. A power cut may leave zeros in place of its end."""
        data, start = data.rstrip(b"\0"), opening(self.job_id)
        return data.startswith(start) or start.startswith(data)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            with contextlib.suppress(OSError):  # the next run would drop half a row too
                self._file.truncate(self._size)
            raise EngineError(f"Cannot write {error.filename or self.path}: {error.strerror}.") from error


def _as_row(data: bytes, expected_id: str) -> Row | None:
    try:
        row = json.loads(data)
        if row["id"] == expected_id and data.endswith(b"\n"):
            return Row(data, row["error"] and row["error"]["message"])
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    return None


def state_path(output: Path) -> Path:
    return output.with_name(output.name + ".job")


def check_place(path: Path, input_path: Path) -> None:
    """Refuse a place where the output would do harm or be lost."""
    if "/runtime_resources/working_dir_files/" in os.path.realpath(path):
        raise ConfigError(
            f"{path} would land in Ray's temporary copy of the working directory, which Ray deletes. "
            "Give --output-file an absolute path on storage that lasts."
        )
    with contextlib.suppress(OSError):  # what does not exist is in no danger
        if path.samefile(input_path):
            raise ConfigError(f"{path} is the input. Choose another --output-file.")
    with contextlib.suppress(OSError):
        if not stat.S_ISREG(path.stat().st_mode) or path.parent in (Path("/dev"), Path("/dev/fd")):
            raise ConfigError(f"--output-file must be a plain file, so that the job can resume; {path} is not one.")


@contextlib.contextmanager
def open_output(path: Path, identity: Identity, entries: Iterator[Entry]) -> Iterator[Output]:
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(path.open("a+b", buffering=0))
            _lock(path, file)
            output = Output(path, file, identity, entries)
        except OSError as error:
            raise ConfigError(f"Cannot write {path}: {error.strerror}.") from error
        yield output
        output.sync()


def _lock(path: Path, file: io.FileIO) -> None:
    """The lock ends with the process, however that ends."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ConfigError(f"A job that is still running writes {path}. Nothing was changed.") from None
    except OSError as error:
        log.warning("%s cannot be locked (%s), so see that no other job writes it.", path, error.strerror)
