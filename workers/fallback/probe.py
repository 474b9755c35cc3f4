"""Runs two short sequences through a model that has its weights, to check what its config and its plan promise."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from vattn.workers.fallback.attention import IMPLEMENTATION, Forward
from vattn.workers.fallback.layers import ColumnLinear
from vattn.workers.shard import Shard
from vattn.workers.spec.families import unsupported_model
from vattn.workers.spec.model_config import ModelConfig

PROBE_TOKENS = 6  # in each of the two sequences
TOLERANCE, TOLERANCE_IN_16_BITS = 1e-3, 0.1


class Probe:
    def __init__(self, forward: Forward, config: ModelConfig, shard: Shard, device: torch.device) -> None:
        self._forward, self._config, self._shard = forward, config, shard
        length = min(PROBE_TOKENS, config.max_positions)
        self._token_ids = torch.linspace(0, config.vocab_size - 1, 2 * length, device=device).long().view(2, length)

    def check_logits(self, model: PreTrainedModel, logits: Callable[[Tensor], Tensor]) -> None:
        """Our way must give the logits of transformers' attention, or the model does something that we miss.

        The model comes with transformers' attention, and leaves with ours.
        """
        theirs = model(input_ids=self._token_ids, use_cache=False).logits.transpose(0, 1).flatten(0, 1)
        model.set_attn_implementation(IMPLEMENTATION)
        ours = logits(self._hidden())
        if not self._error(ours, theirs) < (TOLERANCE if ours.dtype == torch.float32 else TOLERANCE_IN_16_BITS):
            raise unsupported_model(
                self._config.name, "logits that come out otherwise with vattn's attention than its own"
            )

    def keep_outputs_local(self, groups: Iterable[Sequence[ColumnLinear]]) -> None:
        """Stop each group of layers from gathering its outputs, if the model's result is the same without that.

        While they gather, the model's code sees whole tensors, which is right whatever it does with them. Both ways
        run the same matmuls on the same numbers, so the tolerance needs no room for rounding in 16 bits.
        """
        expected = None
        for group in groups:
            expected = self._hidden() if expected is None else expected
            for layer in group:
                layer.gathers = False
            try:
                is_same = self._error(self._hidden(), expected) < TOLERANCE
            except torch.OutOfMemoryError:
                raise
            except Exception:  # Its code counts on whole tensors. The ranks have the same shapes, so all fail alike.
                is_same = False
            for layer in group:
                layer.gathers = not is_same

    def _hidden(self) -> Tensor:
        """The two sequences' tokens alternate. So the result is wrong if any layer but attention mixes neighbours."""
        token_ids = self._token_ids.T.flatten()
        positions = torch.arange(len(token_ids), device=token_ids.device) // 2
        return self._forward(token_ids, positions, self._forward.on_own_heads(self._attend))

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Causal attention, which rounds at the same steps as transformers' own.

        In 16 bits, any other rounding can send a token to other experts, which would look like a mistake.
        """
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        q, k, v = (x.unflatten(0, (-1, 2)).permute(1, 2, 0, 3) for x in (q, k, v))  # [2, heads, positions, head_dim]
        length = q.shape[2]
        visible = q.new_ones(length, length, dtype=torch.bool).tril().triu(1 - (self._config.windows[layer] or length))
        scores = (q @ k.mT * q.shape[3] ** -0.5).masked_fill(~visible, -torch.inf)
        out: Tensor = scores.softmax(-1, dtype=torch.float32).to(q.dtype) @ v
        return out.permute(2, 0, 1, 3).flatten(0, 1).contiguous()

    def _error(self, ours: Tensor, theirs: Tensor) -> float:
        """It is the mean over the ranks, so that all of them come to the same decision."""
        error = (ours.float() - theirs.float()).norm() / theirs.float().norm()
        return self._shard.all_reduce(error[None]).item() / self._shard.size
