"""Our attention behind transformers' attention interface.

The model's code sees a step's tokens as one sequence, whose positions jump from request to request.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import cast

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.utils import ModelOutput

from vattn.workers.shard import Shard
from vattn.workers.spec.families import unsupported_model
from vattn.workers.spec.model_config import ModelConfig

IMPLEMENTATION = "vattn"  # transformers' name for our attention

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # takes a layer, and Q, K and V as [tokens, heads, head_dim]
Options = dict[str, object]  # the keyword arguments that a model gives its attention function

# The running forward pass's attention. It cannot be an argument, since some models' layers do not pass theirs on.
_current_attention: ContextVar[Callable[[Tensor, Tensor, Tensor, Options], Tensor]] = ContextVar("attention")


def _attention(
    module: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None = None, **options: object
) -> tuple[Tensor, None]:
    """What transformers calls for attention. It makes no mask for us, so any mask is the model's own."""
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    return _current_attention.get()(q, k, v, options | {"attention_mask": attention_mask})[None], None


AttentionInterface.register(IMPLEMENTATION, _attention)


def skip_attention(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """For a forward pass whose values do not matter."""
    return q.contiguous()


class Forward:
    """The forward pass of one of transformers' modules, with each layer's attention given to an `Attend`."""

    def __init__(self, module: torch.nn.Module, config: ModelConfig, shard: Shard) -> None:
        self._module, self._config, self._shard = module, config, shard

    def __call__(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """[tokens] to [tokens, hidden_size], for a module without a head."""
        hidden: Tensor = self.outputs(token_ids, positions, attend).last_hidden_state[0]
        return hidden

    def outputs(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> ModelOutput:
        checked = functools.partial(self._checked_attention, attend, layers := itertools.count())
        token = _current_attention.set(checked)
        try:
            outputs = self._module(
                input_ids=token_ids[None].long(), position_ids=positions[None].long(), use_cache=False
            )
        finally:
            _current_attention.reset(token)
        if (count := next(layers)) != self._config.layers:
            raise unsupported_model(self._config.name, f"{count} attentions in its {self._config.layers} layers")
        return outputs

    def on_own_heads(self, attend: Attend) -> Attend:
        """`attend` gets this rank's heads alone, also from projections that give every rank all of them."""
        config, shard = self._config, self._shard

        def own(x: Tensor, heads: int) -> Tensor:
            part = shard.part(heads)
            return x[:, part.start : part.stop] if x.shape[1] == heads else x

        def split(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            out = attend(layer, own(q, config.heads), own(k, config.kv_heads), own(v, config.kv_heads)).flatten(1)
            return (shard.join_columns(out) if q.shape[1] == config.heads else out).view(q.shape)

        return split

    def _checked_attention(
        self, attend: Attend, layers: Iterator[int], q: Tensor, k: Tensor, v: Tensor, options: Options
    ) -> Tensor:
        """The next layer's attention, if it is the plain causal attention that the model's config describes."""
        config, layer = self._config, next(layers)
        heads = (q, config.heads), (k, config.kv_heads), (v, config.kv_heads)
        if layer >= config.layers or not all(self._has_heads(x, count) for x, count in heads):
            raise unsupported_model(config.name, "attention heads of other shapes than its config gives")
        if options.get("softcap") or options.get("s_aux") is not None:
            raise unsupported_model(config.name, "attention with sinks or capped scores")
        # A mask, a bias or a choice of keys may matter only in sequences that are longer than the probe's.
        if others := [key for key, value in options.items() if isinstance(value, Tensor) and key != "position_ids"]:
            raise unsupported_model(config.name, f"attention that takes more than Q, K and V ({', '.join(others)})")
        if options.get("sliding_window") != config.windows[layer]:
            raise unsupported_model(config.name, "a sliding window that its config and its attention do not agree on")
        # Our attention always scales its scores by 1 / sqrt(head_dim). Scaling Q makes up for a model's own scale.
        scale = (cast(float | None, options.get("scaling")) or config.head_dim**-0.5) * config.head_dim**0.5
        return attend(layer, q if abs(scale - 1) < 1e-6 else q * scale, k, v)

    def _has_heads(self, x: Tensor, count: int) -> bool:
        """Whether x has all `count` heads, or this rank's share of them."""
        return x.shape[1] in (count, len(self._shard.part(count))) and x.shape[2:] == (self._config.head_dim,)
