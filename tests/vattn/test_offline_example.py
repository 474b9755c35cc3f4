import runpy
import sys
from pathlib import Path

from tests.support import SMOLLM2


def test_the_offline_example_answers_its_questions(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["offline.py", SMOLLM2])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/offline.py"))
    lines = capsys.readouterr().out.splitlines()
    assert [word in line for word, line in zip(["Paris", "four", "Rome", "Tokyo"], lines, strict=True)] == [True] * 4
