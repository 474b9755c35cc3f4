"""Rotary position embeddings."""

import math
from typing import Any

import torch

from vattn.workers.spec.model_config import ModelConfig


def rope_tables(config: ModelConfig, positions: int, device: torch.device) -> list[torch.Tensor]:
    """One for each layer. Layers with the same settings share theirs."""
    kinds = [config.ropes.index(rope) for rope in config.ropes]
    tables = {kind: _table(config.ropes[kind], config.head_dim, positions, device) for kind in set(kinds)}
    return [tables[kind] for kind in kinds]


def _table(rope: dict[str, Any], head_dim: int, positions: int, device: torch.device) -> torch.Tensor:
    """[positions, head_dim] in float32: each position's cosines, then its sines."""
    if rope["rope_type"] == "none":
        return (torch.arange(head_dim, device=device) < head_dim // 2).float().repeat(positions, 1)
    frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim)
    if rope["rope_type"] == "linear":
        frequencies = frequencies / rope["factor"]
    elif rope["rope_type"] == "llama3":
        # Waves that turn often within the original context stay; slow ones are stretched; those between blend.
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
        frequencies = torch.lerp(frequencies / rope["factor"], frequencies, kept)
    elif rope["rope_type"] == "yarn":
        frequencies = torch.lerp(frequencies, frequencies / rope["factor"], _yarn_ramp(rope, head_dim))
    angles = torch.outer(torch.arange(positions, device=device).float(), frequencies.to(device))
    table = torch.cat([angles.cos(), angles.sin()], dim=1)
    return table.mul_(_yarn_gain(rope)) if rope["rope_type"] == "yarn" else table


def _yarn_ramp(rope: dict[str, Any], head_dim: int) -> torch.Tensor:
    """How far each wave is stretched: from 0 if it turns beta_fast times in the original context, to 1 at beta_slow."""

    def wave(turns: float) -> float:
        return head_dim / 2 * math.log(rope["original_max_position_embeddings"] / math.tau / turns, rope["rope_theta"])

    first, last = wave(rope.get("beta_fast") or 32), wave(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_dim - 1)
    return ((torch.arange(head_dim // 2) - first) / (last - first or 1e-3)).clamp(0, 1)


def _yarn_gain(rope: dict[str, Any]) -> float:
    """Q and K are both scaled by this, which keeps attention as sharp over the longer context."""
    if rope.get("attention_factor") is not None:
        return float(rope["attention_factor"])
    slope = 0.1 * math.log(max(rope["factor"], 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + slope * rope["mscale"]) / (1 + slope * rope["mscale_all_dim"]))
    return 1 + slope
