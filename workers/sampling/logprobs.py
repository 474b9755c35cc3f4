"""Log-probabilities, or with --logprobs-mode the logits, of the chosen tokens and of the likeliest."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vattn.protos.worker_pb2 import Logprobs
from vattn.workers.transfer import download


@dataclass(frozen=True)
class Scores:
    """Host tensors that the device is still writing. Column 0 is the chosen token, and the rest the most likely."""

    token_ids: Tensor
    values: Tensor
    ranks: Tensor

    def message(self, rows: slice, top_count: int, index: int, position: int) -> Logprobs:
        return Logprobs(
            index=index,
            position=position,
            ranks=self.ranks[rows].tolist(),
            token_ids=self.token_ids[rows, : 1 + top_count].flatten().tolist(),
            values=self.values[rows, : 1 + top_count].flatten().tolist(),
        )


def score(logits: Tensor, chosen: Tensor, top_count: int, as_logits: bool = False) -> Scores:
    scores = logits.to(torch.float32, copy=True) if as_logits else logits.log_softmax(-1, dtype=torch.float32)
    token_ids = torch.cat([chosen[:, None].long(), scores.topk(top_count).indices], dim=1)
    values = scores.gather(1, token_ids)
    ranks = scores.gt_(values[:, :1]).sum(-1).int() + 1
    return Scores(download(token_ids), download(values), download(ranks))


def as_sampled(logits: Tensor, chosen: Tensor, min_logit: Tensor, temperature: Tensor, top_p: Tensor | None) -> Tensor:
    """The logits of the distribution that `chosen` came from: over the temperature, and -inf for excluded tokens."""
    scaled = (logits.float() / torch.where(temperature > 0, temperature, 1)[:, None]).nan_to_num_(neginf=-torch.inf)
    scaled.masked_fill_(logits < min_logit[:, None], -torch.inf)
    if top_p is not None:
        ordered = scaled.sort(descending=True).values
        last = ((ordered.softmax(-1).cumsum(-1)[:, :-1] < top_p[:, None]) | (top_p[:, None] >= 1)).sum(-1, keepdim=True)
        # The sampling kernel sums in another order, so by rounding its nucleus may have a token more.
        least = torch.minimum(ordered.gather(1, last), scaled.gather(1, chosen[:, None].long()))
        scaled.masked_fill_(scaled < least, -torch.inf)
    return scaled
