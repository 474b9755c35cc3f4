"""Finds each of a model's weights in its checkpoint, by the rules with which transformers renames and joins tensors."""

import re
from collections import defaultdict
from collections.abc import Iterable

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from vattn.workers.checkpoint.reader import Checkpoint
from vattn.workers.fallback.errors import CannotSwapError
from vattn.workers.spec.errors import ConfigError
from vattn.workers.spec.weights.names import standard_name

PACKED_WEIGHT = re.compile(r"\.(qweight|weight_packed)$")  # a 4-bit format finds these by the name `.weight`
# The conversions that a `Parameter` can express: a stack of the experts' matrices, and two such stacks side by side.
STACKING = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


class StoredNames:
    """Both tables go by the names in the model's state dict, and give names that a `Checkpoint` knows."""

    def __init__(self, model: PreTrainedModel, checkpoint: Checkpoint | None) -> None:
        """Nothing may have read the checkpoint yet. Without one, each weight keeps its name."""
        self._checkpoint = checkpoint
        self._state: dict[str, Tensor] = model.state_dict(keep_vars=True)
        self._aliases = defaultdict[Tensor, list[str]](list)  # a tied weight has several names
        for name, tensor in self._state.items():
            self._aliases[tensor].append(name)
        self.single: dict[str, str] = {}  # the weights that are stored as one tensor
        self.by_expert: dict[str, list[list[str]]] = {}  # the others: for each of their matrices, each expert's tensor
        if checkpoint:
            self._find(model, checkpoint)
            self._check_all_found(model)
        else:
            self.single = {names[0]: standard_name(names[0]) for names in self._aliases.values()}

    def tensor_of(self, name: str) -> str:
        """As in transformers, a tied weight may be stored under any of its names, and two that differ are not tied."""
        first = next(self.single[each] for each in self._aliases[self._state[name]] if each in self.single)
        own, checkpoint = self.single.get(name, first), self._checkpoint
        are_both_stored = checkpoint and own != first and own in checkpoint and first in checkpoint
        return first if checkpoint and are_both_stored and checkpoint.are_copies(first, own) else own

    def layer_of(self, module: str, tensors: Iterable[str]) -> str | None:
        """What the checkpoint calls a module. None unless it has these tensors under that name, as our layers need."""
        stored = {each: self.single.get(f"{module}.{each}", "").rpartition(".") for each in tensors}
        layers = {layer if last == each else None for each, (layer, _, last) in stored.items()}
        return layers.pop() if len(layers) == 1 else None

    def _find(self, model: PreTrainedModel, checkpoint: Checkpoint) -> None:
        rules, prefix = get_model_conversion_mapping(model), model.base_model_prefix
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        ignored = _ignored_if_stored(model)
        for key in sorted(
            {PACKED_WEIGHT.sub(".weight", each) for each in checkpoint.unread_names()}, key=dot_natural_key
        ):
            name, pattern = rename_source_key(key, renamings, converters, prefix, self._state)
            if name not in self._state and key in self._state:
                name, pattern = key, None
            if name not in self._state:
                if any(re.search(each, name) for each in ignored):
                    checkpoint.excuse(standard_name(key))
            elif pattern is None:
                self.single[name] = standard_name(key)
            else:
                converter = next(each for each in converters if pattern in each.source_patterns)
                steps = [(type(each).__name__, getattr(each, "dim", None)) for each in converter.operations]
                if steps not in STACKING:
                    raise CannotSwapError(f"transformers rearranges its tensor {key} as it loads")
                matrices = self.by_expert.setdefault(name, [[] for _ in converter.source_patterns])
                matrices[converter.source_patterns.index(pattern)].append(standard_name(key))
        if len(set(self.single.values())) < len(self.single):
            raise CannotSwapError("two of its tensors have names that differ only in their prefix")

    def _check_all_found(self, model: PreTrainedModel) -> None:
        found = self.single.keys() | self.by_expert.keys()
        if missing := sorted(min(names) for names in self._aliases.values() if found.isdisjoint(names)):
            optional = model._keys_to_ignore_on_load_missing or ()
            if needed := [name for name in missing if not any(re.search(each, name) for each in optional)]:
                raise ConfigError(f"The checkpoint lacks the weight {needed[0]}.")
            raise CannotSwapError(f"transformers computes its weight {missing[0]} as it loads")
        for name, matrices in self.by_expert.items():
            if counts := {len(each) for each in matrices} - {experts := len(self._state[name])}:
                raise ConfigError(
                    f"The checkpoint has {min(counts)} experts' tensors for {name}, but config.json implies {experts}."
                )


def _ignored_if_stored(model: PreTrainedModel) -> list[str]:
    """Regular expressions for tensors that transformers knows to be of no use, such as GPT-2's causal masks."""
    has_positions = any(name.endswith("position_ids") for name, _ in model.named_buffers())
    return [*(model._keys_to_ignore_on_load_unexpected or ()), *[r"(^|\.)position_ids$"] * has_positions]
