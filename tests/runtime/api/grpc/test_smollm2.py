"""The clients against a real `vattn serve`, with real weights."""

import asyncio
import os
import subprocess
import sys

import pytest

from tests.runtime.api.http.serving import KEY, ROOT, vattn_serve
from tests.support import SMOLLM2, assert_greedy, greedy
from vattn import AsyncClient, AuthenticationError, Client, SamplingParams

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
SHORT = SamplingParams(temperature=0, max_tokens=30)


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    log = tmp_path_factory.mktemp("served") / "log"
    with vattn_serve(log, SMOLLM2, "--api-key", KEY, "--max-model-len", "512") as (_, _, port):
        yield f"127.0.0.1:{port}"


def test_generate_is_transformers_greedy_output(address):
    with Client(address, api_key=KEY) as client:
        for result in client.generate(["Water boils at", "def add(a, b):"], greedy(8)):
            assert_greedy(SMOLLM2, result)
            assert result.outputs[0].text == client.detokenize(result.outputs[0].token_ids)


def test_a_chats_next_turn_streams_from_the_cache(address):
    async def run():
        async with AsyncClient(address, api_key=KEY) as client:
            (first,) = await client.chat(QUESTION, SHORT)
            more = [{"role": "assistant", "content": first.outputs[0].text}, {"role": "user", "content": "And Italy?"}]
            return first, [piece async for piece in client.stream(QUESTION + more, SHORT)]

    first, pieces = asyncio.run(run())
    assert ("Paris" in first.outputs[0].text, first.outputs[0].finish_reason) == (True, "stop")
    assert "Rome" in "".join(piece.outputs[0].text for piece in pieces)
    assert pieces[0].num_cached_tokens > len(first.prompt_token_ids)


def test_the_commands_key_guards_grpc(address):
    with Client(address) as client, pytest.raises(AuthenticationError):
        client.generate("Hello")


def test_the_example_runs(address):
    command = [sys.executable, ROOT / "examples" / "grpc_client.py", address]
    printed = subprocess.check_output(command, env=os.environ | {"VATTN_API_KEY": KEY}, text=True)
    assert "One, two, three" in printed
    assert "Paris" in printed
