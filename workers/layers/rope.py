"""Rotary position embeddings."""

import math

import torch

from vattn.workers.spec.model_config import ModelConfig
from vattn.workers.spec.model_shape import Rope, rotary_dim


def rope_tables(config: ModelConfig, positions: int, device: torch.device) -> list[torch.Tensor]:
    """Each layer's table of cosines and sines. Layers with the same settings share one."""
    settings = [(rope, config.at_layer(layer).head_dim) for layer, rope in enumerate(config.ropes)]
    owners = [settings.index(each) for each in settings]  # the first layer with the same settings
    tables = {layer: _table(*settings[layer], positions, device) for layer in set(owners)}
    return [tables[layer] for layer in owners]


def _table(rope: Rope, head_dim: int, positions: int, device: torch.device) -> torch.Tensor:
    """[positions, the rotated dimensions of a head] in float32: each position's cosines, then its sines."""
    if rope["rope_type"] == "none":  # cosines of 1 and sines of 0, which rotate nothing
        return (torch.arange(head_dim, device=device) < head_dim // 2).float().repeat(positions, 1)
    dim = head_dim if rope["rope_type"] == "proportional" else rotary_dim(rope, head_dim)
    frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, dim, 2).float() / dim)
    if rope["rope_type"] == "linear":
        frequencies = frequencies / rope["factor"]
    elif rope["rope_type"] == "proportional":  # the pairs are those of a whole head, and only the first ones turn
        frequencies = frequencies / (rope.get("factor") or 1)
        frequencies[rotary_dim(rope, head_dim) // 2 :] = 0
    elif rope["rope_type"] == "llama3":
        # High frequencies stay as they are, low ones are divided by the factor, and those between are interpolated.
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
        frequencies = torch.lerp(frequencies / rope["factor"], frequencies, kept)
    elif rope["rope_type"] == "yarn":
        frequencies = torch.lerp(frequencies, frequencies / rope["factor"], _yarn_ramp(rope, dim))
    elif rope["rope_type"] == "longrope":
        # Cached keys cannot change their frequencies as a sequence grows, so the context limit chooses for them all.
        is_long = positions > rope["original_max_position_embeddings"]
        frequencies = frequencies / torch.tensor(rope["long_factor" if is_long else "short_factor"])
    angles = torch.outer(torch.arange(positions, device=device).float(), frequencies.to(device))
    table = torch.cat([angles.cos(), angles.sin()], dim=1)
    return table.mul_(_attention_factor(rope)) if rope["rope_type"] in ("yarn", "longrope") else table


def _yarn_ramp(rope: Rope, dim: int) -> torch.Tensor:
    """How much each frequency is scaled: from 0 at beta_fast turns in the original context, to 1 at beta_slow."""

    def index_of(turns: float) -> float:
        return dim / 2 * math.log(rope["original_max_position_embeddings"] / math.tau / turns, rope["rope_theta"])

    first, last = index_of(rope.get("beta_fast") or 32), index_of(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    return ((torch.arange(dim // 2) - first) / (last - first or 1e-3)).clamp(0, 1)


def _attention_factor(rope: Rope) -> float:
    """Q and K are both scaled by this, so that attention stays as sharp over the longer context."""
    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    if rope["rope_type"] == "longrope":
        return math.sqrt(1 + math.log(max(rope["factor"], 1), max(rope["original_max_position_embeddings"], 2)))
    slope = 0.1 * math.log(max(rope["factor"], 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + slope * rope["mscale"]) / (1 + slope * rope["mscale_all_dim"]))
    return 1 + slope
