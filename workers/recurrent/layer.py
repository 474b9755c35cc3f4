"""One Gated DeltaNet layer's states, and a step on them in plain torch."""

from typing import NamedTuple

from torch import Tensor

from vattn.workers.recurrent import reference
from vattn.workers.recurrent.inputs import RecurrentInputs
from vattn.workers.recurrent.weights import GatedDeltaWeights


class Projections(NamedTuple):
    """Each may be a slice of a wider tensor's columns."""

    qkv: Tensor  # [tokens, channels]: the heads of Q, then of K, then of V
    z: Tensor  # [tokens, v_heads * v_dim]: the output's gate
    b: Tensor  # [tokens, v_heads]: how strongly a token writes to the state, before its sigmoid
    a: Tensor  # [tokens, v_heads]: how much the state decays, before its softplus


class RecurrentLayer:
    """The CPU's. As with attention, every request counts as a prefill there, unless the engine speculates."""

    block_tokens = reference.BLOCK_TOKENS

    def __init__(self, conv_states: Tensor, states: Tensor) -> None:
        """Both are virtual: [slots, width - 1, channels] in the model's dtype, and [slots, v_heads, k_dim, v_dim]."""
        self.conv_states, self.states = conv_states, states

    def __call__(
        self,
        x: Projections,
        weights: GatedDeltaWeights,
        req_ids: Tensor,
        positions: Tensor,
        inputs: RecurrentInputs[Tensor],
    ) -> Tensor:
        """Returns [tokens, v_heads * v_dim]. A request at position 0 starts from zeros, whatever its slot holds."""
        out, (prefills, *bounds) = x.z.new_empty(x.z.shape), inputs.sizes.tolist()
        runs, decodes = [] if inputs.prefills is None else inputs.prefills[:prefills, :4].tolist(), range(*bounds)
        runs += [(row, row + 1, int(req_ids[row]), int(positions[row])) for row in decodes if req_ids[row] >= 0]
        for first, end, req_id, position in runs:
            conv_state, state = self.conv_states[req_id], self.states[req_id]
            if not position:
                conv_state.zero_()
                state.zero_()
            qkv, z, b, a = (each[first:end] for each in x)
            rule = reference.delta_rule_by_token if end - first == 1 else reference.delta_rule_by_block
            out[first:end] = reference.gated_delta(qkv, z, b, a, weights, conv_state, state, rule)
        return out
