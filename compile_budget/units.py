"""Parse and format sizes in bytes."""

from __future__ import annotations

import re
from decimal import Decimal

MIB, GIB = 1 << 20, 1 << 30
_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("b", 1000), ("ib", 1024), ("", 1024))
}
_SIZE = re.compile(r"\s*(\d+\.?\d*(?:e\+?\d{1,2})?|\.\d+)\s*([a-z]*)\s*", re.IGNORECASE | re.ASCII)


def parse_bytes(text: str) -> int | None:
    """Return the bytes in text such as "6GiB" or "6 GB", or None if it is not a size.

    A bare prefix, as in "24G", is binary.
    """
    match = _SIZE.fullmatch(text)
    if not match or match[2].lower() not in _UNITS:
        return None
    return int(Decimal(match[1]) * _UNITS[match[2].lower()])


def format_bytes(size: int, round_up: bool = False) -> str:
    """Return text such as "1.50 GiB". With `round_up`, it is safe to paste back as a limit."""
    for unit, scale in (("GiB", GIB), ("MiB", MIB), ("KiB", 1 << 10)):
        if size >= scale:
            hundredths = -(-size * 100 // scale) if round_up else round(size * 100 / scale)
            return f"{hundredths / 100:.2f} {unit}"
    return f"{size} B"
