"""`vattn bench --url`."""

import contextlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.runtime.api.http.serving import KEY
from vattn import ConfigError
from vattn.bench import load, remote
from vattn.bench.arrivals import Arrival
from vattn.bench.completions import Stream
from vattn.bench.traces import Row


@pytest.fixture
def trace(tmp_path):
    (tmp_path / "trace.csv").write_text("prompt_tokens,output_tokens\n30,5\n900,1\n12,3\n")
    return tmp_path / "trace.csv"


def chunk(text="", count=None, finish=None):
    usage = None if count is None else {"completion_tokens": count}
    return {"choices": [{"text": text, "finish_reason": finish}], "usage": usage}


def stream_of(*timed):
    stream = Stream()
    for time, event in timed:
        stream.add(event, time)
    return stream


@contextlib.contextmanager
def other_server(answer):
    """It lists no models. `answer` turns a request's body into a status and events."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status, events = answer(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(status)
            self.send_header("location", "/elsewhere")
            self.end_headers()
            self.wfile.write("".join(f": alive\r\ndata:{json.dumps(event)}\r\n\r\n" for event in events).encode())

        def do_GET(self):
            self.send_error(404)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_a_server_with_no_tokenizer_gets_exact_lengths_at_each_rate(vattn, tiny_site, trace, tmp_path):
    llm, site = tiny_site
    llm.reset_prefix_cache()
    flags = ["--api-key", KEY, "--vocab-size", 256, "--trace", trace, "--duration", 0.1, "-o", tmp_path / "out.jsonl"]
    search, before = ["--rate", 20, "--rate", 40, "--max-ttft", 500, "--search", 1], llm.stats()
    status, out, err = vattn("bench", "--url", f"{site.url}/v1/", *flags, *search)
    *runs, capacity = map(json.loads, out.splitlines())
    assert (status, out) == (0, (tmp_path / "out.jsonl").read_text())
    assert "1 requests are left out, as they are longer than 512 tokens" in err
    counts = [[run[name] for name in ("rate", "requests", "output_tokens", "failed", "wrong_length")] for run in runs]
    assert counts == [[20, 2, 8, 0, 0], [40, 4, 16, 0, 0], [80, 8, 32, 0, 0]]
    assert llm.stats().generation_tokens - before.generation_tokens == 1 + 8 + 56  # with the probe and the warm-up
    assert all(0 < run["ttft_p50_seconds"] <= run["ttft_p99_seconds"] <= run["seconds"] + 1e-3 for run in runs)
    assert (capacity["highest_rate"], capacity["fails_at"], runs[0]["model"]) == (80, None, "first")
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_a_strict_server_is_asked_for_less_and_its_faults_are_counted(vattn, trace):
    def answer(body):
        if "ignore_eos" in body:
            return 400, ["Unknown field."]
        cut_off = body["max_tokens"] == 3
        return 200, [chunk("a"), chunk("b", finish=None if cut_off else "stop")]

    with other_server(answer) as url:
        flags = ["--trace", trace, "--rate", 300, "--duration", 0.01, "--max-itl", 100, "--search", 0]
        status, out, err = vattn("bench", "name", "--url", url, *flags)
    run, capacity = map(json.loads, out.splitlines())
    assert (status, run["requests"], run["failed"], run["wrong_length"], run["output_tokens"]) == (0, 3, 1, 2, 4)
    assert (capacity["highest_rate"], capacity["fails_at"]) == (None, 300)
    assert "1 requests failed" in err
    assert "2 outputs had another length" in err


def test_a_trace_that_ends_before_the_duration_is_reported_at_its_own_rate(vattn, tmp_path):
    (tmp_path / "trace.csv").write_text("prompt_tokens,output_tokens,timestamp\n3,1,0\n3,1,0.01\n3,1,0.02\n")
    with other_server(lambda _: (200, [chunk("a", finish="length")])) as url:
        run = json.loads(vattn("bench", "name", "--url", url, "--trace", tmp_path / "trace.csv")[1])
    assert (run["requests"], run["rate"]) == (3, pytest.approx(100))


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((307, []), "answered 307"),
        ((200, [{"error": "It \x1b[2Jbroke."}]), "ended in an error: It  [2Jbroke."),
        ((200, [chunk("a"), chunk(finish="error")]), "ended in an error: error"),
        ((200, [chunk("a"), chunk(finish="abort")]), "ended in an error: abort"),
        ((200, [[1]]), "something other than a completion"),
        ((401, []), "wants an API key"),
    ],
)
def test_a_server_that_gives_no_completion_ends_the_command(vattn, reply, cause):
    with other_server(lambda _: reply) as url:
        status, out, err = vattn("bench", "name", "--url", url, "--rate", 1)
    assert (bool(status), out) == (True, "")
    assert cause in err


def test_a_silent_server_and_a_closed_port_are_told_apart(vattn):
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        command = ["bench", "--url", f"http://127.0.0.1:{own.getsockname()[1]}", "--rate", 1, "--timeout", 0.2]
        assert "Cannot connect" in vattn(*command)[2]
        own.listen()
        assert "nothing came for 0.2 s" in vattn(*command)[2]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Give a MODEL"),
        (["model", "--rate", 1], "--rate needs --url"),
        (["--url", "URL", "--rate", 1, "--dtype", "half"], "--dtype does not go with --url"),
        (["--url", "URL", "--rate", 1, "--ramp-up", 1], "--ramp-up needs --workload agent"),
        (["--url", "URL", "--rate", 1, "--workload", "agent", "--api-key", KEY, "--vocab-size", 256], "grows to 6472"),
        (["--url", "URL"], "Give a --rate"),
        (["--url", "URL", "--rate", "nan"], "above 0"),
        (["--url", "no-scheme:8000", "--rate", 1], "must have the form http://"),
        (["--url", "URL", "--rate", 1], "wants an API key"),
        (["--url", "URL", "--rate", 1, "--api-key", KEY], "see --vocab-size"),
        (["--url", "URL", "--rate", 1, "-o", "plot.png"], "name it plot.jsonl"),
    ],
)
def test_a_mistake_is_named(vattn, tiny_site, arguments, cause):
    status, _, err = vattn("bench", *(tiny_site[1].url if each == "URL" else each for each in arguments))
    assert status == 2
    assert cause in err


@pytest.mark.parametrize(
    "events",
    [
        [(1, chunk(count=0)), (2, chunk(count=1)), (5, chunk(count=4)), (6, chunk(count=4, finish="length"))],
        [
            (1, chunk()),
            (2, chunk("a")),
            (5, chunk("bcd")),
            (6, chunk(finish="length")),
            (7, {"usage": {"completion_tokens": 4}}),
        ],
        [(2, chunk()), (5, chunk(finish="length")), (7, {"choices": [], "usage": {"completion_tokens": 4}})],
    ],
    ids=["counted", "text", "neither"],
)
def test_latencies_go_by_tokens_whatever_the_chunks(events):
    line = load.summary([Arrival(0.25, Row(9, 4), 0)], [stream_of(*events)], start=0.5, seconds=8)
    assert (line["output_tokens"], line["wrong_length"], line["tokens_per_chunk"]) == (4, 0, 2)
    assert (line["ttft_p50_seconds"], line["itl_p50_seconds"], line["tpot_p50_seconds"]) == (1.25, 0, 1)
    assert line["itl_p99_seconds"] == pytest.approx(2.94)  # of the gaps 3, 0 and 0


@given(st.floats(1, 100), st.floats(1, 100))
def test_the_search_closes_in_on_the_capacity(first, capacity):
    met = {first: first <= capacity}
    for _ in range(14):
        rate = load.next_rate(met)
        met[rate] = rate <= capacity
    passed, failed = load.bounds(met)
    assert 0.98 * capacity < passed <= capacity < failed < 1.02 * capacity


@pytest.mark.parametrize("url", ["http://a..b:8000", "http://" + "a" * 64, "http://:8000", "http://a:99999"])
def test_a_mistyped_address_is_refused_before_any_connection(url):
    with pytest.raises(ConfigError, match="must have the form"):
        remote.root_of(url)


def test_a_wrong_name_is_not_blamed_on_the_vocabulary(vattn, tiny_site):
    err = vattn("bench", "nope", "--url", tiny_site[1].url, "--rate", 1, "--api-key", KEY)[2]
    assert ("'nope' does not exist" in err, "--vocab-size" in err) == (True, False)
