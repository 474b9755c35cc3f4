"""A server with --data-parallel-size."""

import asyncio

from tests.runtime.api.http.serving import in_thread
from tests.runtime.engine.replicas import breakable, harm_under_load, replicas
from tests.support import random_prompts, wait_until
from vattn.runtime.api.http.service import LocalService


def test_each_replica_has_its_label_and_the_server_is_healthy_while_one_is(wordy):
    body = {"prompt": random_prompts([5, 6]), "max_tokens": 30, "ignore_eos": True, "temperature": 0}

    def states():
        return {name: engine["state"] for name, engine in site.ok("/status")["engines"].items()}

    with breakable(wordy, max_worker_restarts=1) as llm, in_thread(llm) as site:
        expected = [choice["text"] for choice in site.ok("/v1/completions", body)["choices"]]
        assert [site.metric("generation_tokens_total", engine=name) for name in "01"] == [30, 30]
        assert asyncio.run(LocalService(["m"], site.gate, "serve").stats()).keys() == {"serve-0", "serve-1"}
        site.ok("/sleep", b"")
        assert states() == {"0": "asleep", "1": "asleep"}
        site.ok("/wake_up", b"")

        first, second = (replica._executor for replica in replicas(llm))
        first.may_start.clear()
        harm_under_load(llm, first.lose)
        pieces = [
            choice for event in site.ok("/v1/completions", body | {"stream": True}) for choice in event["choices"]
        ]
        assert ["".join(each["text"] for each in pieces if each["index"] == index) for index in (0, 1)] == expected
        assert (states(), site.send("/health")[0]) == ({"0": "recovering", "1": "ready"}, 200)

        second.may_start.clear()
        second.lose()
        wait_until(lambda: site.send("/health")[0] == 503)
        first.is_lost = lambda: True
        first.may_start.set()
        second.may_start.set()
        wait_until(lambda: states() == {"0": "failed", "1": "ready"})
        assert site.send("/health")[0] == 200
