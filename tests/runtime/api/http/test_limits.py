"""The server's limits, over HTTP and gRPC."""

import asyncio
import contextlib
import json
import socket
import threading

import grpc
import pytest

from tests.runtime.api.grpc.serving import serve
from tests.runtime.api.http.serving import ENDLESS, HELLO, Site, gate_for, in_thread, vattn_serve
from tests.support import SMOLLM2, greedy, wait_until
from vattn import LLM, AsyncClient, Client, InvalidRequestError, OverloadedError, SamplingParams
from vattn.protos.v1 import inference_pb2 as pb
from vattn.protos.v1.inference_pb2_grpc import InferenceStub

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
SMALL = {"max_body_size": 5000, "max_json_depth": 6, "max_prompts": 3, "max_n": 4, "max_choices": 8}
SMALL |= {"max_stop_strings": 2, "max_stop_length": 5, "max_stop_token_ids": 2, "max_logit_bias": 1}
SMALL |= {"max_bad_words": 2, "max_bad_word_length": 3, "max_allowed_token_ids": 2}


@pytest.fixture(scope="module")
def strict(llm):
    with in_thread(llm, **SMALL) as site, serve(llm, SMALL) as served, Client(served.address) as client:
        yield site, client


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


@pytest.mark.parametrize(
    ("most", "over", "flag"),
    [
        ((3, {}), (4, {}), "--max-prompts"),
        ((1, {"n": 4}), (1, {"n": 5}), "--max-n"),
        ((2, {"n": 4}), (3, {"n": 3}), "--max-choices"),
        ((1, {"stop": ["a", "b"]}), (1, {"stop": ["a", "b", "c"]}), "--max-stop-strings"),
        ((1, {"stop": "abcde"}), (1, {"stop": "abcdef"}), "--max-stop-length"),
        ((1, {"stop_token_ids": [1, 2]}), (1, {"stop_token_ids": [1, 2, 3]}), "--max-stop-token-ids"),
        ((1, {"logit_bias": {1: 1}}), (1, {"logit_bias": {1: 1, 2: 1}}), "--max-logit-bias"),
        ((1, {"bad_words": ["a", "b"]}), (1, {"bad_words": ["a", "b", "c"]}), "--max-bad-words"),
        ((1, {"bad_words": ["abc"]}), (1, {"bad_words": ["abcd"]}), "--max-bad-word-length"),
        ((1, {"allowed_token_ids": [5, 6]}), (1, {"allowed_token_ids": [5, 6, 7]}), "--max-allowed-token-ids"),
        ((1, {"cache_salt": "s" * 1024}), (1, {"cache_salt": "s" * 1025}), "cache_salt has 1025"),
    ],
)
def test_a_limit_can_be_reached_but_not_passed_except_in_process(strict, llm, most, over, flag):
    site, client = strict
    count, options = most
    site.ok(COMPLETIONS, {"prompt": ["Hi"] * count, "max_tokens": 1, **options})
    client.generate(["Hi"] * count, greedy(1, **options))
    count, options = over
    assert flag in site.refusal(COMPLETIONS, {"prompt": ["Hi"] * count, "stream": True, **options})
    with pytest.raises(InvalidRequestError, match=flag):
        client.generate(["Hi"] * count, greedy(1, **options))
    llm.generate(["Hi"] * count, greedy(1, **options))


def test_a_calls_tokens_are_counted_for_each_choice(llm):
    limits = {"max_call_tokens": 12}
    with in_thread(llm, **limits) as site, serve(llm, limits) as served, Client(served.address) as client:
        site.ok(COMPLETIONS, {"prompt": [[5] * 3] * 2, "n": 2, "max_tokens": 1})
        assert "--max-call-tokens" in site.refusal(COMPLETIONS, {"prompt": [[5] * 3, [5] * 4], "n": 2})
        with pytest.raises(InvalidRequestError, match="--max-call-tokens"):
            client.generate([[5] * 3, [5] * 4], greedy(1, n=2))


def test_large_requests_leave_threads_for_small_ones(site, llm, monkeypatch):
    release, tokenizer = threading.Event(), llm._frontend.tokenizer
    overlong_suffix, held, ended = tokenizer.overlong_suffix, [], []

    def slow(text, count):
        if len(text) > 2**20:
            held.append(len(text))
            ended.append(release.wait(60))
            raise InvalidRequestError("Too long.")
        return overlong_suffix(text, count)

    monkeypatch.setattr(tokenizer, "overlong_suffix", slow)
    with contextlib.ExitStack() as calls:
        calls.callback(release.set)
        for _ in range(33):  # more than asyncio has threads
            calls.enter_context(site.open(COMPLETIONS, {"prompt": "a" * (2**20 + 1)}))
        wait_until(lambda: held)
        site.ok(COMPLETIONS, {"prompt": "Hi", "max_tokens": 1})
        assert len(held) <= 2
        assert not ended


def test_a_large_backlog_is_not_read_on_the_loop(site, llm, monkeypatch):
    on_loop, text = [], llm._frontend.tokenizer.token_text
    monkeypatch.setattr(
        llm._frontend.tokenizer, "token_text", lambda t: on_loop.append(bool(asyncio._get_running_loop())) or text(t)
    )
    site.ok(COMPLETIONS, {"prompt": [5] * 200, "echo": True, "logprobs": 20, "max_tokens": 1, "stream": True})
    assert on_loop.count(True) <= 21 < on_loop.count(False)  # the one sampled token's entries are read at once


def test_nesting_is_limited_also_in_json_that_comes_as_text(strict):
    site, client = strict
    site.ok(COMPLETIONS, {"prompt": "[{" * 20, "metadata": nested(5)})
    client.chat(HELLO, greedy(1), chat_template_kwargs=nested(6))
    schema = {"json": json.dumps(nested(7))}
    for more in ({"metadata": nested(6)}, {"structured_outputs": schema}):
        assert "--max-json-depth" in site.refusal(COMPLETIONS, {"prompt": "Hi", **more})
    with pytest.raises(InvalidRequestError, match="--max-json-depth"):
        client.chat(HELLO, greedy(1), chat_template_kwargs=nested(7))
    with pytest.raises(InvalidRequestError, match="--max-json-depth"):
        client.generate("Hi", SamplingParams(structured_outputs=schema))


def test_a_large_body_is_refused_before_its_end(strict):
    site, client = strict
    body = b'{"prompt": "Hi"}'
    site.ok(COMPLETIONS, body.ljust(5000))
    for size in (5001, 2**24):
        assert "--max-body-size" in site.refusal(COMPLETIONS, body.ljust(size), status=413)
    site.refusal(COMPLETIONS, body, status=413, **{"content-length": str(2**40)})
    site.refusal(COMPLETIONS, (b"bb8\r\n" + b" " * 3000 + b"\r\n") * 2, status=413, **{"transfer-encoding": "chunked"})
    with pytest.raises(InvalidRequestError, match="--max-body-size"):
        client.generate("a" * 5001)


@pytest.fixture
def tokenized(llm, monkeypatch):
    """The lengths of the texts that are tokenized."""
    lengths, tokenizer = [], llm._frontend.tokenizer
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, *a, **k: lengths.append(len(text)) or encode(text, *a, **k))
    return lengths


def test_a_huge_prompt_is_refused_from_a_part_of_it(site, tokenized):
    text = "word " * 2_000_000
    for path, body in [
        (COMPLETIONS, {"prompt": text}),
        (COMPLETIONS, {"prompt": text, "add_special_tokens": False}),
        (CHAT, {"messages": [{"role": "user", "content": text}]}),
    ]:
        assert "maximum context length" in site.refusal(path, body)
    assert 0 < sum(tokenized) < len(text) / 5


def test_a_huge_prompt_is_truncated_from_a_part_of_it(site, llm, tokenized):
    end = " and so it ends, after 12345 words."
    body = {"prompt": "word " * 2_000_000 + end, "truncate_prompt_tokens": 30, "return_token_ids": True}
    kept = site.ok(COMPLETIONS, body)["choices"][0]["prompt_token_ids"]
    assert sum(tokenized) < 1_000_000
    assert kept == llm._frontend.tokenize("word " * 100 + end)[1][-30:]


def test_a_long_text_of_few_tokens_is_taken_whole(llm):
    text = ("#" * 32 + "\n") * 12_000
    assert llm._frontend.prepare(text, greedy(1)).prompt_token_ids == llm._frontend.tokenize(text)[1]


@pytest.fixture(scope="module")
def narrow(wordy_model, tmp_path_factory):
    flags = ["--tokenizer", SMOLLM2, "--max-num-seqs", "1", "--max-waiting-requests", "2", "--send-timeout", "1"]
    with vattn_serve(tmp_path_factory.mktemp("narrow") / "log", wordy_model, *flags) as (_, port, grpc_port):
        yield Site(port), f"127.0.0.1:{grpc_port}"


def test_an_http_client_that_reads_nothing_is_dropped(narrow):
    site, _ = narrow
    body = json.dumps(ENDLESS | {"stream": True, "logprobs": 20}).encode()
    with socket.socket() as stalled, site.aborting():
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stalled.connect(("127.0.0.1", site.port))
        stalled.sendall(b"POST /v1/completions HTTP/1.1\r\nhost: a\r\ncontent-length: %d\r\n\r\n" % len(body) + body)


def test_a_grpc_client_that_reads_nothing_is_dropped(narrow):
    site, address = narrow
    request = pb.GenerateRequest(prompts=[{"text": "Hi"}], sampling_params={"ignore_eos": True, "logprobs": 20})
    with grpc.insecure_channel(address, [("grpc.http2.bdp_probe", 0)]) as channel:
        with site.aborting():
            stalled = InferenceStub(channel).GenerateStream(request, timeout=60)
        with pytest.raises(grpc.RpcError) as dropped:
            list(stalled)
        assert "--send-timeout" in dropped.value.details()


def test_http_and_grpc_share_one_queue(narrow):
    site, short = narrow[0], {"prompt": "Hi", "max_tokens": 1}
    with Client(narrow[1], retries=0) as client:
        with site.aborting(3), site.open(COMPLETIONS, ENDLESS | {"n": 2, "stream": True}) as running:
            response = running.getresponse()
            with contextlib.closing(client.stream("Hi", greedy(30_000))), site.open(COMPLETIONS, short) as late:
                refusal = late.getresponse()
                assert (refusal.status, refusal.getheader("retry-after")) == (429, "1")
                with pytest.raises(OverloadedError, match="--max-waiting-requests"):
                    client.generate("Hi")
                site.ok("/health")
                site.ok("/tokenize", {"prompt": "Hi"})
            response.close()
        assert len(client.generate(["Hi"] * 10, greedy(1))) == 10  # an empty queue takes a call of any size
        site.ok(COMPLETIONS, short)


def test_finished_choices_and_refused_calls_leave_the_queue(llm):
    gate = gate_for(llm, max_waiting_requests=0)
    generation = llm._frontend.prepare("Hi", greedy(1, n=llm._frontend.engine.limits.max_num_seqs))
    with gate.enter() as claim:
        with gate.enter() as beside:
            claim([generation])
            with pytest.raises(OverloadedError):
                beside([generation])
        with pytest.raises(OverloadedError), gate.enter():
            pass
        generation.requests[0].finish_reason = "stop"
        with gate.enter():
            assert gate.calls == 2
    assert gate.calls == 0


def test_a_call_that_fills_the_queue_leaves_a_few_places_for_calls_of_one_request(llm):
    gate = gate_for(llm, max_waiting_requests=64)
    large, pair = (llm._frontend.prepare("Hi", greedy(1, n=n)) for n in (1000, 2))
    with contextlib.ExitStack() as calls:
        calls.enter_context(gate.enter())([large])
        with pytest.raises(OverloadedError), gate.enter() as count_requests:
            count_requests([pair])
        for _ in range(3):  # The large call itself has the fourth place.
            calls.enter_context(gate.enter())
        with pytest.raises(OverloadedError), gate.enter():
            pass


def test_the_client_tries_again_when_the_queue_is_full(tiny, monkeypatch):
    with (
        LLM(tiny, device="cpu", max_num_seqs=1) as llm,
        serve(llm, {"max_waiting_requests": 0}) as served,
        Client(served.address, retries=8) as client,
        contextlib.ExitStack() as full,
    ):
        full.enter_context(served.gate.enter())
        pause = client._pause_or_raise
        monkeypatch.setattr(client, "_pause_or_raise", lambda *args: full.close() or pause(*args))
        client.generate([1, 2], greedy(3))
        wait_until(lambda: llm.stats().finished == {"length": 1})


def test_a_thousand_streams_pass_the_defaults(llm):
    async def run(address):
        async def read():
            return [piece async for piece in client.stream([5], greedy(1))][-1].finished

        async with AsyncClient(address, retries=0) as client:
            reading = asyncio.gather(*(read() for _ in range(1000)))
            await asyncio.to_thread(wait_until, lambda: served.gate.calls == 1000 or reading.done())
            release.set()
            return await reading

    release = threading.Event()
    with serve(llm) as served:
        llm._frontend.engine._post(lambda: release.wait(60))  # so that all are open at once
        assert asyncio.run(run(served.address)) == [True] * 1000
