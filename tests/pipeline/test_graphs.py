"""A GPU's path through the stages, on a CPU: the warm-up, padded steps, and graphs that keep what they captured."""

from array import array
from collections import deque
from types import SimpleNamespace

import torch

from tests.support import greedy, random_prompts, reference_logprobs, save_random_llama
from tests.workers.speculation.test_same_tokens import ReplayableSdpa, skipping_padding
from vattn.protos.worker_pb2 import Command
from vattn.runtime.config import EngineConfig
from vattn.runtime.engine.startup import open_ledger
from vattn.runtime.executors.settings import worker_config
from vattn.runtime.scheduling.pipeline import PipelineScheduler
from vattn.runtime.scheduling.request import Request
from vattn.runtime.scheduling.scheduler import SchedulerLimits
from vattn.workers.execution import runner
from vattn.workers.execution.graphs import Graphs
from vattn.workers.kernels import reference
from vattn.workers.pipeline import worker
from vattn.workers.pipeline.runner import StageRunner
from vattn.workers.shard import Shard
from vattn.workers.transfer import structure_of, upload_nested


class ReplayedGraphs(Graphs):
    """It replays the first function that it got for a shape, on the residual that the runner had then."""

    def __init__(self, shapes, like):
        shapes.all = [shape for shape in shapes.all if shape.prefills]  # On a CPU, decodes count as prefills.
        self.shapes, self._out = shapes, like.new_empty(shapes.max_requests, like.shape[-1])
        self.captured, self.replays, self.runner, self._samplers = {}, 0, None, {}

    def replay(self, name, inputs, work):
        if name[0] == "sample":
            self._samplers.setdefault((name, structure_of(inputs)), work)(upload_nested(self._out.device, inputs))
            return
        first, self.runner._received = self.captured.setdefault(
            (name, structure_of(inputs)), (work, self.runner._received)
        )
        self.replays += first is not work
        first(upload_nested(self._out.device, inputs))


class RunnerWithGraphs(StageRunner):
    def __init__(self, model, attention, graph_requests, graph_tokens, layers):
        super().__init__(model, attention, 4, graph_tokens, layers)
        self.graphs.runner = self


def test_stages_warm_up_alone_and_their_graphs_read_what_the_stage_before_sent(tmp_path, monkeypatch):
    monkeypatch.setattr(reference, "rope_and_cache", skipping_padding)
    monkeypatch.setattr(runner, "Graphs", ReplayedGraphs)
    monkeypatch.setattr(worker, "StageRunner", RunnerWithGraphs)
    model, sent = save_random_llama(tmp_path, num_hidden_layers=3), deque()
    backend = f"{ReplayableSdpa.__module__}:ReplayableSdpa"
    limits = {"max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 32, "kv_cache_memory": "16MiB"}
    config = EngineConfig(model, pipeline_parallel_size=3, attention_backend=backend, **limits)
    link = SimpleNamespace(receive=lambda out: out.copy_(sent.popleft()), send=lambda x: sent.append(x.clone()))
    stages = [worker.StageWorker(worker_config(config, config.read_model(), "cpu"), Shard(stage=n)) for n in range(3)]
    for stage in stages:
        with torch.inference_mode():
            stage._warm_up(*stage._parts)
        stage._runner.links, stage._runner.graphs.replays = link, 0
    captured = [len(stage._runner.graphs.captured) for stage in stages]

    ledger = open_ledger(config, config.read_model(), stages[0].info)
    scheduler = PipelineScheduler(ledger, SchedulerLimits(4, 32, 256, stages=3))
    requests = [Request(array("i", each), greedy(), 6, 0, frozenset()) for each in random_prompts([50, 3, 21])]
    scheduler.add(*requests)
    while not all(each.finish_reason for each in requests):
        scheduled = scheduler.schedule(force=True)
        results = [stage.launch(Command(step=scheduled.step))() for stage in stages]
        scheduler.record(scheduled, results[-1].step)

    for stage, count in zip(stages, captured, strict=True):
        assert (len(stage._runner.graphs.captured), stage._runner.graphs.replays) == (count, scheduler.stats.steps)
        stage.close()
    for each in requests:
        likeliest = reference_logprobs(model, each.tokens.tolist())[each.prompt_length - 1 : -1].argmax(-1)
        assert each.tokens[each.prompt_length :].tolist() == likeliest.tolist()
