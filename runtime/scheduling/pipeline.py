"""The scheduler for several pipeline stages, which work on different steps at the same time.

The last stage samples a token and the first stage needs it, so it goes through the driver: a request decodes again only
once its last token is recorded. The decoding requests are therefore split over as many steps as there are stages. More
would only make each stage read its weights more often. A prompt's chunks need no token, so they follow each other at
once, and one more step may be in flight for them.
"""

from vattn.kvmem.ledger import Ledger
from vattn.protos.worker_pb2 import StepResult
from vattn.runtime.scheduling.memory_demand import LOOKAHEAD_STEPS
from vattn.runtime.scheduling.request import Request
from vattn.runtime.scheduling.scheduler import ScheduledStep, Scheduler


class PipelineScheduler(Scheduler):
    def start_over(self, ledger: Ledger) -> None:
        self._decoding_steps: set[int] = set()  # the numbers of the steps in flight that have decodes
        super().start_over(ledger)

    def schedule(self, *, shrink: bool = False, force: bool = False) -> ScheduledStep | None:
        if scheduled := super().schedule(shrink=shrink, force=force):
            scheduled.step.last_token_ids.extend([request.tokens[-1] for request in scheduled.requests])
        return scheduled

    def record(self, scheduled: ScheduledStep, result: StepResult) -> None:
        self._decoding_steps.discard(scheduled.plan.step)
        super().record(scheduled, result)

    def _running_for_step(self) -> list[Request]:
        """Every prefill, and one stage's share of the decodes."""
        stages, slots = self.limits.stages, self.ledger.slots
        num_decoding = sum([not request.is_prefilling for request in self.running])
        decodes_left = -(-num_decoding // stages) if len(self._decoding_steps) < stages else 0
        chosen = []
        for request in self.running:
            if request.is_prefilling:
                chosen.append(request)
            elif decodes_left and not request.has_tokens_in_flight:
                chosen.append(request)
                decodes_left -= 1
            elif slots[request.req_id].capacity < request.num_computed_tokens + LOOKAHEAD_STEPS:
                self._demand.growth += self._decode_growth  # Or this step would give back what its own step asked for.
        return chosen

    def _add_to_step(self, request: Request, count: int, drafts: int = 0) -> None:
        if request.num_computed_tokens >= request.prompt_length and not request.is_prefilling:
            self._decoding_steps.add(self.ledger.table.plan.step)
        super()._add_to_step(request, count, drafts)
