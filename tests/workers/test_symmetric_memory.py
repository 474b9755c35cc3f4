"""The choice between torch's symmetric-memory all-reduce and NCCL. Threads stand in for the ranks and their GPUs."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from tests.support import assert_greedy, greedy
from vattn import LLM
from vattn.workers.shard import Shard
from vattn.workers.transport import symmetric_memory
from vattn.workers.transport.symmetric_memory import MAX_BYTES, may_suit, open_symmetric_all_reduce

BF16, CPU = torch.bfloat16, torch.device("cpu")


def on_one_node(*gpus):
    return [("a", gpu) for gpu in gpus]


@pytest.mark.parametrize(
    ("gpus", "dtype", "suits"),
    [
        (on_one_node(0, 1), BF16, True),
        (on_one_node(*range(8)), torch.float32, True),
        (on_one_node(0, 1), torch.float16, False),
        (on_one_node(0), BF16, False),
        (on_one_node(0, 1, 2), BF16, False),
        (on_one_node(0, 0), BF16, False),
        (on_one_node(None, None), BF16, False),
        ([("a", 0), ("b", 1)], BF16, False),
    ],
)
def test_it_is_tried_only_for_ranks_with_their_own_gpus_on_one_node(gpus, dtype, suits):
    assert may_suit(gpus, dtype) == suits


class TwoRanks:
    """Rank 1 has the `fault`. A collective that only one rank joins breaks the barrier, and so fails the test."""

    def __init__(self, monkeypatch, fault=None):
        self.fault, self.calls = fault, []  # the collectives of rank 0
        self._own, self._barrier, self._parts = threading.local(), threading.Barrier(2, timeout=60), {}
        stand_in = SimpleNamespace(empty=self._empty, rendezvous=lambda *_: self._raise_at("rendezvous"))
        monkeypatch.setattr(symmetric_memory, "symmetric", stand_in)
        monkeypatch.setattr(symmetric_memory, "_has_atomics", lambda *_: not self._has("pcie"))
        monkeypatch.setattr(torch.ops.symm_mem, "two_shot_all_reduce_", self._two_shot, raising=False)
        monkeypatch.setattr(dist, "group", SimpleNamespace(WORLD=SimpleNamespace(group_name="0")))
        monkeypatch.setattr(dist, "get_rank", lambda: self._own.rank)
        monkeypatch.setattr(dist, "all_reduce", lambda x: self._sum("nccl", x))

    def run(self, work):
        def as_rank(rank):
            self._own.rank = rank
            return work(rank)

        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(as_rank, range(2)))

    def open(self):
        return self.run(lambda _: open_symmetric_all_reduce(on_one_node(0, 1), BF16, CPU))

    def _has(self, fault):
        return (self._own.rank, self.fault) == (1, fault)

    def _raise_at(self, fault):
        if self._has(fault):
            raise RuntimeError(f"no {fault}")

    def _empty(self, *shape, **options):
        self._raise_at("memory")
        return torch.empty(*shape, **options)

    def _two_shot(self, x, *_):
        self._sum("symmetric", x)
        if self._has("sum") and x.nbytes == MAX_BYTES:
            x[-1] += 1

    def _sum(self, kind, x):
        self._parts[self._own.rank] = kind, x.clone()
        self.calls += [kind] * (self._own.rank == 0)
        self._barrier.wait()
        (first_kind, first), (second_kind, second) = self._parts.values()
        assert first_kind == second_kind
        x.copy_(first + second)
        self._barrier.wait()


@pytest.mark.parametrize(
    ("fault", "warning"),
    [("pcie", None), ("memory", "no memory"), ("rendezvous", "no rendezvous"), ("sum", "differs from NCCL's")],
)
def test_a_fault_on_one_rank_leaves_all_on_nccl(monkeypatch, caplog, fault, warning):
    assert TwoRanks(monkeypatch, fault).open() == [None, None]
    assert warning in caplog.text if warning else "NCCL" not in caplog.text


@pytest.mark.parametrize(
    ("shape", "dtype", "kind"),
    [
        ((3, 8), BF16, "symmetric"),
        ((64, 8192), BF16, "symmetric"),
        ((65, 8192), BF16, "nccl"),
        ((3, 5), BF16, "nccl"),
        ((0, 8), BF16, "nccl"),
        ((3, 8), torch.float32, "nccl"),
    ],
)
def test_only_small_aligned_sums_leave_nccl(monkeypatch, shape, dtype, kind):
    ranks = TwoRanks(monkeypatch)
    shards = [Shard(rank, 2, small_all_reduce=each) for rank, each in enumerate(ranks.open())]
    ranks.calls.clear()
    sums = ranks.run(lambda rank: shards[rank].all_reduce(torch.full(shape, rank + 1, dtype=dtype)))
    assert ranks.calls == [kind]
    assert all(torch.equal(each, torch.full(shape, 3, dtype=dtype)) for each in sums)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_pass_the_check_and_give_the_right_tokens_in_graphs(tiny, capfd):
    ranks = {"tensor_parallel_size": 2, "distributed_executor_backend": "mp"}
    with LLM(tiny, device="cuda", dtype="float32", max_num_seqs=4, kv_cache_memory="256MiB", **ranks) as llm:
        assert_greedy(tiny, *llm.generate([[1, 2, 3]], greedy()))
    assert "symmetric memory has failed" not in capfd.readouterr().err
