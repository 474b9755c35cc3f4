import signal
import subprocess
import sys
import threading

import pytest
import torch

from tests.kvmem.support import FRUGAL, PAGE, PAGE_TOKENS, fill, is_intact, open_cache, system_count
from tests.support import wait_until
from vattn.kvmem import KVCache, OutOfMemoryError
from vattn.kvmem.pool import MARGIN

LAYOUTS = pytest.mark.parametrize("layout", ["interleaved", "per-layer"])
PAGE_TABLES = {"cpu": 0, "cuda": 8 << 20}  # the driver's own, which its count includes


def spy(cache, name):
    """The list that gets the arguments of each such back-end call."""
    backend, calls = cache._mapper.backend, []
    real = getattr(backend, name)
    setattr(backend, name, lambda *arguments: (calls.append(arguments), real(*arguments))[1])
    return calls


@LAYOUTS
def test_a_request_starts_at_its_req_id_times_the_slot_size(device, layout):
    with open_cache(device, layout=layout) as cache:
        token_bytes = PAGE[device] // PAGE_TOKENS // (1 if layout == "interleaved" else 4)
        for plane in (*cache.keys, *cache.values):
            assert plane.shape[:3] == (3, 512, 2)
            assert plane.stride(1) * plane.itemsize == token_bytes
            assert [plane[req_id].data_ptr() - plane.data_ptr() for req_id in range(3)] == [
                req_id * 512 * token_bytes for req_id in range(3)
            ]
            assert plane.is_contiguous() == (layout == "per-layer")
        assert cache.mapped_bytes == 0


@LAYOUTS
@pytest.mark.parametrize("pages", [1, 3])
def test_requests_keep_their_data_as_they_grow_side_by_side(device, layout, pages):
    # Three layers, so that a token's size does not divide a page.
    with open_cache(device, layers=3, layout=layout, page_size=pages * PAGE[device]) as cache:
        lengths = {cache.take(): 0 for _ in range(3)}
        for added in (1, 9, 1, 1, 40, 1):
            before, lengths = lengths, {req_id: length + added * (req_id + 1) for req_id, length in lengths.items()}
            cache.step(lengths)
            for req_id, length in lengths.items():
                fill(cache, req_id, length, start=before[req_id])
        assert all(is_intact(cache, req_id, length) for req_id, length in lengths.items())
        assert cache.mapped_bytes % (pages * PAGE[device]) == 0


def test_whole_tiles_can_be_read(device):
    with open_cache(device, tile=64, **FRUGAL) as cache:
        req_id = cache.take()
        cache.step({req_id: 65})
        assert cache.mapped_bytes == 128 // PAGE_TOKENS * PAGE[device]
        fill(cache, req_id, 128)
        assert is_intact(cache, req_id, 128)


@LAYOUTS
def test_pages_behind_a_window_go_back_and_the_slot_can_be_used_again(device, layout):
    with open_cache(device, windows=[24, 24], max_requests=1, layout=layout, eager_allocation=False) as cache:
        for _ in range(2):
            req_id = cache.take()
            for length in range(20, 500, 20):
                cache.step({req_id: length})
                fill(cache, req_id, length, start=length - 20)
                assert is_intact(cache, req_id, length, start=max(length - 20 - 24, 0))
            assert cache.mapped_bytes <= (4 if layout == "interleaved" else 8) * PAGE[device]
            cache.free(req_id)


def test_a_global_layer_does_not_pin_a_windowed_layers_pages(device):
    with open_cache(device, windows=[None, 32], **FRUGAL) as cache:
        req_id = cache.take()
        cache.step({req_id: 1})
        cache.keys[0][req_id, 0] = 7
        cache.step({req_id: 320})
        cache.step({req_id: 321})
        assert cache.mapped_bytes == (11 + 2) * PAGE[device]  # of 32 tokens each
        assert (cache.keys[0][req_id, 0] == 7).all()


@pytest.mark.parametrize("on", [True, False])
def test_background_mapping_maps_the_next_page_before_it_is_asked_for(device, on):
    with open_cache(device, **FRUGAL | {"background_mapping": on}) as cache:
        req_id, maps = cache.take(), spy(cache, "map")
        for length in range(1, PAGE_TOKENS + 1):
            cache.step({req_id: length})
        cache._confirm()
        assert len(maps) == (2 if on else 1)
        cache.step({req_id: PAGE_TOKENS + 1})
        assert len(maps) == 2


def test_a_step_does_not_wait_for_background_mapping(device):
    with open_cache(device, **FRUGAL | {"background_mapping": True}) as cache:
        req_id, backend, stepped, waited = cache.take(), cache._mapper.backend, threading.Event(), []
        cache.step({req_id: PAGE_TOKENS - 1})
        real = backend.map
        backend.map = lambda *arguments: (waited.append(stepped.wait(60)), real(*arguments))
        cache.step({req_id: PAGE_TOKENS})
        stepped.set()
        cache.step({req_id: PAGE_TOKENS + 1})
        assert waited == [True]


@pytest.mark.parametrize("on", [True, False])
def test_deferred_reclamation_hands_pages_to_the_next_request(device, on):
    with open_cache(device, **FRUGAL | {"deferred_reclamation": on}) as cache:
        req_id = cache.take()
        cache.step({req_id: 4 * PAGE_TOKENS})
        cache.free(req_id)
        assert cache.mapped_bytes == (4 * PAGE[device] if on else 0)
        maps = spy(cache, "map")
        cache.step({cache.take(): 5 * PAGE_TOKENS})
        assert len(maps) == (1 if on else 5)


@pytest.mark.parametrize("on", [True, False])
def test_eager_allocation_has_a_slot_ready_for_a_new_request(device, on):
    with open_cache(device, **FRUGAL | {"eager_allocation": on}) as cache:
        first = cache.take()
        for length in (1, 2, 3):
            cache.step({first: length})
        maps, second = spy(cache, "map"), cache.take()
        cache.step({second: 2 * PAGE_TOKENS})
        start, end = cache.keys[0][second].data_ptr(), cache.keys[0][second, -1].data_ptr()
        assert sum(start <= address < end for address, _, _ in maps) == (0 if on else 2)


def test_idle_pages_give_way_and_then_a_step_is_refused(device):
    with open_cache(device, max_memory=6 * PAGE[device]) as cache:
        first, second = cache.take(), cache.take()
        cache.step({first: 4 * PAGE_TOKENS, second: 2 * PAGE_TOKENS})
        fill(cache, second, 2 * PAGE_TOKENS)
        with pytest.raises(OutOfMemoryError, match="does not fit"):
            cache.step({second: 3 * PAGE_TOKENS})
        cache.free(first)
        cache.step({second: 6 * PAGE_TOKENS})
        assert is_intact(cache, second, 2 * PAGE_TOKENS)


def test_a_step_that_the_device_refuses_leaves_no_memory_held():
    used = system_count("cpu")
    with open_cache("cpu", **FRUGAL) as cache:
        req_id, cache._mapper.backend.memory = cache.take(), lambda: (MARGIN + 10 * PAGE["cpu"] - used(), 2**40)
        with pytest.raises(OutOfMemoryError, match="can have 80 KiB"):
            cache.step({req_id: 11 * PAGE_TOKENS})
        assert used() == 0
        cache.step({req_id: 10 * PAGE_TOKENS})


def test_the_systems_count_follows_the_live_tokens(device):
    used = system_count(device)

    def holds(pages):
        return abs(used() - pages * PAGE[device]) <= PAGE_TABLES[device]

    with open_cache(device, **FRUGAL) as cache:
        assert holds(0)
        first, second = cache.take(), cache.take()
        cache.step({first: 20 * PAGE_TOKENS, second: 1})
        assert holds(21)
        cache.step({second: 30 * PAGE_TOKENS + 1})
        assert holds(51)
        cache.free(first)
        assert holds(31)
    assert holds(0)


def test_a_dropped_cache_gives_back_its_memory_and_its_thread(device):
    used, threads = system_count(device), set(threading.enumerate())
    cache = open_cache(device)
    cache.step({cache.take(): 30 * PAGE_TOKENS})
    assert used() >= 30 * PAGE[device] - PAGE_TABLES[device]
    del cache
    assert used() <= PAGE_TABLES[device]
    assert set(threading.enumerate()) <= threads


def test_a_page_is_unmapped_only_after_the_work_before_it():
    with open_cache("cpu", **FRUGAL | {"background_mapping": True}) as cache:
        req_id, waiting, finished = cache.take(), threading.Event(), threading.Event()
        cache.step({req_id: 1})
        cache.step({})  # its slot may still be read after a step that does not name it
        unmaps, mark = spy(cache, "unmap"), cache._mapper.backend.mark()
        mark.synchronize = lambda: (waiting.set(), finished.wait(60))
        cache._mapper.backend.mark = lambda: mark
        cache.free(req_id)
        wait_until(lambda: waiting.is_set() or unmaps)
        early = list(unmaps)
        finished.set()
        cache._confirm()
        assert (early, len(unmaps)) == ([], 1)


@pytest.mark.gpu
def test_a_slot_can_be_freed_under_a_running_kernel():
    with open_cache("cuda", **FRUGAL | {"background_mapping": True}) as cache:
        req_id = cache.take()
        cache.step({req_id: 40})
        cache.keys[0][req_id, :40] = 3
        read = cache.keys[0][req_id, :40].clone().zero_()  # loading a kernel or allocating later could synchronize
        unmaps = spy(cache, "unmap")
        torch.cuda._sleep(2_000_000_000)  # cycles: about a second
        read.copy_(cache.keys[0][req_id, :40])
        cache.free(req_id)
        assert not torch.cuda.current_stream().query(), "free waited for the kernel"
        wait_until(lambda: unmaps)
        assert torch.cuda.current_stream().query()
        assert (read == 3).all()


def test_a_stray_read_faults():
    script = """
import resource
from vattn.kvmem import KVCache
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
cache = KVCache(layers=1, kv_heads=1, head_dim=512, max_requests=1, max_tokens=64, page_size=4096)
cache.step({cache.take(): 4})
print(cache.keys[0][0, :4].sum().item(), flush=True)
print(cache.keys[0][0, 40].sum().item())
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (-signal.SIGSEGV, "0.0\n")


def test_the_default_page_lets_a_request_reach_max_tokens_within_the_mapping_limit():
    with KVCache(layers=32, kv_heads=8, head_dim=128, max_requests=1, max_tokens=2**17, layout="per-layer") as cache:
        ledger = cache._ledger
        assert ledger.geometry.bytes_for(2**17) // ledger.geometry.page_bytes <= ledger.max_mappings


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layers": 0}, "at least 1"),
        ({"layout": "paged"}, "layout must be"),
        ({"windows": [8]}, "each of the 2 layers"),
        ({"page_size": 5000}, "multiple of"),
        ({"max_memory": "plenty"}, "not a size"),
        ({"max_requests": 2**30}, "addresses for"),
    ],
)
def test_a_bad_setting_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        open_cache("cpu", **changes)


def test_a_misuse_is_refused():
    with open_cache("cpu", max_requests=1) as cache:
        cache.step({cache.take(): 5})
        for call, message in [
            (cache.take, "are taken"),
            (lambda: cache.free(1), "not taken"),
            (lambda: cache.step({0: 4}), "cannot be stepped"),
            (lambda: cache.step({0: 513}), "cannot be stepped"),
        ]:
            with pytest.raises(ValueError, match=message):
                call()
    with pytest.raises(ValueError, match="closed"):
        cache.step({0: 6})
