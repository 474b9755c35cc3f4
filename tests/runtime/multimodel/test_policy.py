"""The policy on a simulated clock: single decisions, and random traffic."""

import heapq
import itertools
import random
from collections import Counter

import pytest

from vattn.runtime.multimodel.policy import Admit, Model, Policy, Sleep, State, Wake

TURN, TICK = 5.0, 0.25
GPU = frozenset({"cuda:0"})


def models_of(*sizes, awake, budget, host=1000):
    models = [Model(GPU, size, size, state=State.AWAKE if n < awake else State.ASLEEP) for n, size in enumerate(sizes)]
    return Policy(models, {"cuda:0": budget}, host, TURN), *models


def test_the_model_that_has_been_idle_longest_leaves_at_once():
    policy, a, b, c, d = models_of(1, 1, 1, 1, awake=3, budget=3)
    a.running, b.idle_since, c.idle_since = 1, 8, 7
    policy.call_arrived(d, 10)
    assert policy.decide(10) == [Sleep(c, 1, [])]
    assert policy.decide(10) == []
    c.state = State.ASLEEP
    assert policy.decide(10) == [Wake(d)]
    policy.woke(d, 11, 1)
    assert (policy.decide(11), d.running, d.waiting) == ([Admit(d)], 1, 0)


def test_a_pause_shorter_than_a_wake_does_not_cost_a_model_its_place():
    policy, a, b = models_of(1, 1, awake=1, budget=1)
    policy.woke(a, 10, 1)
    policy.call_arrived(b, 10)
    assert (policy.decide(10.9), policy.decide(11)) == ([], [Sleep(a, 1, [])])


def test_a_small_idle_model_stays_if_the_large_one_must_leave_anyway():
    policy, small, large, wanted = models_of(1, 8, 8, awake=2, budget=9)
    small.idle_since, large.idle_since = 1, 2
    policy.call_arrived(wanted, 10)
    assert policy.decide(10) == [Sleep(large, 1, [])]


def test_a_long_request_holds_up_only_its_own_model():
    policy, slow, busy, wanted = models_of(1, 1, 1, awake=2, budget=2)
    slow.running, busy.running = 1, 9
    policy.call_arrived(wanted, 0)
    for now, draining in [(TURN - 1, []), (TURN, [slow]), (2 * TURN - 1, [slow]), (2 * TURN, [slow, busy])]:
        assert policy.decide(now) == []
        assert [each for each in policy.models if each.state is State.DRAINING] == draining
    policy.call_arrived(slow, 2 * TURN)
    busy.running = 0
    assert policy.decide(11) == [Sleep(busy, 1, [])]
    busy.state = State.ASLEEP
    assert policy.decide(11) == [Wake(wanted), Admit(slow)]


def test_a_drain_ends_when_the_waiting_client_leaves():
    policy, a, b = models_of(1, 1, awake=1, budget=1)
    a.running = 1
    policy.call_arrived(b, 0)
    policy.decide(TURN)
    policy.call_arrived(a, TURN)
    assert policy.decide(TURN) == []
    b.waiting = 0
    assert policy.decide(TURN) == [Admit(a)]


def test_a_failed_wake_is_tried_with_fewer_neighbors_until_it_has_failed_alone():
    policy, a, b = models_of(1, 1, awake=1, budget=2)
    policy.call_arrived(b, 0)
    assert policy.decide(0) == [Wake(b)]
    assert policy.wake_failed(b, neighbors=1)
    assert policy.decide(0) == [Sleep(a, 1, [])]
    a.state = State.ASLEEP
    assert policy.decide(0) == [Wake(b)]
    assert not policy.wake_failed(b, neighbors=0)
    assert not policy.wake_failed(b, neighbors=1)


def test_host_memory_goes_to_the_first_models_and_later_to_those_that_come_back():
    policy, a, b, c = models_of(1, 1, 1, awake=0, budget=1, host=1)
    policy.plan_copies()
    assert [each.host_bytes for each in policy.models] == [1, 0, 0]
    a.idle_since = 1
    assert policy.put_to_sleep(b, 2) == Sleep(b, 2)
    a.idle_since = 3  # They are used in rotation.
    assert policy.put_to_sleep(b, 4) == Sleep(b, 2)
    assert policy.put_to_sleep(b, 6) == Sleep(b, 1, [a])
    assert (a.host_bytes, b.host_bytes, c.host_bytes) == (0, 1, 0)


def test_models_that_all_fit_take_no_host_memory():
    policy, a, b = models_of(1, 1, awake=0, budget=2)
    policy.plan_copies()
    assert (a.host_bytes, b.host_bytes) == (0, 0)


class Simulation:
    """Runs calls against a policy, and checks both budgets after every event."""

    LONGEST_CALL, LONGEST_WAKE, SLEEP = 4.0, 1.0, 0.125

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        gpus = ["cuda:0", "cuda:1"][: rng.choice([1, 1, 2])]
        sizes = [rng.randint(1, 8) for _ in range(rng.randint(2, 7))]
        devices = [frozenset(rng.sample(gpus, rng.randint(1, len(gpus)))) for _ in sizes]
        self.models = [
            Model(on, size, size * len(on), state=State.ASLEEP) for on, size in zip(devices, sizes, strict=True)
        ]
        budget = rng.randint(max(sizes), max(sum(sizes) - 1, max(sizes)))
        self.policy = Policy(self.models, dict.fromkeys(gpus, budget), rng.randint(0, sum(sizes)), TURN)
        self.policy.plan_copies()
        self.now, self._events, self._order = 0.0, [], itertools.count()
        self.arrivals = {model: [] for model in self.models}
        self.longest_wait, self.wakes, self.stays = 0.0, Counter(), []

    def after(self, seconds, event, *args):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), event, args))

    def call(self, model, when_done=lambda: None):
        self.policy.call_arrived(model, self.now)
        self.arrivals[model].append((self.now, when_done))

    def run(self):
        self.after(TICK, self._tick)
        while self._events:
            self.now, _, event, args = heapq.heappop(self._events)
            assert self.now < 10_000, "some call is never admitted"
            event(*args)
            for action in self.policy.decide(self.now):
                self._carry_out(action)
            holders = [each for each in self.models if each.state is not State.ASLEEP]
            for device, budget in self.policy.max_awake_bytes.items():
                assert sum(each.weight_bytes for each in holders if device in each.devices) <= budget
            assert sum(each.host_bytes for each in self.models) <= self.policy.max_host_bytes

    def _tick(self):
        if self._events or any(self.arrivals.values()):
            self.after(TICK, self._tick)

    def _carry_out(self, action):
        model = action.model
        match action:
            case Admit():
                for arrived, when_done in self.arrivals[model]:
                    self.longest_wait = max(self.longest_wait, self.now - arrived)
                    self.after(self.rng.uniform(0, self.LONGEST_CALL), self._finish, model, when_done)
                self.arrivals[model] = []
            case Wake():
                self.wakes[model] += 1
                seconds = self.rng.uniform(0.25, self.LONGEST_WAKE)
                self.after(seconds, lambda: self.policy.woke(model, self.now, seconds))
            case Sleep():
                assert not model.running
                self.stays.append((self.now, self.now - model.awake_since, model.wake_seconds))
                self.after(self.SLEEP, setattr, model, "state", State.ASLEEP)

    def _finish(self, model, when_done):
        self.policy.call_finished(model, self.now)
        when_done()

    @property
    def wait_bound(self):
        """Each model ahead in line may have to wait for a turn, and to drain the others, before it wakes."""
        switch = 2 * TURN + 2 * self.LONGEST_CALL + self.SLEEP + self.LONGEST_WAKE + 4 * TICK
        return len(self.models) * switch


@pytest.mark.parametrize("seed", range(15))
def test_no_model_starves_under_skewed_traffic(seed):
    simulation = Simulation(seed)
    rng, at = simulation.rng, 0.0
    shares = [1 / rank ** rng.choice([0, 1, 3]) for rank in range(1, len(simulation.models) + 1)]
    rate = rng.choice([0.3, 1, 3])
    while (at := at + rng.expovariate(rate)) < 300:
        simulation.after(at, simulation.call, rng.choices(simulation.models, shares)[0])
    simulation.run()
    assert not any(simulation.arrivals.values())
    assert simulation.longest_wait <= simulation.wait_bound
    assert all(stay >= wake_seconds for _, stay, wake_seconds in simulation.stays)


@pytest.mark.parametrize("seed", range(15))
def test_models_that_are_always_in_use_all_get_turns_and_switch_at_most_once_a_turn(seed):
    simulation, end = Simulation(seed), 300

    def client(model):
        if simulation.now < end:
            simulation.call(model, lambda: simulation.after(simulation.rng.uniform(0, 0.2), client, model))

    for model in simulation.models:
        for _ in range(simulation.rng.choice([1, 1, 4])):
            simulation.after(0, client, model)
    simulation.run()
    assert simulation.longest_wait <= simulation.wait_bound
    assert all(stay >= TURN for now, stay, _ in simulation.stays if now < end)
    assert all(1 <= simulation.wakes[model] <= end / TURN + 2 for model in simulation.models)
