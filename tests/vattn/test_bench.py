"""`vattn bench` and its workloads."""

import hashlib
import json

import pytest

from vattn import ConfigError
from vattn.bench import workloads

LINE = '{"prompt_token_ids": [5, 6], "max_tokens": 3}'
DIGESTS = {
    "single": "d19ce4916b50fb7f",
    "decode": "29f6338d75bb2fa2",
    "chat": "eb641d5d60887187",
    "summarize": "d9c21686701cf01a",
    "long": "9f97f83548a5a2ef",
    "shared_prefix": "127964aff0d868f8",
}


def write(path, *requests):
    path.write_text("".join(json.dumps({"prompt_token_ids": p, "max_tokens": n}) + "\n" for p, n in requests))
    return path


@pytest.mark.parametrize("name", workloads.NAMES)
def test_the_built_in_workloads_stay_those_of_the_published_figures(tmp_path, name):
    data = write(tmp_path / name, *workloads.built_in(name, 128256)).read_bytes()
    assert hashlib.sha256(data).hexdigest()[:16] == DIGESTS[name]


def test_each_file_gets_a_line_and_starts_from_an_empty_cache(vattn, tiny, tmp_path):
    prompt = list(range(100))
    files = write(tmp_path / "a.jsonl", (prompt, 9)), write(tmp_path / "b.jsonl", (prompt, 4), ([7], 2))
    status, out, _ = vattn("bench", tiny, "--device", "cpu", "--load-format", "dummy", "--requests", *files)
    a, b = map(json.loads, out.splitlines())
    assert (status, a["workload"], a["steps"], b["workload"], b["steps"], b["cached_tokens"]) == (0, "a", 9, "b", 4, 0)
    assert a["tokens_per_second"] / a["output_tokens_per_second"] == pytest.approx(109 / 9, rel=0.1)
    assert a["peak_mapped_bytes"] >= 108 * 512
    assert 0 < a["mean_unused_share"] < 1
    assert a["mapping_wait_seconds"] <= a["seconds"]


def test_a_workload_that_does_not_fit_is_reported_after_the_others_ran(vattn, tiny, tmp_path):
    fits = write(tmp_path / "fits.jsonl", ([5], 2))
    flags = ["--device", "cpu", "--max-model-len", "32"]
    status, out, err = vattn("bench", tiny, *flags, "--workload", "single", "--requests", fits)
    assert (status, json.loads(out)["workload"]) == (2, "fits")
    assert "single did not run. This model's maximum context length is 32" in err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_may_have_a_bom_and_blank_lines(tmp_path, encoding):
    (tmp_path / "w").write_text(f"{LINE}\n\n{LINE}", encoding, newline="\r\n")
    assert workloads.read(tmp_path / "w") == [([5, 6], 3)] * 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\n", "holds no requests"),
        (f"{LINE}\n{LINE[:-1]}", "line 2, is not valid JSON"),
        ("[1]", "line 1, needs prompt_token_ids"),
        (LINE.replace("5, 6", ""), "line 1, needs prompt_token_ids"),
        (LINE.replace("6", '"6"'), "line 1, needs prompt_token_ids"),
        (LINE.replace("3", "0"), "line 1, needs max_tokens"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, text, cause):
    (tmp_path / "w").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        workloads.read(tmp_path / "w")
