"""Rotary position embeddings."""

import math
from typing import Any

import torch


def rope_table(rope: dict[str, Any], head_dim: int, positions: int, device: torch.device) -> torch.Tensor:
    """[positions, head_dim] in float32: each position's cosines, then its sines."""
    frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim)
    if rope["rope_type"] == "linear":
        frequencies = frequencies / rope["factor"]
    elif rope["rope_type"] == "llama3":
        # Waves that turn often within the original context stay; slow ones are stretched; those between blend.
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
        frequencies = torch.lerp(frequencies / rope["factor"], frequencies, kept)
    angles = torch.outer(torch.arange(positions, device=device).float(), frequencies.to(device))
    return torch.cat([angles.cos(), angles.sin()], dim=1)
