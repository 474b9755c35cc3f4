"""Sizes in bytes, as people write them."""

import re
from fractions import Fraction

_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_size(size: int | str) -> int:
    """Bytes from 4096, "4096", "512MiB" or "1.5 GB". KB, MB, ... are powers of 1000; KiB and a bare K, of 1024."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d{1,20})?) *(?:([kmgt])(i?b|i)?|b)?", str(size).strip().lower())
    if not match:
        raise ValueError(f"{size!r} is not a size; write bytes, or a number and a unit such as 512MiB or 20GB.")
    number, prefix, suffix = match.groups()
    return int(Fraction(number) * (1000 if suffix == "b" else 1024) ** _POWERS[prefix or ""])


def format_size(size: float) -> str:
    power = min(max(int(abs(size)).bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
