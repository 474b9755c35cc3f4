"""Each memory call of an engine's run fails in turn. The worker is replaced, and every account agrees again."""

import itertools

import pytest

from tests.kvmem.support import Saboteur, kernels_mapped_bytes, system_count
from tests.support import greedy, random_prompts, token_ids, wait_until
from vattn import LLM, EngineError
from vattn.kvmem import MappingError
from vattn.workers.execution import kv_cache, worker

TIGHT = {"page_size": 4096, "kv_cache_memory": 24 * 4096, "max_model_len": 160}  # a page holds 8 tokens


@pytest.fixture
def saboteurs(monkeypatch):
    """One for each worker that starts."""
    made, open_backend = [], worker.open_backend

    def watched(device):
        made.append(Saboteur(backend := open_backend(device), -1, MappingError))
        return backend

    monkeypatch.setattr(worker, "open_backend", watched)
    monkeypatch.setattr(kv_cache, "MIN_SLOTS", 4)
    return made


def run(llm):
    """A large page, a branch from it, growth, and an eviction that trades page sizes."""
    long, other = random_prompts([135, 70])
    return [token_ids(llm.generate([prompt], greedy(3))) for prompt in (long, [*long[:130], 1], other)]


def test_no_request_is_lost_and_the_ledger_the_mappings_and_the_kernel_agree(tiny, saboteurs):
    used, failed = system_count("cpu"), set()
    with LLM(tiny, device="cpu", max_num_seqs=2, eager_allocation=False, **TIGHT) as llm:
        engine, expected = llm._frontend.engine, run(llm)

        def agree():
            ledger, mapper, last = engine._scheduler.ledger, engine._executor._worker._mapper, saboteurs[-1]
            shared_once = sum(last.handles.get(handle, 0) for handle in set(last.mappings.copy().values()))
            behind_slots = sum(slot.size for slot in ledger.slots)
            return (
                ledger.table.mappings == len(last.mappings) == len(mapper._mapped)
                and ledger.table.mapped_bytes == shared_once
                and behind_slots == kernels_mapped_bytes(mapper)
                and ledger.grant.confirmed_bytes
                == llm.stats().pool_bytes
                == sum(last.handles.copy().values())
                == used()
            )

        for nth in itertools.count():
            llm.reset_prefix_cache()
            saboteur = saboteurs[-1]
            saboteur.left = nth
            assert run(llm) == expected
            saboteur.left = -1
            if not saboteur.failed:
                break
            failed.add(saboteur.failed)
            wait_until(lambda nth=nth: llm.stats().restarts == nth + 1)
            assert saboteur.handles == saboteur.mappings == {}
            wait_until(agree)
    assert failed == {"create", "release", "map", "unmap"}
    assert used() == 0


@pytest.mark.parametrize("restarts", [0, 1])
def test_a_failed_call_leaves_nothing_whether_or_not_the_worker_is_replaced(tiny, saboteurs, device, restarts):
    with LLM(tiny, device=device, dtype="float32", max_num_seqs=2, max_worker_restarts=restarts) as llm:
        saboteurs[0].left = 1
        if restarts:
            assert run(llm) == run(llm)
            assert llm.stats().restarts == 1
        else:
            with pytest.raises(EngineError, match="A memory call failed: injected"):
                run(llm)
    assert [(each.handles, each.mappings) for each in saboteurs] == [({}, {})] * (1 + restarts)
