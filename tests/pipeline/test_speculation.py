"""Stages with speculation give one rank's tokens, and the drafts of the drafter's definition."""

from array import array
from collections import deque
from types import SimpleNamespace

import pytest
import torch

from tests.runtime.engine.replicas import harm_under_load
from tests.runtime.executors.support import rank_process
from tests.support import greedy, random_prompts, reference_logprobs
from tests.workers.speculation.heads import draft_logits
from tests.workers.speculation.support import (
    ENGINE,
    VOCAB,
    assert_changes_nothing,
    assert_same,
    random_call,
    speculating,
    with_drafter,
)
from tests.workers.speculation.test_same_tokens import ReplayableSdpa, ReplayedPhases, skipping_padding
from vattn import LLM
from vattn.kvmem.plan import Unmap
from vattn.protos.worker_pb2 import Command
from vattn.runtime.config import EngineConfig
from vattn.runtime.engine.startup import open_ledger
from vattn.runtime.executors.settings import worker_config
from vattn.runtime.scheduling.draft_policy import DraftPolicy
from vattn.runtime.scheduling.pipeline_drafts import SpeculativePipelineScheduler
from vattn.runtime.scheduling.request import Request
from vattn.runtime.scheduling.scheduler import SchedulerLimits
from vattn.workers.kernels import reference
from vattn.workers.pipeline.links import Links
from vattn.workers.pipeline.speculative_worker import open_stage
from vattn.workers.shard import Shard
from vattn.workers.speculation import target


def stages(count, **more):
    return {"pipeline_parallel_size": count, "distributed_executor_backend": "mp"} | more


@pytest.mark.parametrize(("case", "count"), [("ngram-qwen3_5_text", 3), ("draft_model-gemma3_text", 2)])
def test_the_output_is_that_of_one_rank_without_speculation(case, count, tmp_path):
    assert_changes_nothing(*with_drafter(tmp_path, case)[:2], ranks=stages(count), page_size=4096)


def test_an_mtp_head_on_two_ranks_drafts_after_sleep_and_after_the_first_stage_is_killed(tmp_path):
    model, method, _ = with_drafter(tmp_path, "mtp")
    call = random_call(4, count=4)
    with LLM(model, **ENGINE) as plain:
        expected = plain.generate(*call)
    with speculating(model, method | {"adaptive": True}, **stages(2, tensor_parallel_size=2)) as llm:
        llm.sleep()
        llm.wake_up()
        harm_under_load(llm, rank_process(llm, 0).kill, tokens=20)
        assert_same(llm.generate(*call), expected)
        assert llm.stats().restarts == 1
        assert llm.stats().drafts


class Pipeline:
    """Real stages in this process, with as many steps in flight as the engine has. Each turn records one."""

    def __init__(self, model, method, count, **settings):
        drafts = method | {"num_speculative_tokens": 3, "adaptive": False}
        engine = EngineConfig(model, speculative_config=drafts, pipeline_parallel_size=count, **ENGINE | settings)
        config = worker_config(engine, engine.read_model(), "cpu")
        self.stages = [open_stage(config, Shard(stage=n), Links()) for n in range(count)]
        limits = SchedulerLimits(8, 32, VOCAB, speculation=config.speculative_config, stages=count)
        self.scheduler = SpeculativePipelineScheduler(open_ledger(engine, config.model, self.stages[0].info), limits)
        self.in_flight, self.drafts = deque(), []  # a request's tokens, and the drafts that were to follow them

    def add(self, prompt, max_tokens):
        self.scheduler.add(request := Request(array("i", prompt), greedy(), max_tokens, 0, frozenset()))
        return request

    def turn(self):
        in_flight, sent = self.in_flight, deque()
        link = SimpleNamespace(
            recv=lambda out, *_: SimpleNamespace(wait=lambda: out[0].copy_(sent.popleft())),
            send=lambda x, *_: SimpleNamespace(wait=lambda: sent.append(x[0].clone())),
        )
        for stage in self.stages:
            stage.connect(Links(*(None if stage is self.stages[end] else link for end in (0, -1))))
        while len(in_flight) <= len(self.stages) and (scheduled := self.scheduler.schedule(force=not in_flight)):
            token_ids = iter(scheduled.step.draft_token_ids)
            for request, count in zip(scheduled.requests, scheduled.step.drafts, strict=True):
                self.drafts += [(request.tokens.tolist(), [next(token_ids) for _ in range(count)])] if count else []
            results = [stage.launch(Command(step=scheduled.step))() for stage in self.stages]
            in_flight.append((scheduled, results[-1].step))
        self.scheduler.record(*in_flight.popleft())

    def finish(self, model, requests):
        while not all(each.finish_reason for each in requests):
            self.turn()
        for each in requests:
            likeliest = reference_logprobs(model, each.tokens.tolist())[each.prompt_length - 1 : -1].argmax(-1)
            assert each.tokens[each.prompt_length :].tolist() == likeliest.tolist()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for stage in self.stages:
            stage.close()


@pytest.mark.parametrize("case", ["mtp", "mtp-deepseek_v3", "eagle3-speculators", "eagle3"])
def test_a_head_on_the_last_stage_drafts_as_its_definition_does(case, tmp_path):
    model, method, head = with_drafter(tmp_path, case)
    with Pipeline(model, method, 3, page_size=4096) as pipeline:
        pipeline.finish(model, [pipeline.add(each, 8) for each in random_prompts([40, 1, 15], vocab_size=VOCAB)])
    assert sum(len(drafts) == 3 for _, drafts in pipeline.drafts) >= 3
    for tokens, drafts in pipeline.drafts:
        assert drafts == draft_logits(head, tokens, len(drafts)).argmax(-1).tolist()


def test_a_draft_model_on_the_last_stage_catches_up_after_steps_without_drafts(tmp_path, monkeypatch):
    numbers = [0, 3, 0, 0, 0, 2, 3]
    monkeypatch.setattr(DraftPolicy, "best", lambda policy, _: numbers[policy._stats.steps % len(numbers)])
    model, method, _ = with_drafter(tmp_path, "draft_model")
    with Pipeline(model, method, 2, page_size=4096) as pipeline:
        pipeline.finish(model, [pipeline.add(each, 24) for each in random_prompts([50, 1, 15], vocab_size=VOCAB)])
    assert len(pipeline.drafts) > 10
    for tokens, drafts in pipeline.drafts:
        assert drafts == reference_logprobs(method["model"], tokens + drafts)[len(tokens) - 1 : -1].argmax(-1).tolist()


def test_a_state_is_unmapped_only_behind_the_work_that_advances_it(tmp_path):
    """A GPU queues that work just before a step, and the fence of the step before it is the first to cover it."""
    with Pipeline(*with_drafter(tmp_path, "ngram-qwen3_5_text")[:2], 2, deferred_reclamation=False) as pipeline:
        requests = [pipeline.add(each, 20) for each in random_prompts([3, 4], vocab_size=VOCAB)]
        while not pipeline.scheduler.stats.drafts:
            pipeline.turn()
        slot = requests[0].req_id
        pipeline.scheduler.finish(requests[0], "abort")
        scheduled = pipeline.scheduler.schedule()
    assert [list(each.req_ids) for each in scheduled.step.accepted] == [[slot]]
    fences = {each.fence for each in scheduled.plan.ahead if isinstance(each, Unmap) and each.req_id == slot}
    assert fences == {scheduled.plan.step - 1}


def test_states_advance_over_accepted_drafts_in_graphs_and_only_for_requests_that_keep_their_slots(
    tmp_path, monkeypatch
):
    def with_graphs(self, config, shard, plain, graphs, *more, build=target.TargetRunner.__init__):
        build(self, config, shard, plain, True, *more)

    monkeypatch.setattr(reference, "rope_and_cache", skipping_padding)
    monkeypatch.setattr(target, "Graphs", ReplayedPhases)
    monkeypatch.setattr(target.TargetRunner, "__init__", with_graphs)
    model, method, _ = with_drafter(tmp_path, "ngram-qwen3_5_text")
    backend = f"{ReplayableSdpa.__module__}:ReplayableSdpa"
    with Pipeline(model, method, 2, attention_backend=backend, eager_allocation=False) as pipeline:
        for stage in pipeline.stages:
            with torch.inference_mode():
                stage._warm_up(*stage._parts)
        captures, scheduler = ReplayedPhases.captures, pipeline.scheduler
        *prompts, late = random_prompts([20, 9, 5, 12, 3], vocab_size=2)
        aborted, preempted, *others = [pipeline.add(each, 40) for each in prompts]

        def wait_for_drafts(request):
            while request.scheduled_length < request.committed_length + 2:
                pipeline.turn()

        wait_for_drafts(aborted)
        slot = aborted.req_id
        scheduler.finish(aborted, "abort")
        others.append(pipeline.add(late, 20))
        pipeline.turn()
        assert others[-1].req_id == slot
        wait_for_drafts(preempted)
        scheduler._preempt(preempted)
        pipeline.finish(model, [preempted, *others])
        pipeline.finish(model, turns := [pipeline.add([*each.tokens, 1], 3) for each in others])
    assert [each.cached_tokens for each in turns] == [len(each.tokens) - 1 for each in others]
    assert 0 < scheduler.stats.accepted_tokens < scheduler.stats.draft_tokens
    assert ReplayedPhases.captures == captures
