"""Calls that ask for much must not take what the others need. benchmarks/heavy_clients.py times the same calls."""

import contextlib
import json
import threading

import grpc
import pytest

from tests.runtime.api.grpc.serving import serve
from tests.runtime.api.http.serving import ENDLESS, HELLO, in_thread
from tests.support import greedy, wait_until
from vattn import Client, InvalidRequestError
from vattn.protos.v1 import inference_pb2 as pb
from vattn.protos.v1.inference_pb2_grpc import InferenceStub
from vattn.runtime.api.calls import json_parts
from vattn.runtime.api.openai.logprobs import LogprobWriter
from vattn.runtime.frontend import streaming
from vattn.runtime.text.grammar import GrammarCompiler

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
SCORING = {"max_tokens": 1, "echo": True, "logprobs": 20}
LIGHT = {"prompt": "Hi", "max_tokens": 2}


def test_a_prompt_that_160_choices_echo_is_written_once_and_sent_in_pieces(site, monkeypatch):
    positions, write = [], LogprobWriter.for_echo
    monkeypatch.setattr(LogprobWriter, "for_echo", lambda *args: positions.append(len(args[1])) or write(*args))
    with site.open(COMPLETIONS, SCORING | {"prompt": list(range(100, 1100)), "n": 160}) as connection:
        response = connection.getresponse()
        assert (response.status, response.getheader("transfer-encoding")) == (200, "chunked")
        whole = json.load(response, object_hook=lambda each: each if {"index", "id", "tokens"} & each.keys() else None)
    assert [choice["index"] for choice in whole["choices"]] == list(range(160))
    assert {len(choice["logprobs"]["top_logprobs"]) for choice in whole["choices"]} == {1001}
    assert positions == [1000]


def test_a_small_response_has_a_content_length(site):
    with site.open(COMPLETIONS, LIGHT) as connection:
        response = connection.getresponse()
        assert int(response.getheader("content-length")) == len(response.read())


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_that_is_certain_to_be_too_large_is_refused_before_anything_runs(site, llm, stream):
    before = llm.stats().prompt_tokens
    for body in (SCORING | {"prompt": [5] * 2000}, ENDLESS | {"logprobs": 20}):
        assert "--max-response-size" in site.refusal(COMPLETIONS, body | {"n": 1024, "stream": stream})
    assert llm.stats().prompt_tokens == before


def test_a_high_max_tokens_is_refused_only_once_the_output_is_that_long(llm):
    limits, ends_at_once, never_ends = {"max_response_size": 800}, {500: 100}, {501: 100}
    fields = {"max_tokens": 101, "stop_token_ids": [500]}
    with in_thread(llm, **limits) as site, serve(llm, limits) as served, Client(served.address) as client:
        site.ok(COMPLETIONS, fields | {"prompt": "Hi", "logit_bias": ends_at_once})
        body = fields | {"prompt": "Hi", "logit_bias": never_ends}
        assert "--max-response-size" in site.refusal(COMPLETIONS, body)
        site.ok(COMPLETIONS, body | {"stream": True})
        request = pb.GenerateRequest(prompts=[{"text": "Hi"}], sampling_params=fields | {"logit_bias": never_ends})
        with grpc.insecure_channel(served.address) as channel, pytest.raises(grpc.RpcError, match="--max-response"):
            InferenceStub(channel).Generate(request)
        with pytest.raises(InvalidRequestError, match="--max-response-size"):
            client.generate([5] * 30, greedy(1, prompt_logprobs=1))


def test_reading_and_sending_in_small_groups_changes_nothing(site, llm, monkeypatch):
    def answers():
        fields = {"max_tokens": 4, "n": 5, "seed": 1, "logprobs": 2, "stop_token_ids": [7], "logit_bias": {7: 10}}
        choices = site.ok(COMPLETIONS, fields | {"prompt": ["One two", "Three"], "echo": True})["choices"]
        request = pb.GenerateRequest(prompts=[{"text": "One two"}] * 2, sampling_params=fields | {"prompt_logprobs": 1})
        results = InferenceStub(channel).Generate(request).results
        assert [[output.index for output in result.outputs] for result in results] == [[0, 1, 2, 3, 4]] * 2
        return (
            [(each["text"], each["logprobs"]["tokens"], each["logprobs"]["text_offset"]) for each in choices],
            [(len(each.prompt_logprobs), [(o.text, len(o.logprobs)) for o in each.outputs]) for each in results],
        )

    with serve(llm) as served, grpc.insecure_channel(served.address) as channel:
        expected = answers()
        monkeypatch.setattr(streaming, "MAX_ITEMS_ON_LOOP", 0)
        monkeypatch.setattr(streaming, "MAX_ITEMS_PER_READ", 0)
        monkeypatch.setattr(json_parts, "PIECE_CHARACTERS", 1)
        assert answers() == expected


def test_writing_stops_when_the_client_disconnects(llm, monkeypatch):
    release, written, write = threading.Event(), [], LogprobWriter.for_echo

    def held(writer, token_ids, *rest):
        written.append(token_ids[0])
        release.wait(60)
        return write(writer, token_ids, *rest)

    monkeypatch.setattr(LogprobWriter, "for_echo", held)
    with in_thread(llm) as site, contextlib.ExitStack() as cleanup:
        cleanup.callback(release.set)
        with site.open(COMPLETIONS, SCORING | {"prompt": [[token] * 200 for token in range(10, 14)]}):
            wait_until(lambda: written)
        wait_until(lambda: not site.gate.calls)
        release.set()
        site.ok(COMPLETIONS, LIGHT)
    assert len(written) == 1


def test_waiting_sleep_calls_hold_one_thread(site, llm, monkeypatch):
    release, sleepers = threading.Event(), []
    monkeypatch.setattr(llm._frontend.engine, "sleep", lambda level: sleepers.append(1) or release.wait(60))
    with contextlib.ExitStack() as stack:
        stack.callback(release.set)
        calls = [stack.enter_context(site.open("/sleep", b"")) for _ in range(40)]  # More than asyncio has threads.
        wait_until(lambda: sleepers)
        site.ok("/status")
        site.ok("/tokenize", {"prompt": "Hi"})
        site.ok(COMPLETIONS, LIGHT)
        assert len(sleepers) == 1
        release.set()
        assert {call.getresponse().status for call in calls} == {200}


def test_large_schemas_leave_threads_for_small_schemas_and_for_large_prompts(site, monkeypatch):
    release, held, ended, compile_grammar = threading.Event(), [], [], GrammarCompiler.compile

    def slow(grammars, *parts, **named):
        if len(str(parts)) < 680_000:
            return compile_grammar(grammars, *parts, **named)
        held.append(1)
        ended.append(release.wait(60))
        raise InvalidRequestError("Too large.")

    monkeypatch.setattr(GrammarCompiler, "compile", slow)
    with contextlib.ExitStack() as calls:
        calls.callback(release.set)
        for _ in range(24):
            calls.enter_context(
                site.open(COMPLETIONS, LIGHT | {"structured_outputs": {"json": {"const": "x" * 680_000}}})
            )
        wait_until(lambda: held)
        site.ok(CHAT, {"messages": HELLO, "max_tokens": 2, "response_format": {"type": "json_object"}})
        site.ok(COMPLETIONS, LIGHT | {"metadata": "x" * 680_000})
        assert len(held) <= 8
        assert not ended
