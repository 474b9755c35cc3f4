"""Any other decoder, run by transformers' own code with only its attention replaced.

To that code a step's tokens are one sequence with odd positions. Every rank holds all the weights, and attends
for its share of the heads.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

from vattn.workers.attention.sdpa import attend_one
from vattn.workers.attention.step import StepAttention
from vattn.workers.checkpoint.weights import Weights
from vattn.workers.shard import Shard
from vattn.workers.spec.errors import ConfigError
from vattn.workers.spec.families import refusal
from vattn.workers.spec.files import in_plain_utf8
from vattn.workers.spec.model_config import ModelConfig
from vattn.workers.spec.remote_code import locate_code

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # a layer, and Q, K and V as [tokens, heads, head_dim]
PROBED = 6  # tokens in each of the two sequences that a model is tried on


def _attention(_: Any, q: Tensor, k: Tensor, v: Tensor, *__: Any, vattn: Any, **options: Any) -> tuple[Tensor, None]:
    return vattn(*(x[0].transpose(0, 1) for x in (q, k, v)), options)[None], None


AttentionInterface.register("vattn", _attention)


class Head:
    def __init__(self, model: Any) -> None:
        self.embedding: Tensor = model.get_input_embeddings().weight
        self._linear, config = model.get_output_embeddings(), model.config
        self._scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._linear(hidden)
        return logits if self._scale == 1 else logits * self._scale


class General:
    def __init__(self, config: ModelConfig, weights: Weights, shard: Shard) -> None:
        self._config, self._shard = config, shard
        self._model = _load(config, weights)
        self.vocabulary = Head(self._model)
        try:
            self._probe()
        except (ConfigError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # from code that is not ours
            raise refusal(config.name, f"code that fails with vattn's attention ({error})") from error

    def forward(self, token_ids: Tensor, attention: StepAttention) -> Tensor:
        shard, every_token = self._shard, replace(attention, last_layer=None)

        def attend(layer: int, *qkv: Tensor) -> Tensor:
            parts = [(x, shard.part(x.shape[1])) for x in qkv]
            mine = torch.cat([x[:, part.start : part.stop] for x, part in parts], dim=1).flatten(1).contiguous()
            return shard.join_columns(every_token(layer, mine)).view(qkv[0].shape)

        return attention.kept(self._config.layers - 1, self._run(token_ids, attention.inputs["positions"], attend))

    def _run(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        inputs = {"input_ids": token_ids[None].long(), "position_ids": positions[None].long()}
        call = functools.partial(self._call, attend, layers := itertools.count())
        hidden: Tensor = self._model.base_model(**inputs, use_cache=False, vattn=call).last_hidden_state[0]
        if (calls := next(layers)) != self._config.layers:
            raise refusal(self._config.name, f"{calls} attentions in its {self._config.layers} layers")
        return hidden

    def _call(self, attend: Attend, layers: Any, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        config, layer = self._config, next(layers)
        heads = [(count, config.head_dim) for count in (config.heads, config.kv_heads, config.kv_heads)]
        if layer >= config.layers or [x.shape[1:] for x in (q, k, v)] != heads:
            raise refusal(config.name, "attention heads of other shapes than its config gives")
        if options.get("softcap") or options.get("s_aux") is not None:
            raise refusal(config.name, "attention with sinks or capped scores")
        if options.get("sliding_window") != config.windows[layer]:
            raise refusal(config.name, "a sliding window that its config and its attention do not agree on")
        scale = (options.get("scaling") or config.head_dim**-0.5) * config.head_dim**0.5
        return attend(layer, q if abs(scale - 1) < 1e-6 else q * scale, k, v)

    def _probe(self) -> None:
        """Two sequences run our way must give transformers' own logits, or the model does something that we miss."""
        config, device = self._config, self.vocabulary.embedding.device
        length = min(PROBED, config.max_positions)
        token_ids = torch.linspace(0, config.vocab_size - 1, 2 * length, device=device).long()
        theirs = self._model(input_ids=token_ids.view(2, length), use_cache=False).logits.transpose(0, 1).flatten(0, 1)
        self._model.set_attn_implementation("vattn")

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            out = q.new_empty(q.shape)
            for first in range(2):
                rows = slice(first, None, 2)
                attend_one(q[rows].contiguous(), k[rows], v[rows], out[rows], config.windows[layer])
            return out

        # Their tokens alternate, so that anything but attention that looks at a neighbour shows.
        positions = torch.arange(2 * length, device=device) // 2
        ours = self.vocabulary.logits(self._run(token_ids.view(2, length).T.flatten(), positions, attend))
        error = (ours.float() - theirs.float()).norm() / theirs.float().norm()
        if not error < (1e-3 if ours.dtype == torch.float32 else 0.1):
            raise refusal(config.name, "logits that come out otherwise with vattn's attention than with its own")


def _load(config: ModelConfig, weights: Weights) -> Any:
    like = weights.empty((0,))
    options: dict[str, Any] = {"dtype": like.dtype, "attn_implementation": "eager"}
    options["trust_remote_code"] = config.own_code  # never None, with which transformers would ask
    with in_plain_utf8(locate_code(config.name, config.revision, config.own_code)) as folder:
        theirs = AutoConfig.from_pretrained(folder, trust_remote_code=config.own_code)
        theirs.transformers_weights = None  # it may name a pickle, which transformers would then load
        if weights.random:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)  # every rank must get the same
                model = AutoModelForCausalLM.from_config(theirs, **options)
        else:
            try:
                model, report = AutoModelForCausalLM.from_pretrained(
                    folder, config=theirs, use_safetensors=True, output_loading_info=True, **options
                )
            except (OSError, RuntimeError, ValueError) as error:
                raise ConfigError(f"transformers could not load {config.name}: {error}") from error
            if report["missing_keys"]:
                raise ConfigError(f"The checkpoint lacks the weight {min(report['missing_keys'])}.")
    moved: dict[Tensor, torch.nn.Parameter] = {}  # a tied weight stays one
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False)):
            if old not in moved:
                moved[old] = torch.nn.Parameter(weights.empty(old.shape, old.dtype).copy_(old), requires_grad=False)
            setattr(module, name, moved[old])
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(like.device))
    return model.eval()
