"""While steps only decode in CUDA graphs, the loop runs on the worker's thread. A stand-in here replays the graphs."""

import threading
from types import SimpleNamespace

import pytest
import torch

from tests.support import greedy, random_prompts, token_ids, wait_until
from tests.workers.speculation.test_same_tokens import ReplayableSdpa, skipping_padding
from vattn import LLM, SamplingParams
from vattn.kvmem.errors import MappingError
from vattn.runtime.errors import EngineError
from vattn.runtime.scheduling.scheduler import Scheduler
from vattn.workers.execution import worker
from vattn.workers.execution.graphs import Graphs
from vattn.workers.execution.runner import Runner
from vattn.workers.kernels import reference
from vattn.workers.sampling import sampler

LIMITS = {"max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 32, "kv_cache_memory": "16MiB"}
PROMPTS = random_prompts([5, 40, 2, 30, 7, 11])


class ReplayedGraphs(Graphs):
    """A replay calls the captured function, which reads the graph's own input buffer."""

    def __init__(self, shapes, like):
        self.shapes, self._out, self._graphs = shapes, like.new_empty(shapes.max_requests, like.shape[-1]), {}

    def _capture(self, work):
        return SimpleNamespace(replay=work)


@pytest.fixture
def with_graphs(tiny, monkeypatch):
    monkeypatch.setattr(reference, "rope_and_cache", skipping_padding)
    monkeypatch.setattr("vattn.workers.execution.runner.Graphs", ReplayedGraphs)
    monkeypatch.setattr(sampler, "download", torch.clone)

    def start(**settings):
        monkeypatch.setattr(worker, "Runner", RunnerWithGraphs)
        backend = f"{ReplayableSdpa.__module__}:ReplayableSdpa"
        return LLM(tiny, device="cpu", attention_backend=backend, **LIMITS | settings)

    return start


class RunnerWithGraphs(Runner):
    def __init__(self, model, attention, graph_requests, graph_tokens):
        super().__init__(model, attention, LIMITS["max_num_seqs"], graph_tokens)


def before_each(monkeypatch, owner, method, call):
    plain = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda self, *given: (call(*given), plain(self, *given))[1])


def test_the_tokens_are_those_of_an_engine_without_graphs(tiny, with_graphs, monkeypatch):
    """Requests end and take over each other's reqIds one by one, so the loop moves between the threads often."""
    settings = [{"temperature": 0}, {}, {"top_k": 3}, {"top_p": 0.7}, {"logprobs": 1}, {"allowed_token_ids": [3, 4, 5]}]
    params = [SamplingParams(**each, seed=n, max_tokens=9 + 5 * n, ignore_eos=True) for n, each in enumerate(settings)]

    def generate(llm):
        with llm:
            alone = [llm.generate(PROMPTS[:1], each) for each in params[:3]]
            return [token_ids(each) for each in (llm.generate(PROMPTS, params), *alone)]

    recorders, launchers = [], set()
    before_each(monkeypatch, Scheduler, "record", lambda *_: recorders.append(threading.current_thread().name))
    before_each(monkeypatch, worker.Worker, "launch", lambda _: launchers.add(threading.current_thread().name))
    expected = generate(LLM(tiny, device="cpu", **LIMITS))
    assert set(recorders) == {"vattn-engine"}
    assert generate(with_graphs()) == expected
    assert recorders.count("vattn-worker") > 30
    assert launchers == {"vattn-worker"}


def test_a_prefill_does_not_delay_the_result_of_the_step_before_it(with_graphs, monkeypatch):
    sent, recorded, in_time, progress = [], [], [], threading.Condition()

    def launch(command):
        if command.step.admitted:
            with progress:
                in_time.append(progress.wait_for(lambda: len(recorded) == len(sent), 10))
        sent.append(command)

    def record(*_):
        with progress:
            recorded.append(threading.current_thread().name)
            progress.notify()

    before_each(monkeypatch, worker.Worker, "launch", launch)
    before_each(monkeypatch, Scheduler, "record", record)
    with with_graphs(max_num_seqs=2, schedule_by_max_tokens=False) as llm:
        llm.generate(PROMPTS[:4], [greedy(count) for count in (60, 8, 8, 8)])
    assert "vattn-worker" in recorded
    assert len(in_time) > 1
    assert all(in_time)


def fail_once(monkeypatch, error):
    """In the tenth step that only decodes. Returns a list that gets the commands which that worker launches later."""
    decoders, later, plain = [], [], worker.Worker.launch

    def launch(self, command):
        if len(decoders) == 10:
            if self is decoders[-1]:
                later.append(command)
        elif command.step.counts == [1]:
            decoders.append(self)
            if len(decoders) == 10:
                raise error
        return plain(self, command)

    monkeypatch.setattr(worker.Worker, "launch", launch)
    return later


@pytest.mark.parametrize("graphs", [True, False])
@pytest.mark.parametrize("error", [MappingError("It was refused."), RuntimeError("It broke.")])
def test_nothing_is_launched_after_a_launch_has_failed(tiny, with_graphs, monkeypatch, graphs, error):
    later = fail_once(monkeypatch, error)
    settings = {"max_worker_restarts": 0}
    llm = with_graphs(**settings) if graphs else LLM(tiny, device="cpu", **LIMITS | settings)
    with llm, pytest.raises(EngineError, match=str(error)):
        llm.generate(PROMPTS[:1], greedy(20))
    assert not later


def test_a_failed_memory_call_replaces_the_worker(with_graphs, monkeypatch):
    with with_graphs() as llm:
        expected, first = token_ids(llm.generate(PROMPTS[:1], greedy(20))), llm._frontend.engine._executor._worker
        fail_once(monkeypatch, MappingError("It was refused."))
        assert token_ids(llm.generate(PROMPTS[:1], greedy(20))) == expected
        assert llm._frontend.engine._executor._worker is not first


def test_any_other_error_fails_the_engine(with_graphs, monkeypatch):
    fail_once(monkeypatch, RuntimeError("It broke."))
    with with_graphs() as llm, pytest.raises(EngineError, match="It broke"):
        llm.generate(PROMPTS[:1], greedy(20))


def test_closing_ends_a_run_of_quick_steps(with_graphs, monkeypatch):
    llm = with_graphs()
    engine, closer = llm._frontend.engine, threading.Thread(target=llm.close)

    def record(*_):
        if threading.current_thread().name == "vattn-worker" and not closer.ident:
            closer.start()
            wait_until(lambda: engine.error)

    before_each(monkeypatch, Scheduler, "record", record)
    with pytest.raises(EngineError, match="closed"):
        llm.generate(PROMPTS[:1], greedy(100))
    closer.join()
    assert engine.stats().generation_tokens < 10


def test_closing_from_within_a_quick_step_does_not_wait_for_itself(with_graphs, monkeypatch):
    """A request's listener or an object's finalizer may do that."""
    engine, waited = (llm := with_graphs())._frontend.engine, []
    join = engine._thread.join
    monkeypatch.setattr(engine._thread, "join", lambda: waited.append(True))  # A real wait would never end.

    def record(*_):
        if threading.current_thread().name == "vattn-worker":
            llm.close()

    before_each(monkeypatch, Scheduler, "record", record)
    with pytest.raises(EngineError, match="closed"):
        llm.generate(PROMPTS[:1], greedy(100))
    join()
    assert not waited
