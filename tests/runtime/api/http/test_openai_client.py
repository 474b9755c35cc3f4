"""The official client against `vattn serve` with real weights."""

import os
import subprocess
import sys

import openai
import pytest
from transformers import AutoTokenizer

from tests.runtime.api.http.serving import KEY, ROOT, Site, vattn_serve
from tests.support import SMOLLM2, greedy, reference_logprobs
from vattn import AuthenticationError, Client

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
PROMPT = "The capital of France is"
GREEDY = {"model": SMOLLM2, "temperature": 0}

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # all that the client says of /v1/completions


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("serve") / "log"


@pytest.fixture(scope="module")
def ports(log):
    with vattn_serve(log, SMOLLM2, "--api-key", KEY, "--max-model-len", "1024") as (_, *ports):
        yield ports


@pytest.fixture(scope="module")
def client(ports):
    with Site(ports[0]).openai() as client:
        yield client


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOLLM2)


def test_models_are_listed(client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [(SMOLLM2, 1024)]


def test_a_chat_is_answered_the_same_whole_and_streamed(client, tokenizer):
    whole = client.chat.completions.create(messages=QUESTION, max_completion_tokens=40, **GREEDY)
    choice = whole.choices[0]
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert "Paris" in choice.message.content
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    assert whole.usage.prompt_tokens == len(prompt)

    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    with client.chat.completions.stream(messages=parts, stream_options={"include_usage": True}, **GREEDY) as stream:
        *chunks, last = [event.chunk for event in stream if event.type == "chunk"]
        message = stream.get_final_completion().choices[0].message
    assert (message.role, message.content) == ("assistant", choice.message.content)
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert last.usage.prompt_tokens_details.cached_tokens == len(prompt) - 1


def test_echoed_logprobs_are_transformers(client, tokenizer):
    reply = client.completions.create(prompt=PROMPT, max_tokens=3, echo=True, logprobs=2, **GREEDY)
    choice = reply.choices[0]
    assert choice.text.startswith(f"{PROMPT} Paris")
    ids, got = tokenizer.encode(choice.text), choice.logprobs
    wanted = reference_logprobs(SMOLLM2, ids)
    assert (got.token_logprobs[0], got.top_logprobs[0]) == (None, None)
    assert got.token_logprobs[1:] == pytest.approx(wanted[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-3)
    for top, row, token in zip(got.top_logprobs[1:], wanted, ids[1:], strict=False):
        assert top.keys() == {tokenizer.decode(each) for each in [token, *row.topk(2).indices.tolist()]}
    assert [
        choice.text[at : at + len(each)] for at, each in zip(got.text_offset, got.tokens, strict=True)
    ] == got.tokens


def test_chat_logprobs_list_the_likeliest_in_order(client):
    reply = client.chat.completions.create(messages=QUESTION, max_tokens=4, logprobs=True, top_logprobs=3, **GREEDY)
    content = reply.choices[0].logprobs.content
    assert "".join(each.token for each in content) == reply.choices[0].message.content
    for each in content:
        values = [top.logprob for top in each.top_logprobs]
        assert (len(values), values[0], values) == (3, each.logprob, sorted(values, reverse=True))


def test_a_stop_string_ends_the_text(client):
    choice = client.completions.create(prompt=PROMPT, stop=["."], **GREEDY).choices[0]
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (" Paris", "stop", ".")


def test_errors_have_the_clients_types(client, ports):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 1024") as refused:
        client.chat.completions.create(messages=QUESTION * 200, stream=True, **GREEDY)
    assert refused.value.code == "context_length_exceeded"
    with pytest.raises(openai.NotFoundError, match="'gpt-4' does not exist"):
        client.completions.create(model="gpt-4", prompt=PROMPT)
    with pytest.raises(openai.AuthenticationError):
        Site(ports[0], "wrong").openai().models.list()


def test_grpc_is_served_beside_http_under_the_same_key(client, ports):
    over_http = client.completions.create(prompt=PROMPT, max_tokens=4, **GREEDY).choices[0].text
    with Client(f"127.0.0.1:{ports[1]}", api_key=KEY) as grpc:
        assert grpc.generate(PROMPT, greedy(4))[0].outputs[0].text == over_http
    with Client(f"127.0.0.1:{ports[1]}") as grpc, pytest.raises(AuthenticationError):
        grpc.generate(PROMPT)


def test_the_example_runs(ports):
    environment = os.environ | {"OPENAI_BASE_URL": f"{Site(ports[0]).url}/v1", "OPENAI_API_KEY": KEY}
    assert "Paris" in subprocess.check_output(
        [sys.executable, ROOT / "examples/http_client.py"], env=environment, text=True
    )


def test_the_log_holds_no_prompt_and_no_key(client, log):
    client.completions.create(prompt="A secret", max_tokens=1, **GREEDY)
    with pytest.raises(openai.BadRequestError):
        client.completions.create(prompt="A secret", max_tokens=-1, **GREEDY)
    assert not [word for word in ("secret", KEY, "Traceback") if word in log.read_text()]
