import io
import logging
import sys

import pytest

from tests.runtime.api.http.serving import in_thread
from vattn import LLM
from vattn.cli.main import main


@pytest.fixture(scope="module")
def tiny_site(tiny):
    """An engine with no tokenizer, and its HTTP server."""
    with LLM(tiny, device="cpu", skip_tokenizer_init=True, kv_cache_memory="16MiB") as llm, in_thread(llm) as site:
        yield llm, site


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
