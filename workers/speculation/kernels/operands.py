"""What the kernels for drafting and accepting take and return."""

from typing import Generic, NamedTuple

from torch import Tensor

from vattn.workers.transfer import Array


class DraftStarts(NamedTuple):
    last_tokens: Tensor  # [requests]; no model has computed these yet
    positions: Tensor  # [requests]: of those tokens
    pass_positions: Tensor  # [passes, requests]: where each pass of the drafter's own layers computes


class AcceptInputs(NamedTuple, Generic[Array]):
    next_token_ids: Array  # this and the next, for each token
    token_req_ids: Array
    req_ids: Array  # from here on, for each request
    first_rows: Array
    drafts: Array
    synthetic: "Array | None"  # how many drafts to accept, whatever they are
    runs: "Array | None"  # see `DraftedStates`


class Accepted(NamedTuple):
    """`Verified` explains each."""

    next_token_ids: Tensor
    last_rows: Tensor
    new_positions: Tensor
