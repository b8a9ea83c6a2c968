"""Sizes and times, as people read and type them."""

import argparse
import re

UNITS = {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
F32_BYTES = 4


def parse_sizes(text: str) -> list[int]:
    return sorted({parse_size(size) for size in text.split(",")})


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+) ?(?:([KMG])I?)?B?", text.strip().upper())
    size = int(match[1]) * UNITS[f"{match[2]}iB" if match[2] else "B"] if match else 0
    if size < 2 * F32_BYTES or size % F32_BYTES != 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size of two or more f32s, such as 8, 64K or 1M")
    return size


def size_name(size: int) -> str:
    """`64 KiB`, `8 MiB + 4` or `100,004 B`."""
    for unit, factor in reversed(UNITS.items()):
        count, rest = divmod(size, factor)
        if count and rest < 16:
            return f"{count:,} {unit}" + (f" + {rest}" if rest else "")
    return "0 B"


def time_name(microseconds: float) -> str:
    decimals = 2 if microseconds < 10 else 1 if microseconds < 100 else 0
    return f"{microseconds:,.{decimals}f}"


def ratio_name(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 10 else 1}f}"


def parse_counts(text: str) -> list[int]:
    counts = [count.strip() for count in text.split(",")]
    if not all(count.isdecimal() and int(count) > 0 for count in counts):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of numbers from 1, such as 16,64")
    return sorted(set(map(int, counts)))
