"""Reading traces, and when their requests are sent."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vattn import ConfigError
from vattn.bench import traces
from vattn.bench.arrivals import Arrival, Prompts, rows_that_fit, schedule
from vattn.bench.traces import Row

AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.2500000,374,44\n2023-11-16 18:15:50.7500000,96,9"
TIMED = [Row(374, 44, 0), Row(96, 9, 4.5)]


def read(tmp_path, text, **how):
    (tmp_path / "trace").write_text(text, **how)
    return traces.read(tmp_path / "trace")


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        (AZURE, TIMED),
        ("A title\n\n" + AZURE.replace(",", "; ").replace("374", '"374,0"') + "\n;;\n", TIMED),
        ("Output tokens\tPrompt tokens\ttimestamp\n9\t96\t14.5\n44\t374\t10", TIMED),
        ("num_prefill_tokens,num_decode_tokens,pd_ratio\n71989,386,186.5", [Row(71989, 386)]),
        (
            '{"timestamp": 500, "input_length": 600, "output_length": 6, "hash_ids": [0, 1]}\n\n'
            '{"timestamp": 2000, "input_length": 5, "output_length": 4, "hash_ids": [0]}',
            [Row(600, 6, 0, (0, 1)), Row(5, 4, 1.5, (0,))],
        ),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_trace_reads_as_published_and_as_spreadsheets_save_it(tmp_path, text, rows, encoding):
    assert read(tmp_path, text, encoding=encoding, newline="\r\n") == rows


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,b\n1,2", "holds no requests. A trace is CSV or JSON Lines, with a column"),
        (AZURE.replace("374", "1.000"), "line 2, has the length '1.000'"),
        (AZURE.replace("374", "1,374"), "line 2, is not valid CSV: has more cells"),
        (AZURE.replace("96,9", "96,0"), "line 3, has the length '0'"),
        (AZURE.replace("2023-11-16", "01/02/2023"), "line 2, has the timestamp '01/02/2023"),
        (AZURE + "\n,5,5", "line 4, needs a timestamp"),
        ('{"input_length": 5}', "line 1, needs a column"),
        ('{"input_length": 5, "output_length": 5, "timestamp": "soon"}', "line 1, has the timestamp 'soon'"),
        ('{"input_length": 5, "output_length": 5, "hash_ids": "1"}', "line 1, has hash_ids"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line(tmp_path, text, cause):
    with pytest.raises(ConfigError, match=cause):
        read(tmp_path, text)


@given(st.lists(st.floats(0, 100).map(lambda gap: round(gap, 3)), max_size=8), st.floats(0.1, 20), st.booleans())
def test_any_trace_is_sent_in_order_at_the_rate_and_alike_every_time(gaps, rate, poisson):
    rows = [Row(nth + 1, 1, sum(gaps[:nth])) for nth in range(len(gaps) + 1)]
    arrivals = schedule(rows, rate, 10, poisson)
    times = [arrival.time for arrival in arrivals]
    assert [arrival.row for arrival in arrivals] == (rows * 200)[: round(rate * 10)]
    assert times == sorted(times)
    assert 0 == times[0] <= times[-1] <= len(times) / rate + 1e-6
    assert arrivals == schedule(rows, rate, 10, poisson)


def test_a_trace_keeps_its_rhythm_at_another_rate_and_its_times_without_one():
    rows = [Row(1, 1, time) for time in (0, 1, 4, 6)]
    assert [arrival.time for arrival in schedule(rows, 1, 3, False)] == [0, 0.5, 2]
    assert [arrival.time for arrival in schedule(rows, None, 5, False)] == [0, 1, 4]
    assert rows_that_fit([Row(9, 2, 0), Row(8, 2, 3), Row(1, 1, 4)], 10) == [Row(8, 2, 0), Row(1, 1, 1)]


def test_poisson_gaps_spread_as_widely_as_they_are_long():
    times = [arrival.time for arrival in schedule([Row(1, 1)], 100, 50, False)]
    short = sum(later - time < 0.01 for time, later in pairwise(times))
    assert short / len(times) == pytest.approx(0.632, abs=0.02)


def test_prompts_share_the_traces_blocks_and_nothing_with_another_run():
    prompts, first, second = Prompts(32000), Row(1100, 1, 0, (7, 8)), Row(600, 1, 0, (7, 9))
    a, b, later = (prompts.make(Arrival(0, row, lap)) for row, lap in ((first, 0), (second, 0), (first, 1)))
    assert (len(a), len(b), a[:512]) == (1100, 600, b[:512])
    assert a[512:520] != b[512:520]
    assert later[:8] != a[:8] != Prompts(32000).make(Arrival(0, first, 0))[:8]
