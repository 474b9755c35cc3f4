import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import assert_greedy, greedy, random_prompts, save_random_llama
from vattn import LLM
from vattn.kvmem import OutOfMemoryError
from vattn.kvmem import pool as pools
from vattn.kvmem.backends.host import HostBackend
from vattn.kvmem.geometry import PAGE_SIZES, PAGES_PER_HUGE, PAGES_PER_LARGE
from vattn.kvmem.pool import Pool

PAGE = 4096


@pytest.mark.parametrize("spare_device_pages", [0, 3, 21, 1000])
@given(pages=st.integers(0, 200), moves=st.lists(st.sampled_from([*PAGE_SIZES, None]), max_size=40))
def test_any_page_that_fits_the_free_bytes_can_be_taken_and_the_pools_size_stays(spare_device_pages, pages, moves):
    with contextlib.closing(SharedDevice()) as backend:
        pool, taken = Pool(backend, PAGE), []
        pool.resize(pages * PAGE)
        backend.room = spare_device_pages * PAGE
        for move in moves:
            if move is None and taken:
                pool.give(*taken.pop(0))
            elif move and (pages - move) * PAGE >= sum(size for _, size in taken):
                taken.append((pool.take(move * PAGE), move * PAGE))
            assert pool.size == pages * PAGE
        assert len(set(taken)) == len(taken)


class SharedDevice(HostBackend):
    """It has `available_bytes` for more pages. While it is `grabbing`, another process takes whatever is released."""

    room, grabbing = 1 << 30, False

    def create(self, size):
        if size > self.room:
            raise OutOfMemoryError
        self.room -= size
        return super().create(size)

    def release(self, handle, size):
        self.room += 0 if self.grabbing else size
        super().release(handle, size)


@pytest.mark.parametrize(
    ("pages", "room", "grabbing"),
    [(1, PAGES_PER_LARGE, True), (PAGES_PER_HUGE, PAGES_PER_HUGE, True), (1, 0, False), (PAGES_PER_HUGE, 3, False)],
)
def test_page_sizes_are_exchanged_though_another_process_takes_what_is_released_or_fills_the_device(
    monkeypatch, pages, room, grabbing
):
    monkeypatch.setattr(pools, "EXCHANGE_TIMEOUT_SECONDS", 0)
    with contextlib.closing(SharedDevice()) as backend:
        pool = Pool(backend, PAGE)
        pool.resize(PAGES_PER_HUGE * PAGE)
        backend.room, backend.grabbing = room * PAGE, grabbing
        pool.take(pages * PAGE)
        assert pool.size == PAGES_PER_HUGE * PAGE


@pytest.mark.parametrize("shared", [1024, 1000])
def test_branches_of_a_long_prompt_take_few_calls(tmp_path, monkeypatch, shared):
    """A page is 2 tokens here, and a huge one 128."""
    model = save_random_llama(tmp_path, head_dim=64, max_position_embeddings=2048, initializer_range=0.1)
    (prompt,) = random_prompts([1100])
    with LLM(model, device="cpu", page_size=PAGE, eager_allocation=False, max_num_batched_tokens=300) as llm:
        llm.generate(prompt, greedy(1))
        calls, real = [], HostBackend.map
        monkeypatch.setattr(HostBackend, "map", lambda *call: calls.append(call) or real(*call))
        (result,) = llm.generate([*prompt[:shared], 1, 2], greedy(2))
    assert result.num_cached_tokens == shared
    assert_greedy(model, result)
    assert len(calls) <= 1024 // 128 + PAGES_PER_LARGE
