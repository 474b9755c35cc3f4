"""The input file as numbered lines, however it was saved, without holding it in memory."""

import codecs
import contextlib
import hashlib
import io
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from vattn.runtime.errors import ConfigError, EngineError

MAX_LINE = 64 * 2**20  # characters
PADDING = " \t\n\ufeff\x1a\u00a0\u200b"  # joined files have a BOM in the middle, and DOS ends a file with Ctrl-Z
UNDECODABLE = "\udcff"  # no valid file decodes to a lone surrogate

codecs.register_error("vattn.mark", lambda error: (UNDECODABLE, error.end))


class Line(NamedTuple):
    number: int  # as an editor counts
    text: str
    fault: str | None = None  # why it could not be read


class Input:
    """Iterating gives the lines that are not blank, each time from the start."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self.path, self._file = path, file
        self._version = self._current_version()
        self._encoding = json.detect_encoding(file.read(4))
        file.seek(0)
        self.sha256 = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
        self.count = sum(1 for _ in self)

    def __iter__(self) -> Iterator[Line]:
        try:
            with open(self._file.fileno(), encoding=self._encoding, errors="vattn.mark", closefd=False) as text:
                text.seek(0)
                for line in self._lines(text):
                    self._check_unchanged()
                    yield line
            self._check_unchanged()
        except OSError as error:
            raise EngineError(f"Cannot read {self.path}: {error.strerror}.") from error

    def _lines(self, file: io.TextIOBase) -> Iterator[Line]:
        number = 0
        while text := file.readline(MAX_LINE + 1):
            number += 1
            if len(text) > MAX_LINE and not text.endswith("\n"):
                while text and not text.endswith("\n"):
                    text = file.readline(2**20)
                yield Line(number, "", f"It is longer than {MAX_LINE:,} characters.")
            elif (column := text.find(UNDECODABLE) + 1) > 0:
                encoding = self._encoding.removesuffix("-sig").upper()
                yield Line(
                    number, text.strip(PADDING), f"It is not valid {encoding} at column {column}. Save it as UTF-8."
                )
            elif text := text.strip(PADDING):
                yield Line(number, text)

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _check_unchanged(self) -> None:
        if self._current_version() != self._version:
            raise EngineError(f"{self.path} was changed while the job read it.")


@contextlib.contextmanager
def open_input(path: Path) -> Iterator[Input]:
    with contextlib.ExitStack() as stack:
        try:
            file: IO[bytes] = stack.enter_context(path.open("rb"))
            if not file.seekable():  # a pipe, which cannot be read twice
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
                file.flush()
                file.seek(0)
            lines = Input(path, file)
        except OSError as error:
            raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
        yield lines
