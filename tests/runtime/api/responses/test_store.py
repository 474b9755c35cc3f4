"""Stored responses, and the conversations that continue them."""

import json
import threading
from dataclasses import replace

import pytest

from tests.runtime.api.http.serving import in_thread
from tests.runtime.api.responses.support import PATH, respond
from vattn.runtime.api.responses import conversations


def is_stored(site, response):
    return site.send(f"{PATH}/{response['id']}")[0] == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_conversation_continues_as_if_its_items_were_sent_again(site, script, stream):
    script.reply = '<think>Hm.</think>Say ,"output":[ é}\n\n'
    first = respond(site, stream, input="One é", instructions="Only once.")
    second = respond(site, stream, input=[{"role": "user", "content": "Two"}], previous_response_id=first["id"])
    assert site.ok(f"{PATH}/{first['id']}") == first
    assert site.ok(f"{PATH}/{first['id']}", method="DELETE")["deleted"]
    third = {"input": "Three", "previous_response_id": second["id"], "instructions": "New."}
    site.ok(PATH, (json.dumps(third) + "\r\n").encode("utf-16"))

    one, two, three = ({"role": "user", "content": text} for text in ("One é", "Two", "Three"))
    respond(site, input=[one, *first["output"], two, *second["output"], three], instructions="New.")
    assert script.prompts[-2] == script.prompts[-1]
    assert script.prompts[-1].count("<think>Hm.</think>Say") == 2


def test_a_response_that_is_not_stored_gets_a_clear_error(site, script):
    unstored, deleted = respond(site, input="Hi", store=False), respond(site, input="Hi")
    assert (unstored["store"], deleted["store"]) == (False, True)
    for method in ("GET", "DELETE"):
        replace(site, key=None).refusal(f"{PATH}/{deleted['id']}", method=method, status=401)
    assert "cannot be streamed" in site.refusal(f"{PATH}/{deleted['id']}?stream=true")
    site.ok(f"{PATH}/{deleted['id']}", method="DELETE")
    for response in (unstored, deleted):
        for method in ("GET", "DELETE"):
            assert response["id"] in site.refusal(f"{PATH}/{response['id']}", method=method, status=404)
        status, data = site.send(PATH, {"input": "Hi", "previous_response_id": response["id"]})
        assert (status, json.loads(data)["error"]["code"]) == (400, "previous_response_not_found")


def test_the_least_recently_used_responses_are_evicted_by_count_and_by_size(reasoning_llm, script):
    with in_thread(reasoning_llm, max_stored_responses=3, max_stored_size=10_000) as site:
        small = [respond(site, input="Hi") for _ in range(3)]
        small.append(respond(site, input="Hi", previous_response_id=small[0]["id"]))
        assert [is_stored(site, each) for each in small] == [True, False, True, True]
        assert "--max-stored-responses" in site.refusal(PATH, {"previous_response_id": small[1]["id"]})

        too_large = respond(site, input="word " * 2000)
        assert [is_stored(site, each) for each in (too_large, small[0])] == [False, True]
        large = [respond(site, input="word " * 1000) for _ in range(2)]
        assert [is_stored(site, each) for each in large] == [False, True]


def test_the_store_can_be_turned_off(reasoning_llm, script):
    with in_thread(reasoning_llm, max_stored_responses=0) as site:
        response = respond(site, input="Hi")
        assert (response["store"], is_stored(site, response)) == (False, False)


def test_a_stored_conversation_counts_toward_the_size_of_a_body(reasoning_llm, script):
    with in_thread(reasoning_llm, max_body_size=4000) as site:
        body = {"input": "word " * 500}
        body["previous_response_id"] = respond(site, **body)["id"]
        assert "--max-body-size" in site.refusal(PATH, body, status=413)


def test_a_large_conversation_is_not_handled_on_the_event_loop(site, script, monkeypatch):
    first, threads = respond(site, input="Hi", instructions="word " * 60_000, truncate_prompt_tokens=9), []
    assert site.ok(f"{PATH}/{first['id']}") == first  # It came in several pieces.
    first = respond(site, input="word " * 5000)
    for name in ("_with_previous_items", "_entry"):

        def record(*args, work=getattr(conversations, name)):  # noqa: B008
            threads.append(threading.current_thread().name)
            return work(*args)

        monkeypatch.setattr(conversations, name, record)
    respond(site, input="Hi", previous_response_id=first["id"])
    assert [name.split("-")[:2] for name in threads] == [["vattn", "parse"], ["vattn", "output"]]
