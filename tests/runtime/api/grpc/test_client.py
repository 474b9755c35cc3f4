"""`Client` and `AsyncClient` beside `LLM`, on one engine."""

import asyncio
import functools
import inspect
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from tests.runtime.api.grpc.serving import ENDLESS, aborts, refusing_port, self_signed, serve
from tests.support import greedy, random_prompts, spare_port, token_ids, wait_until
from vattn import (
    LLM,
    AsyncClient,
    AsyncLLM,
    AuthenticationError,
    Client,
    ConfigError,
    DeadlineExceededError,
    EngineError,
    InvalidRequestError,
    SamplingParams,
    UnavailableError,
)

CHAT = [{"role": "user", "content": [{"type": "text", "text": "Où ?"}], "name": "Zoë", "b": 1, "a": [2.0]}]


def blocking(address, method, *arguments, options=None, **keywords):
    with Client(address, **options or {}) as client:
        result = getattr(client, method)(*arguments, **keywords)
        return list(result) if method == "stream" else result


def asynchronous(address, method, *arguments, options=None, **keywords):
    async def run():
        async with AsyncClient(address, **options or {}) as client:
            result = getattr(client, method)(*arguments, **keywords)
            return [piece async for piece in result] if method == "stream" else await result

    return asyncio.run(run())


@pytest.fixture(params=[blocking, asynchronous])
def call_at(request):
    return request.param


@pytest.fixture
def call(call_at, served):
    return functools.partial(call_at, served.address)


def unlabelled(results):
    return [replace(result, request_id="") for result in results]


def joined(pieces):
    whole = replace(pieces[0], outputs=[])
    for piece in pieces:
        whole.add(piece)
    return whole


@pytest.mark.parametrize(
    ("method", "arguments", "keywords"),
    [
        ("generate", ("Hello", greedy(logprobs=2, prompt_logprobs=1)), {}),
        ("generate", ([np.array([7, 8]), {"prompt": "é"}], [greedy(3), greedy(detokenize=False)]), {}),
        ("generate", ("Hello", SamplingParams(n=3, seed=-5, top_k=50, repetition_penalty=1.3)), {}),
        ("generate", ("Hello", greedy(logit_bias={0: 100}, stop_token_ids=[0], min_tokens=2)), {}),
        ("generate", ("Hello", greedy(stop=["e"], logprobs=0)), {}),
        ("generate", ([],), {}),
        ("chat", (CHAT, greedy()), {"chat_template_kwargs": {"mood": {"z": 1, "a": None}}}),
        ("chat", ([CHAT, CHAT * 2], greedy(2)), {"add_generation_prompt": False}),
    ],
)
def test_results_are_llms(call, llm, method, arguments, keywords):
    llm.reset_prefix_cache()
    expected = getattr(llm, method)(*arguments, **keywords)
    llm.reset_prefix_cache()
    assert unlabelled(call(method, *arguments, **keywords)) == unlabelled(expected)


@pytest.mark.parametrize("method", ["generate", "chat", "stream", "reset_prefix_cache"])
def test_arguments_are_llms(method):
    for remote, local in ((Client, LLM), (AsyncClient, AsyncLLM)):
        assert inspect.signature(getattr(remote, method)) == inspect.signature(getattr(local, method))


def test_a_streams_pieces_add_up_to_the_result(call, llm):
    params = greedy(200, logprobs=1, prompt_logprobs=0)
    pieces = call("stream", CHAT, params)
    assert [piece.finished for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    assert unlabelled([joined(pieces)]) == unlabelled(llm.chat(CHAT, params))


@pytest.mark.parametrize(
    "prompts",
    ["", [[]], "\ud800", ["fine", [49152]], ["fine", [1, 1.5]], [True], [2**40], [-(2**40)], 7, [[1] * 40000]],
)
def test_refusals_are_llms_and_nothing_runs(call, llm, prompts):
    before = llm.stats().finished
    with pytest.raises(InvalidRequestError) as expected:
        llm.generate(prompts)
    with pytest.raises(InvalidRequestError) as caught:
        call("generate", prompts)
    assert str(expected.value).startswith(str(caught.value).removesuffix("."))
    assert llm.stats().finished == before


def test_what_json_cannot_carry_is_refused(client):
    with pytest.raises(InvalidRequestError, match="chat_template_kwargs cannot be sent as JSON"):
        client.chat(CHAT, chat_template_kwargs={"mood": object()})


def test_stream_refuses_before_it_is_read(client):
    with pytest.raises(InvalidRequestError, match="maximum context length"):
        client.stream("Hello", greedy(10**6))


def test_tokenizing_and_information(call, llm):
    assert call("detokenize", call("tokenize", "Grüße, 世界")) == "Grüße, 世界"
    assert call("tokenize", CHAT) == llm.chat(CHAT, greedy(1))[0].prompt_token_ids
    assert call("model_info").max_model_len == llm.max_model_len
    assert call("memory_info").token_bytes == llm.stats().token_bytes
    for bad in ([49152], "text", None):
        with pytest.raises(InvalidRequestError, match="not a token id"):
            call("detokenize", bad)


def test_the_prefix_cache_is_counted_salted_and_reset(call):
    def cached(salt):
        return call("generate", {"prompt_token_ids": [*range(100)], "cache_salt": salt}, greedy(1))[0].num_cached_tokens

    call("reset_prefix_cache")
    assert [cached("a"), cached("a"), cached("b")] == [0, 99, 0]
    call("reset_prefix_cache")
    assert cached("a") == 0


def test_messages_may_exceed_grpcs_usual_4_mib(call):
    token = call("tokenize", "#" * 32)[0]
    assert len(call("detokenize", [token] * 300_000)) > 4 * 2**20
    assert call("chat", [{"role": "user", "content": "Hi"}], greedy(1), chat_template_kwargs={"x": "s" * 5 * 2**20})


def test_a_request_over_the_limit_is_refused(call_at, llm):
    with serve(llm, {"max_body_size": 1000}) as served, pytest.raises(InvalidRequestError, match="too large"):
        call_at(served.address, "generate", "word " * 1000)


def test_a_deadline_frees_the_request(call_at, llm):
    """It has its own server, so that a call which arrives after its deadline cannot run on into the next test."""
    with serve(llm) as served:
        with pytest.raises(DeadlineExceededError):
            call_at(served.address, "generate", "Hello", ENDLESS, options={"timeout": 0.5})
        wait_until(lambda: not (served.gate.calls or llm.stats().running))


@pytest.mark.parametrize("pieces_read", [0, 1])
@pytest.mark.parametrize("closed", [True, False])
def test_closing_or_dropping_a_stream_aborts_it(client, llm, pieces_read, closed):
    with aborts(llm):
        stream = client.stream("Hello", ENDLESS)
        wait_until(lambda: llm.stats().running)
        assert all(next(stream).outputs for _ in range(pieces_read))
        if closed:
            stream.close()
        else:
            del stream


def test_closing_the_client_fails_its_calls(client, llm):
    with aborts(llm), ThreadPoolExecutor() as pool:
        running = pool.submit(client.generate, "Hello", ENDLESS)
        wait_until(lambda: llm.stats().running)
        client.close()
        for attempt in (running.result, client.model_info):
            with pytest.raises(EngineError, match="client is closed"):
                attempt()


def test_cancelling_a_task_or_closing_the_async_client_aborts(served, llm):
    async def run():
        async with AsyncClient(served.address) as client:
            cancelled, cut = (asyncio.create_task(client.generate("Hello", ENDLESS)) for _ in range(2))
            stream = client.stream("Hello", ENDLESS)
            await anext(stream)
            await asyncio.to_thread(wait_until, lambda: llm.stats().running == 3)
            cancelled.cancel()
            await stream.aclose()
            await asyncio.to_thread(wait_until, lambda: llm.stats().running == 1)
        assert cancelled.cancelled()
        with pytest.raises(EngineError, match="client is closed"):
            await cut

    with aborts(llm, 3):
        asyncio.run(run())


def test_an_async_client_outlives_a_loop(served):
    client = AsyncClient(served.address)
    assert asyncio.run(client.model_info()) == asyncio.run(client.model_info())


def test_a_burst_of_calls_is_answered_each_to_its_own(served, llm):
    prompts = random_prompts([3] * 1500)

    async def run():
        async with AsyncClient(served.address, retries=0) as client:
            return await asyncio.gather(*(client.generate(prompt, greedy(1)) for prompt in prompts))

    assert token_ids(result for (result,) in asyncio.run(run())) == token_ids(llm.generate(prompts, greedy(1)))


def test_no_server_is_unavailable(call_at):
    with refusing_port() as held, pytest.raises(UnavailableError, match=r"server at 127\.0\.0\.1"):
        call_at(f"127.0.0.1:{held.getsockname()[1]}", "generate", "Hello", options={"retries": 1})


@pytest.mark.parametrize(("method", "arguments"), [("generate", ["Hello"]), ("model_info", [])])
def test_a_call_is_tried_again_until_the_server_is_up(call_at, llm, method, arguments):
    with refusing_port() as held, ThreadPoolExecutor() as pool:
        port = held.getsockname()[1]
        held.listen()
        trying = pool.submit(call_at, f"127.0.0.1:{port}", method, *arguments, options={"retries": 10})
        connection, _ = held.accept()
        held.close()
        connection.close()
        with serve(llm, port=port):
            assert trying.result()


def test_a_call_that_has_started_is_not_tried_again(call_at, llm):
    with aborts(llm), serve(llm, port=spare_port()) as first, ThreadPoolExecutor() as pool:
        running = pool.submit(call_at, first.address, "generate", "Hello", ENDLESS, options={"retries": 10})
        wait_until(lambda: llm.stats().running)
        first.stop().result()
        with serve(llm, port=first.port), pytest.raises(UnavailableError):
            running.result(30)


def test_tls_and_the_key(call_at, llm, tmp_path):
    tls, trusted, other = self_signed(), tmp_path / "trusted.pem", tmp_path / "other.pem"
    trusted.write_bytes(tls[1])
    other.write_bytes(self_signed()[1])
    with serve(llm, tls=tls, api_keys=("secret",)) as served:

        def generate(**options):
            return call_at(served.address, "generate", "Hello", options={"retries": 0} | options)

        assert generate(tls=trusted, api_key="secret")[0].finished
        with pytest.raises(AuthenticationError, match="API key"):
            generate(tls=trusted, api_key="guess")
        for untrusting in (False, True, other):
            with pytest.raises(UnavailableError):
                generate(tls=untrusting, api_key="secret")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"address": "http://127.0.0.1:8000"}, "HOST:PORT"),
        ({"api_key": "key\n"}, "api_key"),
        ({"timeout": 0}, "timeout"),
        ({"retries": -1}, "retries"),
        ({"tls": "/no/such.pem"}, "such.pem"),
        ({"tls": sys.executable}, "no certificate"),
    ],
)
def test_a_bad_setting_is_named(options, cause):
    with pytest.raises(ConfigError, match=cause):
        Client(**options)


def test_a_client_at_work_loads_neither_torch_nor_ray(served):
    program = f"""
import sys
from vattn import AsyncClient, Client
assert Client({served.address!r}).generate("Hello")[0].finished
print(sorted({{"torch", "ray", "transformers", "numpy", "fastapi"}} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
