import codecs
import json
import os
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.deploy.batch.support import write_lines
from vattn import EngineError
from vattn.deploy.batch import reading
from vattn.deploy.batch.entries import CHAT, COMPLETIONS, parse, read_entries
from vattn.deploy.batch.reading import Line, open_input
from vattn.deploy.batch.rows import invalid_entry_row

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
MESSAGES = [{"role": "user", "content": "Hi"}]
KEYS = st.sampled_from(["custom_id", "method", "url", "body", "prompt", "messages"]) | st.text(max_size=3)
ANY_TEXT = st.text(st.characters(), max_size=4)  # lone surrogates too
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | ANY_TEXT | st.sampled_from([CHAT, "POST"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("reading") / "in.jsonl"


def entries_of(path, data):
    path.write_bytes(data)
    with open_input(path) as lines:
        entries = list(read_entries(lines))
        assert len(entries) == lines.count
    return entries


@given(
    st.lists(st.none() | st.text() | st.just("a\u2028b\x85c\x0cd\ufeff"), max_size=6),
    st.sampled_from(ENCODINGS),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["", " \t"]),
    st.booleans(),
)
def test_a_file_reads_alike_however_it_was_saved(path, prompts, encoding, newline, blank, last_newline):
    prompts = [*prompts, "né 日本 🙂"]
    lines = [blank if prompt is None else json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in prompts]
    entries = entries_of(path, (newline.join(lines) + newline * last_newline).encode(encoding))
    wanted = [(number, {"prompt": prompt}) for number, prompt in enumerate(prompts, 1) if prompt is not None]
    assert [(entry.line, json.loads(entry.body)) for entry in entries] == wanted


def test_files_that_were_joined_keep_their_first_lines(path):
    one = codecs.BOM_UTF8 + b'{"prompt": "a"}\r\n'
    assert [entry.fault for entry in entries_of(path, one + one + b"\x1a")] == [None, None]


def test_bytes_of_another_encoding_fail_their_line_and_are_not_guessed(path):
    bad, good = entries_of(path, '{"custom_id": "a", "prompt": "né"}\n{"prompt": "b"}'.encode("cp1252"))
    assert (bad.custom_id, bad.fault) == ("a", "It is not valid UTF-8 at column 32. Save it as UTF-8.")
    assert good.fault is None


def test_utf16_that_was_cut_inside_a_character_loses_only_its_last_line(path):
    good, bad = entries_of(path, '{"prompt": "a"}\n{"prompt": "b"}'.encode("utf-16")[:-1])
    assert good.fault is None
    assert "not valid UTF-16" in bad.fault


def test_a_line_past_the_limit_is_skipped_whole(path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_LINE_LENGTH", 15)
    entries = entries_of(path, b'{"prompt": "a"}\n{"prompt": "ab"}\n' + b"x" * 3_000_000 + b'\n{"prompt": "c"}')
    too_long = "It is longer than 15 characters."
    assert [(entry.line, entry.fault) for entry in entries] == [(1, None), (2, too_long), (3, too_long), (4, None)]


@given(st.lists(st.binary(max_size=20) | JSON.map(lambda value: json.dumps(value).encode()), max_size=6))
def test_any_line_is_a_request_or_has_a_row_that_says_why_not(path, lines):
    entries = entries_of(path, b"\n".join([b'{"prompt": "a"}', *lines, b'{"prompt": "z"}']))
    assert json.loads(entries[-1].body) == {"prompt": "z"}
    for entry in entries:
        if entry.fault:
            row = json.loads(invalid_entry_row("job", entry).data)
            assert (row["custom_id"], row["error"]["line"]) == (entry.custom_id, entry.line)
        else:
            assert entry.url in (CHAT, COMPLETIONS)
            assert isinstance(json.loads(entry.body), dict)


@pytest.mark.parametrize(
    ("fields", "custom_id", "url", "body"),
    [
        ({"custom_id": "a", "method": "POST", "url": CHAT, "body": {"n": 2}}, "a", CHAT, {"n": 2}),
        ({"custom_id": 0, "url": "/chat/completions", "body": {"n": 2}}, 0, CHAT, {"n": 2}),
        ({"body": {"prompt": "a"}}, "line-7", COMPLETIONS, {"prompt": "a"}),
        ({"messages": MESSAGES, "prompt": None, "url": None}, "line-7", CHAT, {"messages": MESSAGES}),
        ({"custom_id": "", "prompt": "a", "max_tokens": None}, "", COMPLETIONS, {"prompt": "a", "max_tokens": None}),
    ],
)
def test_the_forms_of_a_line(fields, custom_id, url, body):
    entry = parse(Line(7, json.dumps(fields)))
    assert (entry.custom_id, entry.url, json.loads(entry.body), entry.fault) == (custom_id, url, body, None)


def test_whole_numbers_with_a_point_are_whole():
    entry = parse(Line(1, '{"custom_id": 3.0, "prompt": "1.0", "max_tokens": 12.0, "top_p": 0.5}'))
    assert (repr(entry.custom_id), entry.body) == ("3", '{"prompt": "1.0", "max_tokens": 12, "top_p": 0.5}')


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"prompt": "a', "not valid JSON: Unterminated string starting at column 12"),
        ('{"prompt": "a"}{"prompt": "b"}', "Extra data at column 16"),
        ('["a"]', "one JSON object"),
        ('{"text": "a"}', "either prompt or messages; it has ['text']"),
        ('{"prompt": "a", "messages": []}', "either prompt or messages"),
        ('{"custom_id": true, "prompt": "a"}', "custom_id must be"),
        ('{"url": "/v1/moderations", "body": {"input": "a"}}', "url must be"),
        ('{"method": "GET", "body": {"prompt": "a"}}', "method must be POST"),
        ('{"body": {"prompt": "a"}, "max_tokens": 5}', "'max_tokens' cannot stand beside body"),
        ('{"body": "{}"}', "body must be an object"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        pytest.param('{"seed": ' + "9" * 5000 + "}", "too many digits", id="digits"),
    ],
)
def test_a_bad_line_is_told_why(text, cause):
    assert cause in parse(Line(1, text)).fault


def test_a_large_file_is_read_in_little_memory_and_a_far_repeat_is_found(path):
    write_lines(path, ({"custom_id": f"{nth % 20_000:0300}", "prompt": "a"} for nth in range(20_001)))
    tracemalloc.start()
    try:
        with open_input(path) as lines:
            [repeat] = (entry for entry in read_entries(lines) if entry.fault)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (repeat.line, repeat.code) == (20_001, "duplicate_custom_id")
    assert repeat.fault.endswith("already used on line 1.")
    assert peak < path.stat().st_size / 10


def test_a_pipe_can_be_read_more_than_once():
    reader, writer = os.pipe()
    os.write(writer, b'{"prompt": "a"}\n')
    os.close(writer)
    with open_input(Path(f"/dev/fd/{reader}")) as lines:
        assert list(lines) == list(lines) == [Line(1, '{"prompt": "a"}')]
    os.close(reader)


def test_an_input_that_is_rewritten_meanwhile_stops_the_job(path):
    with open_input(write_lines(path, [{"prompt": "a"}] * 3)) as lines:
        remaining = iter(lines)
        next(remaining)
        write_lines(path, [{"prompt": "other"}])
        with pytest.raises(EngineError, match="was changed while the job read it"):
            next(remaining)
        remaining.close()
