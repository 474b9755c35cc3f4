import subprocess
import sys

from benchmarks import architectures
from vattn.workers.layers import rope


def test_the_sweep_counts_each_model_under_its_verdict():
    command = [sys.executable, "-m", "benchmarks.architectures", "gemma3_text", "gpt2", "doge"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    counts = ["1 refused: doge", "1 right, as a family: gemma3_text", "1 right, on the fallback: gpt2"]
    assert [line.strip() for line in output.splitlines()[-3:]] == counts


def test_it_finds_a_mistake_that_begins_only_in_decoding(tmp_path, monkeypatch):
    table, longest = rope._table, max(architectures.PROMPT_LENGTHS)
    monkeypatch.setattr(rope, "_table", lambda *given: table(*given)[[min(n, longest) for n in range(given[2])]])
    assert architectures.try_model("llama", tmp_path).verdict == "wrong"
