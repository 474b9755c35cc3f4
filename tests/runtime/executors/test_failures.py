"""A rank's failure reaches the caller with its reason, and the other ranks are stopped."""

import pytest

from tests.runtime.engine.replicas import harm_under_load
from tests.runtime.executors.faults import HANGS, RAISES
from tests.runtime.executors.support import (
    FAULTS,
    is_alive,
    placement_groups,
    rank_process,
    rank_processes,
    split,
)
from tests.support import assert_greedy, greedy, random_prompts, token_ids, wait_until
from vattn import EngineError

pytestmark = pytest.mark.usefixtures("on_ray")


@pytest.mark.parametrize(
    ("backend", "fault", "reason"),
    [("ray", "FailsToLoad", "OSError: a bad disk"), ("mp", "DiesLoading", "its process died")],
)
def test_a_rank_that_cannot_load_is_named_while_the_other_still_loads(tiny, backend, fault, reason):
    with pytest.raises(EngineError, match=f"Rank 1 failed to start: {reason}"):
        split(tiny, backend=backend, attention_backend=f"{FAULTS}:{fault}")


@pytest.mark.parametrize(("harm", "busy_backend", "idle_backend"), [("kill", "mp", "ray"), ("suspend", "ray", "mp")])
def test_a_lost_rank_fails_its_request_and_is_noticed_without_one(tiny, harm, busy_backend, idle_backend):
    """Both engines are harmed together, since noticing a frozen rank takes 10 s."""
    with split(tiny, backend=idle_backend, max_worker_restarts=0) as idle:
        idle.generate([[1, 2, 3]], greedy(2))
        idle_ranks = rank_processes()
        with split(tiny, backend=busy_backend, max_num_seqs=1, max_worker_restarts=0) as busy:
            busy_ranks, lost = set(rank_processes()) - set(idle_ranks), [rank_process(busy, 1), rank_process(idle, 0)]
            stream = busy.stream([1, 2, 3], greedy(500, n=16))
            next(stream)
            for process in lost:
                getattr(process, harm)()
            with pytest.raises(EngineError, match="Rank 1 died or stopped answering"):
                list(stream)
        assert [is_alive(each) for each in busy_ranks] == [False, False]
        wait_until(lambda: not any(map(is_alive, idle_ranks)))
        with pytest.raises(EngineError, match="Rank 0 died or stopped answering"):
            idle.generate([[1, 2, 3]])


def test_lost_actors_are_replaced_and_their_place_is_given_up(tiny):
    with split(tiny, max_num_seqs=1) as llm:
        ranks = rank_processes()
        harm_under_load(llm, rank_process(llm, 1).kill)
        stream = llm.stream([1, 2, 3], greedy(24, n=4))
        result = next(stream)
        for piece in stream:
            result.add(piece)
        assert_greedy(tiny, result)
        assert token_ids([result]) == [[result.outputs[0].token_ids] * 4]
        assert (llm.stats().restarts, len(placement_groups())) == (1, 1)
        assert not any(map(is_alive, ranks))


def test_a_ranks_error_in_a_step_is_shown(tiny):
    with (
        split(tiny, backend="mp", attention_backend=f"{FAULTS}:Faulty", max_worker_restarts=0) as llm,
        pytest.raises(EngineError, match="Rank 1 failed: ArithmeticError: a bad kernel"),
    ):
        llm.generate(random_prompts([RAISES]), greedy())


def test_the_step_timeout_ends_a_step_that_hangs_but_not_a_slow_waking(tiny):
    settings = {"step_timeout": 5, "max_worker_restarts": 0}
    with split(tiny, backend="mp", attention_backend=f"{FAULTS}:SlowToWake", **settings) as llm:
        llm.sleep()
        llm.wake_up()
        assert_greedy(tiny, *llm.generate([[1, 2, 3]], greedy(2)))
        with pytest.raises(EngineError, match="Ranks 0, 1 did not finish a step in 5 s; see --step-timeout"):
            llm.generate(random_prompts([HANGS]), greedy())
