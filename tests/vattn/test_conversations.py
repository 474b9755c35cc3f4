"""`vattn bench --url --workload agent`."""

import asyncio
import functools
import json
import selectors
from types import SimpleNamespace

import pytest

from tests.runtime.api.http.serving import KEY
from tests.vattn.test_load import chunk, other_server
from vattn.bench import arrivals, conversations
from vattn.bench.arrivals import Prompts
from vattn.bench.completions import Completions, Stream
from vattn.bench.conversations import ConversationRun, Conversations
from vattn.bench.remote import Remote
from vattn.runtime.errors import UnavailableError

SMALL = {"system_prompt_tokens": 64, "new_tokens": 20, "output_tokens": 5}


class SimulatedTime(selectors.SelectSelector):
    """An event loop's selector that moves a clock on, where a real one would wait."""

    now = 0.0

    def select(self, timeout=None):
        self.now += timeout + 1e-9
        return []


class SimulatedServer:
    """A reply takes a fixed time. The request with the number `failing` fails."""

    def __init__(self, clock, reply_seconds, failing):
        self.clock, self.reply_seconds, self.failing, self.sent_at = clock, reply_seconds, failing, []

    def body(self, prompt, output):
        return output

    async def stream(self, output):
        self.sent_at.append(self.clock.now)
        if len(self.sent_at) == self.failing:
            return Stream(error=UnavailableError("It broke."))
        await asyncio.sleep(self.reply_seconds if output > 1 else 0)
        return Stream(token_ids=[0] * output)


@pytest.fixture
def simulate(monkeypatch):
    """Runs 12 requests a second for 20 s. Returns the measured turns, when each request was sent, and the end."""

    def run(reply_seconds, ramp_up=10, failing=None):
        loop = asyncio.SelectorEventLoop(clock := SimulatedTime())
        loop.time = lambda: clock.now
        for module in arrivals, conversations:
            monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=loop.time))
        server = SimulatedServer(clock, reply_seconds, failing)
        load = ConversationRun(server, Conversations(1, ramp_up, **SMALL), Prompts(256), rate=12, duration=20)
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            turns = runner.run(load.measure())
        return turns, [each - load.start for each in server.sent_at], clock.now - load.start

    return run


@pytest.mark.parametrize("reply_seconds", [1, 3, 6])
def test_a_run_has_its_full_rate_even_if_it_is_shorter_than_a_conversation(simulate, reply_seconds):
    turns, _, _ = simulate(reply_seconds)
    assert len(turns) == pytest.approx(12 * 20, rel=0.08)


def test_the_load_goes_on_until_the_last_measured_request_ends_and_no_longer(simulate):
    turns, sent_at, end = simulate(3)
    assert len(turns) == sum(0 <= each < 20 for each in sent_at)
    assert end == pytest.approx(max(turn.arrival.time for turn in turns) + 3)
    assert sum(each >= 20 for each in sent_at) > 2 * 12


def test_conversations_begin_at_the_same_times_on_any_server(simulate):
    def first_turns(reply_seconds):
        return [turn.arrival.time for turn in simulate(reply_seconds)[0] if turn.arrival.row.prompt == 64 + 20]

    assert len(times := first_turns(1)) == 2 * 20
    assert times == first_turns(4)


def test_a_failure_in_the_ramp_up_counts_since_it_lightens_the_load(simulate):
    turns, _, _ = simulate(1, failing=9)
    assert [turn.arrival.time < 0 for turn in turns if turn.stream.error] == [True]


def test_each_turn_finds_the_one_before_it_cached_with_its_reply(tiny_site):
    async def converse():
        async with Remote(tiny_site[1].url, KEY, 120) as remote:
            server = await Completions.connect(remote, None, [1], with_token_ids=True)
            load = ConversationRun(server, Conversations(0, 0, **SMALL), Prompts(256), rate=1, duration=1)
            return [turn async for turn in load.converse(0, 6, "seed")]

    turns = asyncio.run(converse())
    lengths = [turn.arrival.row.prompt for turn in turns]
    assert lengths == [84, 109, 134, 159, 184, 209]
    # No K and V are computed for a reply's last token.
    assert [turn.stream.cached_tokens for turn in turns[1:]] == [length + 4 for length in lengths[:-1]]


def test_the_command_searches_as_for_single_requests(vattn, tiny_site, monkeypatch):
    monkeypatch.setattr(conversations, "Conversations", functools.partial(Conversations, **SMALL))
    monkeypatch.setattr("vattn.bench.workloads.rows", lambda _: [arrivals.Row(8, 2)])
    command = ["bench", "--url", tiny_site[1].url, "--api-key", KEY, "--vocab-size", 256, "--duration", 0.1]
    command += ["--rate", 30, "--max-ttft", 500, "--search", 1]
    status, out, _ = vattn(*command, "--workload", "agent", "--ramp-up", 0.1, "--tool-time", 0.01)
    *runs, capacity = map(json.loads, out.splitlines())
    assert (status, capacity["highest_rate"]) == (0, 60)
    assert runs[0].keys() == json.loads(vattn(*command)[1].splitlines()[0]).keys() | {"sent_rate"}
    for run in runs:
        assert (run["failed"], run["output_tokens"]) == (0, 5 * run["requests"])
        assert run["cached_tokens"] >= 64 * run["requests"]


def test_a_server_that_sends_no_token_ids_is_refused(vattn):
    with other_server(lambda _: (200, [chunk("a", finish="length")])) as url:
        status, _, err = vattn("bench", "name", "--url", url, "--rate", 1, "--workload", "agent")
    assert (status, "sends no token ids" in err) == (2, True)
