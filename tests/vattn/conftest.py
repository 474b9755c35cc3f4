import io
import logging
import sys

import pytest

from vattn.cli.main import main


@pytest.fixture
def vattn(monkeypatch, capsys):
    """Runs a command in this process, and returns its exit status, output and errors."""

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["vattn", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "utf-8"))
        monkeypatch.setattr(logging.getLogger("vattn"), "handlers", [])
        monkeypatch.setenv("TRANSFORMERS_VERBOSITY", "error")
        capsys.readouterr()
        with pytest.raises(SystemExit) as end:
            main()
        logging.getLogger("vattn").setLevel(logging.NOTSET)
        return end.value.code, *capsys.readouterr()

    return run
