"""Log-probabilities under the model's own distribution, before temperature, penalties or any other setting."""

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


def score(logits: Tensor, chosen: Tensor, top_count: int) -> Scores:
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    token_ids = torch.cat([chosen[:, None].long(), logprobs.topk(top_count).indices], dim=1)
    values = logprobs.gather(1, token_ids)
    ranks = logprobs.gt_(values[:, :1]).sum(-1).int() + 1
    return Scores(download(token_ids), download(values), download(ranks))
