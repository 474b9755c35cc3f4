"""Small random pooling models, and transformers as their reference."""

import functools
import json
from pathlib import Path

import numpy as np
import torch

from tests.support import TINY, perturb_vectors

ENCODER = {name: value for name, value in TINY.items() if name != "num_key_value_heads"} | {"num_labels": 1}
MODE_SWITCHES = {"CLS": "cls_token", "MEAN": "mean_tokens", "LAST": "lasttoken"}


def save_model(folder, model_type, auto="AutoModel", **changes):
    """By default it has no head, as most embedding models are saved."""
    import transformers

    torch.manual_seed(0)
    sizes = ENCODER if "bert" in model_type else TINY
    model = getattr(transformers, auto).from_config(transformers.AutoConfig.for_model(model_type, **sizes | changes))
    perturb_vectors(model.parameters())
    model.save_pretrained(folder)
    return str(folder)


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def add_modules(folder, pooling_type, *later_modules):
    """The files of sentence-transformers 2, which most checkpoints have."""
    kinds = ["Transformer", "Pooling", *later_modules]
    modules = [
        {"idx": index, "path": f"{index}_{kind}" if index else "", "type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(kinds)
    ]
    write_json(Path(folder, "modules.json"), modules)
    switches = {f"pooling_mode_{switch}": each == pooling_type for each, switch in MODE_SWITCHES.items()}
    write_json(Path(folder, "1_Pooling/config.json"), switches)
    return str(folder)


@functools.lru_cache(maxsize=2)
def _reference(folder, auto):
    import transformers

    return getattr(transformers, auto).from_pretrained(folder, dtype=torch.float32).eval()


@torch.inference_mode()
def reference_embeddings(folder, prompts, pooling_type, normalize=True):
    states = [_reference(folder, "AutoModel")(torch.tensor([each])).last_hidden_state[0] for each in prompts]
    pooled = torch.stack([{"CLS": each[0], "MEAN": each.mean(0), "LAST": each[-1]}[pooling_type] for each in states])
    return (torch.nn.functional.normalize(pooled) if normalize else pooled).numpy()


@torch.inference_mode()
def reference_logits(folder, encodings):
    """Each encoding is what a tokenizer of transformers gives for one pair."""
    model = _reference(folder, "AutoModelForSequenceClassification")
    inputs = [{name: torch.tensor([values]) for name, values in each.items()} for each in encodings]
    return np.array([model(**each).logits.item() for each in inputs])


def embeddings(results):
    return np.array([result.outputs.embedding for result in results])


def scores(results):
    return np.array([result.outputs.score for result in results])


def assert_close(ours, theirs, tolerance=1e-4):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, equal_nan=False)
