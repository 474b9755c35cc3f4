"""Images through each way in, with the real clients. Each must give what `LLM.chat` does."""

import openai
import pytest

from tests.deploy.batch.support import read_rows, run, write_lines
from tests.images.models import GREEDY, IMAGE_TOKEN, A, B, data_url, file_of, picture, user
from tests.runtime.api.grpc.serving import serve
from tests.runtime.api.http.serving import in_thread
from vattn import LLM, Client

CHAT = [user("Compare", A, B, "now.")]
URLS = [data_url(A), data_url(B)]


def message(text_type, images):
    parts = [{"type": text_type, "text": "Compare"}, *images, {"type": text_type, "text": "now."}]
    return [{"role": "user", "content": parts}]


def openai_chat(urls):
    return message("text", [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}} for url in urls])


def anthropic_image(url):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url.split(",")[1]}}


@pytest.fixture(scope="module")
def llm(folder_of, tmp_path_factory):
    with LLM(folder_of("idefics3"), device="cpu", allowed_local_media_path=tmp_path_factory.getbasetemp()) as llm:
        yield llm


@pytest.fixture(scope="module")
def site(llm):
    with in_thread(llm) as site:
        yield site


@pytest.fixture(scope="module")
def expected(llm):
    (result,) = llm.chat(CHAT, GREEDY)
    assert result.outputs[0].text != llm.chat([user("Compare", B, A, "now.")], GREEDY)[0].outputs[0].text
    return result.outputs[0].text, len(result.prompt_token_ids)


def test_chat_completions(site, expected, tmp_path):
    (path := tmp_path / "b.png").write_bytes(file_of(B))
    messages = openai_chat([URLS[0], path.as_uri()])
    response = site.openai().chat.completions.create(model="first", messages=messages, max_tokens=6, temperature=0)
    assert (response.choices[0].message.content, response.usage.prompt_tokens) == expected
    assert site.ok("/tokenize", {"messages": messages})["count"] == expected[1]
    body = {"messages": messages, "truncate_prompt_tokens": 20}
    assert "cannot be truncated" in site.refusal("/v1/chat/completions", body)
    with pytest.raises(openai.BadRequestError, match=r"Image 1 .* broken"):
        site.openai().chat.completions.create(model="first", messages=openai_chat([data_url(file_of(A)[:200])]))


def test_responses_also_in_a_stored_conversation_and_from_a_tool(site, expected):
    create, images = site.openai().responses.create, [{"type": "input_image", "image_url": url} for url in URLS]
    response = create(model="first", input=message("input_text", images), max_output_tokens=6, temperature=0)
    assert (response.output_text, response.usage.input_tokens) == expected
    call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
    used = []
    for count in (1, 2):
        items = [call, {"type": "function_call_output", "call_id": "1", "output": images[:count]}]
        used.append(create(model="first", input=items, previous_response_id=response.id, max_output_tokens=1).usage)
    assert used[0].input_tokens_details.cached_tokens >= expected[1] - 1
    assert used[1].input_tokens - used[0].input_tokens > 7 * 4


def test_anthropics_messages_also_from_a_tool(site, expected):
    client, messages = site.anthropic().messages, message("text", map(anthropic_image, URLS))
    response = client.create(model="first", messages=messages, max_tokens=6, extra_body={"temperature": 0})
    assert (response.content[0].text, client.count_tokens(model="first", messages=messages).input_tokens) == expected
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
    counts = []
    for count in (1, 2):
        result = {"type": "tool_result", "tool_use_id": "1", "content": [anthropic_image(URLS[0])] * count}
        turns = [*messages, call, {"role": "user", "content": [result]}]
        counts.append(client.count_tokens(model="first", messages=turns).input_tokens)
    assert counts[1] - counts[0] == counts_of_one_image(site)


def counts_of_one_image(site):
    one, two = (site.ok("/tokenize", {"messages": openai_chat(URLS[:1] * count)})["count"] for count in (1, 2))
    return two - one


def test_grpc(llm, expected):
    with serve(llm) as server, Client(server.address) as client:
        (result,) = client.chat(message("text", [user(A)["content"][0], openai_chat(URLS)[0]["content"][2]]), GREEDY)
        prompt = {"prompt": llm.chat(CHAT, GREEDY)[0].prompt, "multi_modal_data": {"image": [file_of(A), B]}}
        for each in (result, *client.generate(prompt, GREEDY)):
            assert (each.outputs[0].text, len(each.prompt_token_ids)) == expected
        assert result.prompt_token_ids.count(IMAGE_TOKEN) == 2 * 7 * 4


def test_a_batch_job(folder_of, expected, tmp_path):
    bodies = [{"messages": openai_chat(urls), "max_tokens": 6, "temperature": 0} for urls in (URLS, [data_url(b"no")])]
    run(folder_of("idefics3"), write_lines(tmp_path / "in.jsonl", bodies), tmp_path / "out.jsonl", seed=0)
    answered, refused = (row["response"]["body"] for row in read_rows(tmp_path / "out.jsonl"))
    assert (answered["choices"][0]["message"]["content"], answered["usage"]["prompt_tokens"]) == expected
    assert "not a PNG" in refused["error"]["message"]


def test_the_memory_of_waiting_images_is_limited(llm):
    urls = [data_url(picture(20, 20, seed)) for seed in range(4)]  # Each becomes 10 tiles of 768 bytes.
    with in_thread(llm, max_image_memory=20_000) as site:
        body = {"messages": openai_chat(urls), "max_tokens": 1}
        assert "--max-image-memory" in site.refusal("/v1/chat/completions", body, status=429)
        site.ok("/v1/chat/completions", body | {"messages": openai_chat(urls[:2])})
