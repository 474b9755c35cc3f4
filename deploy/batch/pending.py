"""Keeps finished rows on the disk while they wait for an earlier line, so that stopping the job does not lose them.

The file is a stored format, which docs/batch.md defines: output rows, in the order in which they were finished.
"""

import contextlib
import io
import os
from pathlib import Path

from vattn.deploy.batch.rows import Row, could_start_row, read_row
from vattn.runtime.errors import ConfigError

# Rows that have moved to the output stay in the file as garbage. It is rewritten once they take more than this, and
# more than the rows that still wait, so that each row is copied about once at most.
MIN_GARBAGE_BYTES = 16 * 2**20


class PendingRows:
    """The waiting rows by their input line. Only their places in the file are held in memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: io.FileIO | None = None  # it is created for the first row that has to wait
        self._spans: dict[int, tuple[int, int]] = {}  # each row's offset and length
        self._file_bytes = self._row_bytes = 0

    def __len__(self) -> int:
        return len(self._spans)

    def __contains__(self, line: int) -> bool:
        return line in self._spans

    def check_is_ours(self) -> None:
        """Refuse to go on if the path holds a file that no batch job wrote."""
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            if not could_start_row(file.read(100)):
                raise ConfigError(f"{self.path} is in the way: no batch job wrote it. Choose another --output-file.")

    def load(self, job_id: str, after_line: int) -> None:
        """Find this job's rows for the lines after `after_line`. A damaged row is skipped, so its line runs again."""
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            for data in file:
                if not data.endswith(b"\n"):  # An earlier run was stopped in mid-row. `_open` cuts this off.
                    break
                if (row := read_row(data, job_id)) and row.line > after_line and row.line not in self._spans:
                    self._spans[row.line] = self._file_bytes, len(data)
                    self._row_bytes += len(data)
                self._file_bytes += len(data)

    def add(self, row: Row) -> None:
        file = self._open()
        write_all(file, row.data)
        self._spans[row.line] = self._file_bytes, len(row.data)
        self._file_bytes += len(row.data)
        self._row_bytes += len(row.data)

    def read(self, line: int) -> bytes:
        offset, length = self._spans[line]
        return os.pread(self._open().fileno(), length, offset)

    def forget(self, line: int) -> None:
        self._row_bytes -= self._spans.pop(line)[1]

    @property
    def is_mostly_garbage(self) -> bool:
        return self._file_bytes - self._row_bytes > max(self._row_bytes, MIN_GARBAGE_BYTES)

    def compact(self) -> None:
        """Replace the file with one that has only the waiting rows. The output must be synced first."""
        spans, offset = {}, 0
        try:
            with self._new_path.open("wb") as file:
                for line in self._spans:
                    spans[line] = offset, file.write(self.read(line))
                    offset += spans[line][1]
                file.flush()
                os.fsync(file.fileno())
            self.close()
            self._new_path.replace(self.path)
        finally:
            self._new_path.unlink(missing_ok=True)
        self._spans, self._file_bytes = spans, offset

    def sync(self) -> None:
        if self._file:
            os.fsync(self._file.fileno())

    def delete(self) -> None:
        self.close()
        self.path.unlink(missing_ok=True)
        self._new_path.unlink(missing_ok=True)  # a kill during `compact` leaves it
        self._spans, self._file_bytes, self._row_bytes = {}, 0, 0

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    @property
    def _new_path(self) -> Path:
        return self.path.with_name(self.path.name + ".new")

    def _open(self) -> io.FileIO:
        if not self._file:
            self._file = self.path.open("a+b", buffering=0)
            self._file.truncate(self._file_bytes)
        return self._file


def write_all(file: io.FileIO, data: bytes) -> None:
    """An unbuffered file may take only part of the data in one call."""
    written = 0
    while written < len(data):
        written += file.write(data[written:])
