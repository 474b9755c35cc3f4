"""The real scheduler and ledger, one step at a time, with four sequences and a token budget of 32."""

from array import array

from tests.runtime.scheduling.simulated_worker import VOCABULARY, SimulatedWorker
from tests.support import random_prompts
from vattn import SamplingParams
from vattn.kvmem.geometry import Geometry
from vattn.kvmem.ledger import Ledger
from vattn.kvmem.spec import CacheSpec
from vattn.runtime.scheduling.request import Request
from vattn.runtime.scheduling.scheduler import Scheduler, SchedulerLimits
from vattn.workers.spec.speculation.config import Speculation

GEOMETRY = Geometry((CacheSpec(1, 1, 1),), slots=8, max_tokens=256, page_bytes=8)


class Rig:
    def __init__(
        self,
        pool_tokens=1000,
        device=None,
        draft_tokens=0,
        by_max_tokens=True,
        caching=True,
        geometry=GEOMETRY,
        host_blocks=0,
        **limits,
    ):
        ledger = Ledger(geometry, geometry.bytes_for(pool_tokens), eager_allocation=False)
        speculation = Speculation(method="simulated", max_drafts=draft_tokens, adaptive=False) if draft_tokens else None
        self.scheduler = Scheduler(
            ledger, SchedulerLimits(4, 32, VOCABULARY, 1, host_blocks, 8, speculation, **limits), caching, by_max_tokens
        )
        self.worker = SimulatedWorker(geometry, 1, device, draft_tokens, block_tokens=8)

    def add(self, prompt, output=1, priority=0):
        request = Request(array("i", prompt), SamplingParams(priority=priority), output, 0, frozenset())
        self.scheduler.add(request)
        return request

    def step(self, shrink=False):
        scheduled = self.scheduler.schedule(shrink=shrink) or self.scheduler.schedule(shrink=shrink, force=True)
        labels = {request.req_id: (None,) for request in scheduled.requests}
        self.scheduler.record(scheduled, self.worker.run(scheduled.step, labels))
        return scheduled

    def run(self, prompt, output=1):
        request, steps = self.add(prompt, output), []
        while not request.finish_reason:
            steps.append(self.step())
        return request, [each for each in steps if each.requests]


def call_of(rig, prompt_lengths, outputs, streaming=False, open_ended=False, same_prompt=False, seed=0, priority=0):
    prompts = random_prompts(prompt_lengths, seed)
    requests = [
        Request(
            array("i", prompt),
            SamplingParams(max_tokens=None if open_ended else output, priority=priority),
            output,
            0,
            frozenset(),
        )
        for prompt, output in zip(prompts[:1] * len(prompts) if same_prompt else prompts, outputs, strict=True)
    ]
    for request in requests:
        request.streaming = streaming
    rig.scheduler.add(*requests)
    return requests
