"""Reads the files that sentence-transformers saves beside a model. Whatever they ask for is applied, or refused."""

import json
from pathlib import Path
from typing import NamedTuple

from vattn.workers.spec.errors import ConfigError
from vattn.workers.spec.files import Json, locate, read_json, read_optional_json, read_text

MODULES, TRANSFORMER, MODEL = "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"
POOLING_TYPES = {"cls": "CLS", "mean": "MEAN", "lasttoken": "LAST"}  # vLLM's name for each of its modes
OLD_MODE_NAMES = {"cls_token": "cls", "mean_tokens": "mean"}  # Before version 5, each mode was a switch of its own.
# The Transformer module's settings that are applied or change nothing, and those that may have only some values.
KNOWN_SETTINGS = ("max_seq_length", "do_lower_case", "unpad_inputs")
PLAIN_SETTINGS: dict[str, tuple[object, ...]] = {
    "transformer_task": ("feature-extraction", "sequence-classification"),
    "module_output_name": ("token_embeddings", "scores"),
    "modality_config": tuple(
        {"text": {"method": "forward", "method_output_name": output}} for output in ("last_hidden_state", "logits")
    ),
}


class Module(NamedTuple):
    kind: str  # the class's name, with its package unless that is sentence-transformers
    path: str  # its folder in the model's


class Saved(NamedTuple):
    """Each file's content, which is empty if the model has no such file."""

    transformer: Json
    model: Json
    pooling: Json | None  # None if there is no Pooling module
    normalizes: bool


def read_modules(folder: Path) -> list[Module]:
    if not (path := folder / MODULES).exists():
        return []
    try:
        listed = [(each["type"], str(each["path"])) for each in json.loads(read_text(path))]
        return [
            Module(kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, subfolder)
            for kind, subfolder in listed
        ]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ConfigError(f"{path} must hold a JSON list of modules, each with a type and a path.") from error


def read_saved(name: str, revision: str | None, folder: Path) -> Saved:
    modules = read_modules(folder)
    kinds = [module.kind for module in modules]
    if kinds != ["Transformer", "Pooling", "Normalize"][: len(kinds)]:
        raise ConfigError(
            f"{name} has the sentence-transformers modules {', '.join(kinds)}. vattn can apply only Transformer, "
            "Pooling and Normalize, in that order."
        )
    if modules and modules[0].path:
        raise ConfigError(f"{name} keeps its Transformer module in {modules[0].path}. It must be at the top.")
    paths = [f"{module.path}/config.json" for module in modules[1:]]
    if paths:
        locate(name, revision, paths)
    for path in paths[1:]:
        if set(map(str, read_optional_json(folder / path).values())) - {"sentence_embedding"}:
            raise ConfigError(f"{name} has a Normalize module for something else than the embedding, in {path}.")
    transformer = read_optional_json(folder / TRANSFORMER)
    for key, value in transformer.items():
        if value and key not in KNOWN_SETTINGS and value not in PLAIN_SETTINGS.get(key, ()):
            raise ConfigError(f"{name} has {key} of {json.dumps(value)} in {TRANSFORMER}, which vattn cannot apply.")
    pooling = read_json(folder / paths[0]) if paths else None
    return Saved(transformer, read_optional_json(folder / MODEL), pooling, "Normalize" in kinds)


def pooling_type(name: str, pooling: Json) -> str:
    """vLLM's name for the mode of a Pooling module."""
    switches = [key.removeprefix("pooling_mode_") for key, on in pooling.items() if on and "pooling_mode_" in key]
    given = pooling.get("pooling_mode") or [OLD_MODE_NAMES.get(each, each) for each in switches] or "mean"
    mode = " and ".join(map(str, given)) if isinstance(given, list) else str(given)
    if mode not in POOLING_TYPES:
        raise ConfigError(f"{name} pools by {mode}. vattn can pool by one of {', '.join(POOLING_TYPES)}.")
    return POOLING_TYPES[mode]


def default_prompt(name: str, saved: Saved) -> str:
    """The text that sentence-transformers puts before every input."""
    if not (chosen := saved.model.get("default_prompt_name")):
        return ""
    prompts = saved.model.get("prompts")
    if not isinstance(prompt := prompts.get(str(chosen)) if isinstance(prompts, dict) else None, str):
        raise ConfigError(f"{name} has a default_prompt_name of {chosen!r} in {MODEL}, but no such prompt.")
    if prompt and not (saved.pooling is not None and saved.pooling.get("include_prompt", True)):
        raise ConfigError(f"{name} has a default prompt that is not pooled with the text, which vattn cannot apply.")
    return prompt


def score_activation(name: str, saved: Saved, config_json: Json) -> str:
    """What a cross-encoder's logit goes through. Each version of sentence-transformers has another place for it."""
    section = config_json.get("sentence_transformers")
    path = (
        saved.model.get("activation_fn")
        or (isinstance(section, dict) and section.get("activation_fn"))
        or config_json.get("sbert_ce_default_activation_function")
        or "torch.nn.Sigmoid"
    )
    package, _, activation = str(path).rpartition(".")
    if not package.startswith("torch.") or activation not in ("Sigmoid", "Identity"):
        raise ConfigError(f"{name} passes its scores through {path}. vattn can apply torch's Sigmoid and Identity.")
    return activation
