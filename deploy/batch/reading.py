"""Reads the input file as numbered lines, in any Unicode encoding, without holding it in memory."""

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

MAX_LINE_LENGTH = 64 * 2**20  # characters
# What is stripped from both ends of a line. Joined files have a BOM in the middle, and DOS ends a file with Ctrl-Z.
PADDING = " \t\n\ufeff\x1a\u00a0\u200b"
UNDECODABLE = "\udcff"  # marks bytes that could not be decoded; no valid file decodes to a lone surrogate

codecs.register_error("vattn.mark", lambda error: (UNDECODABLE, error.end))


class Line(NamedTuple):
    number: int  # from 1, with blank lines counted, as an editor shows it
    text: str
    fault: str | None = None  # why the line could not be read


class Input:
    """Iterating gives the lines that are not blank, each time from the start."""

    def __init__(self, path: Path, file: IO[bytes], is_copy: bool) -> None:
        self.path, self._file = path, file
        self._version = _version(os.fstat(file.fileno()))
        self._is_copy = is_copy
        self._encoding = json.detect_encoding(file.read(4))
        file.seek(0)
        self.sha256 = _sha256(file)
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

    def has_changed(self) -> bool:
        """Whether the path now has other content than the job began with. An editor may have put a new file there."""
        if self._is_copy:
            return False
        try:
            if _version(self.path.stat()) == self._version:
                return False
            with self.path.open("rb") as file:
                return _sha256(file) != self.sha256
        except OSError:
            return True

    def _lines(self, file: io.TextIOBase) -> Iterator[Line]:
        number = 0
        while text := file.readline(MAX_LINE_LENGTH + 1):
            number += 1
            if len(text) > MAX_LINE_LENGTH and not text.endswith("\n"):
                while text and not text.endswith("\n"):
                    text = file.readline(2**20)
                yield Line(number, "", f"It is longer than {MAX_LINE_LENGTH:,} characters.")
            elif (column := text.find(UNDECODABLE) + 1) > 0:
                encoding = self._encoding.removesuffix("-sig").upper()
                yield Line(
                    number, text.strip(PADDING), f"It is not valid {encoding} at column {column}. Save it as UTF-8."
                )
            elif text := text.strip(PADDING):
                yield Line(number, text)

    def _check_unchanged(self) -> None:
        if _version(os.fstat(self._file.fileno())) != self._version:
            raise EngineError(f"{self.path} was changed while the job read it.")


def _sha256(file: IO[bytes]) -> str:
    return str(hashlib.file_digest(file, "sha256").hexdigest())  # type: ignore[call-overload]


def _version(status: os.stat_result) -> tuple[int, int, int]:
    """What changes when a file is written or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns


@contextlib.contextmanager
def open_input(path: Path) -> Iterator[Input]:
    with contextlib.ExitStack() as stack:
        try:
            file: IO[bytes] = stack.enter_context(path.open("rb"))
            if is_pipe := not file.seekable():  # the input is read several times, so a pipe is copied
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
                file.flush()
                file.seek(0)
            lines = Input(path, file, is_copy=is_pipe)
        except OSError as error:
            raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
        yield lines
