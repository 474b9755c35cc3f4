"""Plans the work of a draft model, which runs only while drafts are wanted.

So its K and V may end before the model's, in a running request and in a cached prefix alike. A request gets drafts only
once the draft model has caught up on its tokens. That may write pages which other slots share. It is safe, since those
slots have the same tokens there, and only the draft model's K and V are written.
"""

from vattn.kvmem.geometry import MAX_DISCARDED_TOKENS, round_up
from vattn.kvmem.ledger import Ledger
from vattn.protos.worker_pb2 import Step
from vattn.runtime.scheduling.request import Request
from vattn.workers.spec.model_config import ModelConfig


class CatchUps:
    def __init__(self, ledger: Ledger, lengths: list[int], draft_model: ModelConfig, budget: int) -> None:
        """`lengths` is `Slots.draft_model_tokens`. A step makes up for at most `budget` tokens of earlier steps."""
        self._ledger, self._lengths, self._budget, self._budget_left = ledger, lengths, budget, budget
        windows = [group.window for group in ledger.geometry.groups if group.window in draft_model.windows]
        self._window = min(filter(None, windows), default=0)
        # By reqId. They count only once the step is closed, since a branch copies its source before the step runs.
        self._planned: dict[int, int] = {}

    def follow_prompt(self, request: Request, count: int, step: Step) -> None:
        """Have the draft model compute a request's next chunk too.

        If that request will never get drafts, a later one can catch up on the cached prompt, unless a window slides.
        """
        if self._window or (request.takes_drafts and request.max_tokens_left > 2):
            self.reach(request, request.num_computed_tokens, request.num_computed_tokens + count, step)

    def reach(self, request: Request, start: int, end: int, step: Step) -> bool:
        """Have the draft model compute a request's tokens up to `end`. False if it does not get so far in this step.

        The model's own tokens in the step begin at `start`.
        """
        ledger, req_id = self._ledger, request.req_id
        if (first := self._planned.get(req_id, self._lengths[req_id])) >= end:
            return True
        last = end if start - first <= self._budget_left else first + self._budget_left
        if last == first or not self._has_window(req_id, first, start):
            return False
        if last - first > 1 and not ledger.grow(req_id, round_up(last, ledger.geometry.tile)):  # as for any prefill
            return False
        step.catch_ups.add(req_id=req_id, start=first, token_ids=request.tokens[first:last].tobytes())
        self._planned[req_id] = last
        self._budget_left -= max(min(last, start) - first, 0)
        return last == end

    def close_step(self, step: Step, requests: list[Request]) -> None:
        """Drafting computes a request's last token and its drafts, so the draft model keeps up in such a step."""
        for req_id, length in self._planned.items():
            self._lengths[req_id] = length
        for request, drafts in zip(requests, step.drafts, strict=True):
            if drafts:
                self._lengths[request.req_id] = request.num_computed_tokens
        self._planned, self._budget_left = {}, self._budget

    def reject(self, request: Request, drafts: int) -> None:
        if request.req_id >= 0:
            self._lengths[request.req_id] -= drafts

    def _has_window(self, req_id: int, first: int, start: int) -> bool:
        """Whether the draft model's sliding window at `first` is mapped, and stays so while the step runs."""
        if not self._window:
            return True
        is_kept = start <= self._window or start - first <= MAX_DISCARDED_TOKENS
        return is_kept and self._ledger.has_windows_at(req_id, first)
