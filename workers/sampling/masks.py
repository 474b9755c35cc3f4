"""Applies token masks: a token that its request's mask does not allow gets a logit of minus infinity."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from vattn.protos.worker_pb2 import Step
from vattn.workers.transfer import Ints, upload

Masks = Mapping[int, Ints]  # by reqId: int32 words, whose bit t is set if token t is allowed


def read_masks(step: Step, masks: bytes) -> Masks:
    rows = np.frombuffer(masks, "<i4").reshape(len(step.masked), -1)
    return {step.req_ids[index]: row for index, row in zip(step.masked, rows, strict=True)}


def apply_masks(logits: Tensor, req_ids: Ints, masks: Masks) -> Tensor:
    """`logits` itself is left as it is."""
    rows = {row: masks[req_id] for row, req_id in enumerate(req_ids.tolist()) if req_id in masks}
    if not rows:
        return logits
    masked_rows, words = upload(logits.device, np.array(list(rows)), np.stack(list(rows.values())))
    shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
    bits = (words.view(torch.uint8)[:, :, None] >> shifts) & 1  # [rows, bytes, 8]
    at = masked_rows.long()
    return logits.index_copy(0, at, logits[at].masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf))
