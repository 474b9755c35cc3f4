"""The Transformers fallback: any other decoder, run by transformers' own code with only its attention replaced.

That code sees a step's tokens as one sequence, whose positions jump from request to request. Every rank holds all the
weights, and computes attention for its share of the heads.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import cast

import torch
from torch import Tensor
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from vattn.kvmem.errors import OutOfMemoryError
from vattn.workers.attention.sdpa import attend_one
from vattn.workers.attention.step import StepAttention
from vattn.workers.checkpoint.unused import report_unused
from vattn.workers.checkpoint.weights import Weights
from vattn.workers.layers.context import LayerContext
from vattn.workers.spec.errors import ConfigError, one_line
from vattn.workers.spec.families import unsupported_model
from vattn.workers.spec.files import in_plain_utf8
from vattn.workers.spec.remote_code import locate_code

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # takes a layer, and Q, K and V as [tokens, heads, head_dim]
Options = dict[str, object]  # the keyword arguments that a model gives its attention function
PROBE_TOKENS = 6  # in each of the two sequences that a model is tried on

# The running forward pass's attention. It cannot be an argument, since some models' layers do not pass theirs on.
_current_attention: ContextVar[Callable[[Tensor, Tensor, Tensor, Options], Tensor]] = ContextVar("attention")


def _attention(
    module: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None = None, **options: object
) -> tuple[Tensor, None]:
    """What transformers calls for attention. It makes no mask for us, so any mask is the model's own."""
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    return _current_attention.get()(q, k, v, options | {"attention_mask": attention_mask})[None], None


AttentionInterface.register("vattn", _attention)


class GeneralVocabulary:
    def __init__(self, model: PreTrainedModel) -> None:
        self.embedding: Tensor = model.get_input_embeddings().weight
        self._head, config = model.get_output_embeddings(), model.config
        self._scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._head(hidden)
        return logits if self._scale == 1 else logits * self._scale


class TransformersModel:
    def __init__(self, context: LayerContext) -> None:
        config = self._config = context.config
        self._shard = context.shard
        with (
            _as_config_error(lambda cause: ConfigError(f"transformers could not load {config.name}: {cause}")),
            in_plain_utf8(locate_code(config.name, config.revision, config.remote_code), config.config_json) as folder,
        ):
            self._check_without_weights(folder)
            self._model = self._load(folder, context.weights)
        with _as_config_error(
            lambda cause: unsupported_model(config.name, f"code that fails with vattn's attention ({cause})")
        ):
            self.vocabulary = GeneralVocabulary(self._model)
            self._check_logits()

    def forward(self, token_ids: Tensor, attention: StepAttention) -> Tensor:
        shard, every_token = self._shard, attention.for_every_token()

        def attend(layer: int, *qkv: Tensor) -> Tensor:
            parts = [(x, shard.part(x.shape[1])) for x in qkv]
            local = torch.cat([x[:, part.start : part.stop] for x, part in parts], dim=1).flatten(1).contiguous()
            return shard.join_columns(every_token(layer, local)).view(qkv[0].shape)

        hidden = self._run(self._model, token_ids, attention.inputs.positions, attend)
        return attention.output_rows(self._config.layers - 1, hidden)

    def _run(self, model: PreTrainedModel, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        inputs = {"input_ids": token_ids[None].long(), "position_ids": positions[None].long()}
        checked = functools.partial(self._checked_attention, attend, layers := itertools.count())
        token = _current_attention.set(checked)
        try:
            hidden: Tensor = model.base_model(**inputs, use_cache=False).last_hidden_state[0]
        finally:
            _current_attention.reset(token)
        if (count := next(layers)) != self._config.layers:
            raise unsupported_model(self._config.name, f"{count} attentions in its {self._config.layers} layers")
        return hidden

    def _checked_attention(
        self, attend: Attend, layers: Iterator[int], q: Tensor, k: Tensor, v: Tensor, options: Options
    ) -> Tensor:
        """The next layer's attention, if it is the plain causal attention that the model's config describes."""
        config, layer = self._config, next(layers)
        heads = [(count, config.head_dim) for count in (config.heads, config.kv_heads, config.kv_heads)]
        if layer >= config.layers or [x.shape[1:] for x in (q, k, v)] != heads:
            raise unsupported_model(config.name, "attention heads of other shapes than its config gives")
        if options.get("softcap") or options.get("s_aux") is not None:
            raise unsupported_model(config.name, "attention with sinks or capped scores")
        # A mask, a bias or a choice of keys may matter only in sequences that are longer than `_check_logits` tries.
        if others := [key for key, value in options.items() if isinstance(value, Tensor) and key != "position_ids"]:
            raise unsupported_model(config.name, f"attention that takes more than Q, K and V ({', '.join(others)})")
        if options.get("sliding_window") != config.windows[layer]:
            raise unsupported_model(config.name, "a sliding window that its config and its attention do not agree on")
        # Our attention always scales its scores by 1 / sqrt(head_dim). Scaling Q makes up for a model's own scale.
        scale = (cast(float | None, options.get("scaling")) or config.head_dim**-0.5) * config.head_dim**0.5
        return attend(layer, q if abs(scale - 1) < 1e-6 else q * scale, k, v)

    def _check_without_weights(self, folder: Path) -> None:
        """Run the model on shapes alone, so that most refusals come before its weights have filled host memory."""
        try:
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(
                    self._read_config(folder), attn_implementation="vattn", trust_remote_code=self._config.remote_code
                )
                self._run(model.eval(), torch.arange(2), torch.arange(2), lambda layer, q, k, v: q.contiguous())
        except ConfigError:
            raise
        except Exception:  # Some code needs its tensors' values. `_check_logits` repeats the checks with weights.
            return

    def _check_logits(self) -> None:
        """Two sequences run our way must give transformers' own logits, or the model does something that we miss."""
        config, device = self._config, self.vocabulary.embedding.device
        length = min(PROBE_TOKENS, config.max_positions)
        token_ids = torch.linspace(0, config.vocab_size - 1, 2 * length, device=device).long()
        theirs = self._model(input_ids=token_ids.view(2, length), use_cache=False).logits.transpose(0, 1).flatten(0, 1)
        self._model.set_attn_implementation("vattn")

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            out = q.new_empty(q.shape)
            for first in range(2):
                rows = slice(first, None, 2)
                attend_one(q[rows].contiguous(), k[rows], v[rows], out[rows], config.windows[layer])
            return out

        # The two sequences' tokens alternate. So the logits differ if any layer but attention mixes neighbours.
        positions = torch.arange(2 * length, device=device) // 2
        ours = self.vocabulary.logits(self._run(self._model, token_ids.view(2, length).T.flatten(), positions, attend))
        error = (ours.float() - theirs.float()).norm() / theirs.float().norm()
        if not error < (1e-3 if ours.dtype == torch.float32 else 0.1):
            raise unsupported_model(config.name, "logits that come out otherwise with vattn's attention than its own")

    def _read_config(self, folder: Path) -> PreTrainedConfig:
        # trust_remote_code is never None, with which transformers would ask on the terminal.
        config = AutoConfig.from_pretrained(folder, trust_remote_code=self._config.remote_code)
        config.transformers_weights = None  # it may name a pickle, which transformers would then load
        return config

    def _load(self, folder: Path, weights: Weights) -> PreTrainedModel:
        config, trusted = self._read_config(folder), self._config.remote_code
        options = {"dtype": weights.dtype, "attn_implementation": "eager", "trust_remote_code": trusted}
        if weights.checkpoint:
            model, report = AutoModelForCausalLM.from_pretrained(
                folder, config=config, use_safetensors=True, output_loading_info=True, **options
            )
            if report["missing_keys"]:
                raise ConfigError(f"The checkpoint lacks the weight {min(report['missing_keys'])}.")
            if self._shard.rank == 0:
                report_unused(self._config, report["unexpected_keys"])
        else:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)  # every rank must get the same weights
                model = AutoModelForCausalLM.from_config(config, **options)
        _move_to_device(model, weights)
        return model.eval()


def _move_to_device(model: PreTrainedModel, weights: Weights) -> None:
    moved: dict[Tensor, torch.nn.Parameter] = {}  # so that a tied weight stays one tensor
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False)):
            if old not in moved:
                moved[old] = torch.nn.Parameter(weights.empty(old.shape, old.dtype).copy_(old), requires_grad=False)
            setattr(module, name, moved[old])
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(weights.device))


@contextlib.contextmanager
def _as_config_error(describe: Callable[[str], ConfigError]) -> Iterator[None]:
    """A model's code may raise anything. Only a lack of device memory is left for the worker to explain."""
    try:
        yield
    except (ConfigError, torch.OutOfMemoryError, OutOfMemoryError):
        raise
    except Exception as error:
        raise describe(one_line(error)) from error
