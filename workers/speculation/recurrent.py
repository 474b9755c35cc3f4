"""Drafts in Gated DeltaNet layers, whose states cannot forget a token.

Verifying reads a request's state without writing it, and saves its tokens' projections. Once the accepted tokens are
known, the state is advanced over just those. So between two steps a state is always exact, and may be cached as it is.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from vattn.workers.recurrent import reference
from vattn.workers.recurrent.layer import Projections, RecurrentLayer
from vattn.workers.recurrent.weights import GatedDeltaWeights


class DraftedStates:
    """Those of all of a worker's recurrent layers, in plain torch. The layers have the same shapes.

    `runs` is [requests, 4]: the first of a request's rows in the step, how many they are, the reqId, and the first of
    its saved rows. A request without drafts has no rows here, since the layer itself computes it.
    """

    def __init__(self, layers: Mapping[int, RecurrentLayer], max_rows: int) -> None:
        self._layers, first = layers, next(iter(layers.values()))
        v_heads = first.states.shape[1]
        self._widths = [first.conv_states.shape[2], v_heads, v_heads]
        self._saved = {n: first.conv_states.new_zeros(max_rows, sum(self._widths)) for n in layers}  # qkv, b and a
        self._weights: dict[int, GatedDeltaWeights] = {}  # as `verify` was last given them

    def verify(self, n: int, x: Projections, weights: GatedDeltaWeights, runs: Tensor, out: Tensor) -> None:
        """Write the runs' rows of the output of layer n."""
        layer, self._weights[n] = self._layers[n], weights
        for first, count, req_id, first_saved in runs[runs[:, 1] > 0].tolist():
            qkv, z, b, a = (each[first : first + count] for each in x)
            self._saved[n][first_saved : first_saved + count] = torch.cat([qkv, b, a], 1)
            states = layer.conv_states[req_id].clone(), layer.states[req_id].clone()
            out[first : first + count] = reference.gated_delta(qkv, z, b, a, weights, *states)

    def commit(self, runs: Tensor) -> None:
        """Advance all layers' states over the runs that were last verified, which now count only the accepted rows."""
        for n, layer in self._layers.items():
            for _, count, req_id, first_saved in runs[runs[:, 1] > 0].tolist():
                qkv, b, a = self._saved[n][first_saved : first_saved + count].split(self._widths, 1)
                no_gate = qkv.new_zeros(count, 1)
                states = layer.conv_states[req_id], layer.states[req_id]
                reference.gated_delta(qkv, no_gate, b, a, self._weights[n], *states)
