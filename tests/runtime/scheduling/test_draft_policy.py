"""The number of drafts follows the load and the acceptance, on a model of a GPU."""

import random
from collections import Counter

import pytest

from vattn.protos.worker_pb2 import Step, StepResult
from vattn.runtime.api.http.metrics import Snapshot
from vattn.runtime.engine.data_parallel import _add_stats
from vattn.runtime.scheduling.draft_policy import DraftPolicy
from vattn.runtime.scheduling.stats import Stats


def seconds(requests, drafts):
    """Up to 100 rows, a step is bound by reading the weights. Each draft also costs a pass of the drafter."""
    return 0.01 * max(1, requests * (1 + drafts) / 100) + 0.0005 * drafts


def run(policy, requests, acceptance, steps):
    """How often each number was chosen, and the speed relative to that without drafts. Two steps are in flight."""
    rng, chosen, tokens, total, drafts = random.Random(0), Counter(), 0, 0.0, policy.choose(requests)
    for _ in range(steps):
        following = policy.choose(requests)
        counts = [next((n for n in range(drafts) if rng.random() >= acceptance), drafts) + 1 for _ in range(requests)]
        step = Step(counts=[1 + drafts] * requests, drafts=[drafts] * requests)
        policy.record(step, StepResult(counts=counts, seconds=seconds(requests, drafts)), [True] * requests)
        chosen[drafts] += 1
        tokens, total, drafts = tokens + sum(counts), total + seconds(requests, drafts), following
    return chosen, tokens / total / (requests / seconds(requests, 0))


@pytest.mark.parametrize(("requests", "acceptance", "best"), [(1, 0.8, 3), (50, 0.7, 1), (120, 0.7, 0), (4, 0, 0)])
def test_it_settles_on_the_fastest_number_and_costs_little_where_that_is_none(requests, acceptance, best):
    policy = DraftPolicy(3, True, Stats())
    run(policy, requests, acceptance, 100)
    chosen, speed = run(policy, requests, acceptance, 400)
    assert chosen[best] > 360
    assert speed > 0.97


@pytest.mark.parametrize(("requests", "acceptance", "least_speed"), [(24, 0.8, 2.3), (256, 0.8, 0.92), (1, 0, 0.92)])
def test_the_first_steps_of_a_new_size_of_batch_lose_little_to_trials(requests, acceptance, least_speed):
    assert run(DraftPolicy(3, True, Stats()), requests, acceptance, 100)[1] > least_speed


def test_it_drafts_again_when_the_traffic_becomes_predictable():
    policy = DraftPolicy(3, True, Stats())
    run(policy, 2, 0, 300)
    run(policy, 2, 0.9, 400)
    assert run(policy, 2, 0.9, 100)[0][3] > 90


@pytest.mark.parametrize(("requests", "acceptance"), [(50, 0), (120, 0.7)])
def test_trials_that_lose_much_become_rare(requests, acceptance):
    policy = DraftPolicy(3, True, Stats())
    run(policy, requests, acceptance, 100)
    assert run(policy, requests, acceptance, 900)[1] > 0.996


def test_a_trial_that_wins_is_soon_repeated_until_it_outweighs_the_old_traffic():
    policy = DraftPolicy(1, True, Stats())
    for _ in range(100):
        for drafts in 0, 1:
            step = Step(counts=[1 + drafts] * 70, drafts=[drafts] * 70)
            policy.record(step, StepResult(counts=[1] * 70, seconds=seconds(70, drafts)), [True] * 70)
    run(policy, 70, 0.9, 700)
    assert policy.best(70) == 1


def test_a_step_in_which_few_requests_had_drafts_does_not_make_drafts_look_cheap():
    policy = DraftPolicy(1, True, Stats())
    for drafted in 0, 10:
        drafts = [1] * drafted + [0] * (200 - drafted)
        counts = [1 + each for each in drafts]
        result = StepResult(counts=counts, seconds=seconds(sum(counts), 0))
        policy.record(Step(counts=counts, drafts=drafts), result, [True] * 200)
    assert policy.best(200) == 0


def test_a_pinned_number_yields_only_to_the_limit_on_rows():
    policy = DraftPolicy(3, False, Stats())
    assert run(policy, 120, 0, 20)[0] == {3: 20}
    assert [policy.choose(requests) for requests in (128, 129, 256, 257, 2000)] == [3, 2, 1, 0, 0]


def test_vllms_metrics_count_the_drafts_of_requests_that_still_run():
    stats = Stats()
    assert b"spec_decode" not in Snapshot("m", {"0": Stats(token_bytes=1)}, "s", {}).render()
    stats.token_bytes, step = 1, Step(counts=[4, 3, 1, 4], drafts=[3, 2, 0, 3])
    DraftPolicy(3, True, stats).record(step, StepResult(counts=[3, 2, 1, 4]), [True, True, True, False])
    lines = Snapshot("m", {"0": stats}, "s", {}).render().decode().splitlines()
    values = [line.split()[1] for line in lines if line.startswith("vllm:spec_decode_num_")]
    names = {line.split("{")[0].removeprefix("vllm:spec_decode_num_") for line in lines if line.startswith("vllm:spec")}
    assert names == {"drafts_total", "draft_tokens_total", "accepted_tokens_total", "accepted_tokens_per_pos_total"}
    assert list(map(float, values)) == [2, 5, 3, 2, 1, 0]
    _add_stats(stats, Stats(accepted_by_position=[5, 3, 1]))  # another replica's
    assert stats.accepted_by_position == [7, 4, 1]
