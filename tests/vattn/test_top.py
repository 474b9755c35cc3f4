"""`vattn top`, and the route that it reads."""

import copy
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.runtime.api.http.serving import KEY
from tests.runtime.engine.replicas import harm_under_load
from tests.support import greedy, random_prompts, wait_until
from vattn.cli.top_view import Reading, view
from vattn.kvmem.geometry import Geometry
from vattn.kvmem.ledger import Ledger
from vattn.kvmem.spec import CacheSpec, StateSpec
from vattn.runtime.engine.occupancy import SlotPages, measure_occupancy


def test_each_page_is_of_one_kind():
    ledger = Ledger(
        Geometry((CacheSpec(1, 8, 1),), slots=4, max_tokens=1000, page_bytes=160), 16000, eager_allocation=False
    )
    plan = ledger.commit(16000)  # ten tokens a page
    ledger.confirm(plan, plan.pool_bytes)
    source = ledger.take(55)
    branch, chunked = ledger.take(51, source=source, prefix_tokens=45), ledger.take(100, known_length=200)
    ledger.free(source, cached=45)
    found = measure_occupancy(ledger, {branch: 49, chunked: 100})
    assert found.slots == [
        SlotPages(source, False, shared=4, live=0, cached=1, premapped=1),
        SlotPages(branch, True, shared=4, live=1, cached=0, premapped=1),
        SlotPages(chunked, True, shared=0, live=10, cached=0, premapped=6),
    ]
    assert (found.shared_pages, ledger.table.mapped_bytes) == (4, 24 * 160)


def test_states_are_counted_apart_for_requests_and_snapshots():
    specs = StateSpec(((300,),), (1,)), CacheSpec(1, 8, 1)  # three pages, and ten tokens a page
    ledger = Ledger(Geometry(specs, slots=4, max_tokens=1000, page_bytes=160), 16000, eager_allocation=False)
    plan = ledger.commit(16000)
    ledger.confirm(plan, plan.pool_bytes)
    running = ledger.take(25)
    snapshot = ledger.snapshot(running, 25)
    assert measure_occupancy(ledger, {running: 25}).slots == [
        SlotPages(running, True, shared=2, live=1, cached=0, premapped=0, state=3),
        SlotPages(snapshot, False, shared=2, live=0, cached=1, premapped=0, snapshot=3),
    ]


def test_it_shows_a_servers_pages_and_nothing_that_a_client_wrote(vattn, tiny_site):
    llm, site = tiny_site
    llm.reset_prefix_cache()
    (prefix,) = random_prompts([260])  # Four pages' worth would be one large page, unless a slot is premapped by then.
    for end in ([1] * 100, [2] * 100):
        site.ok(
            "/v1/completions", {"prompt": prefix + end, "max_tokens": 1, "request_id": "secret", "cache_salt": "secret"}
        )
    wait_until(lambda: not llm.stats().running)
    engine = site.ok("/status")["engines"]["0"]
    assert [(slot["shared"], slot["cached"]) for slot in engine["slots"] if slot["cached"]] == [(2, 1), (2, 1)]
    assert b"secret" not in site.send("/status")[1]
    status, out, _ = vattn("top", site.url, "--api-key", KEY, "--interval", 0.1)
    assert status == 0
    for text in ("first at http", "ready: 0 running, 0 waiting", "▓ 2 shared  █ 0 live  ▒ 2 cached", "page is 64 KiB"):
        assert text in out
    assert "wants an API key" in vattn("top", site.url)[2]
    assert "needs a vattn server" in vattn("top", f"{site.url}/other")[2]


def test_the_pages_can_be_read_while_requests_come_and_go(tiny_site):
    llm, _ = tiny_site
    engine, seen = llm._frontend.engine, []
    harm_under_load(llm, lambda: seen.extend(engine.occupancy().slots), tokens=100)  # so one reading is under load
    with ThreadPoolExecutor(1) as pool:
        work = pool.submit(llm.generate, [[5] * length for length in range(150, 400, 25)], greedy(40), use_tqdm=False)
        while not work.done():
            seen += engine.occupancy().slots
            time.sleep(0.001)
    assert len(work.result()) == 10
    assert min(map(min, seen)) >= 0
    assert any(slot.running and slot.live and slot.shared for slot in seen)


@pytest.mark.parametrize(("width", "height"), [(80, 24), (200, 50), (20, 5)])
def test_a_view_has_the_rates_between_two_readings_and_fits_the_screen(tiny_site, width, height):
    old = tiny_site[1].ok("/status")["engines"]["0"]
    new = copy.deepcopy(old)
    new["generation_tokens"] += 5000
    new |= {"drafts": 1000, "draft_tokens": 3000, "accepted_tokens": 1500}
    new["time_to_first_token"]["counts"][0] += 90
    new["time_to_first_token"]["counts"][-1] += 10
    pages = {"shared": 9, "live": 900, "cached": 0, "premapped": 1}
    new["slots"] = [{"req_id": n, "running": n < 900, **pages} for n in range(1000)]
    readings = Reading(1, "m", {"0": old}), Reading(3, "[bold]\x1b", {"0": new})
    lines = view("here", *readings, width, height).plain.split("\n")
    text = "\n".join(lines)
    for wanted in ("[bold]  at here", "2,500 output tokens", "first token ≤1ms", "first token >7500s"):
        assert wanted in text
    assert "50% accepted; 3.0 drafted and 2.50 output tokens" in text
    if height > 5:
        assert (len(lines), [line for line in lines if len(line) > width]) == (height, [])
        assert "   0 ▓█" in text
        assert " 900 ▓█" in text
