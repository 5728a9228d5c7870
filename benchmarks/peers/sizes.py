"""Sizes as the benchmarks' options spell them."""

import argparse
import re

UNITS = {"B": 1, "kB": 10**3, "MB": 10**6, "GB": 10**9, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


def parse_sizes(text: str) -> list[int]:
    """The bytes of each size in a list such as "4,64KiB,256MB". Each must hold whole floats."""
    sizes = []
    for word in text.split(","):
        match = re.fullmatch(rf"(\d+)({'|'.join(UNITS)})?", word)
        size = int(match[1]) * UNITS[match[2] or "B"] if match else 0
        if size == 0 or size % 4:
            raise argparse.ArgumentTypeError(f"{word!r} is no multiple of 4 bytes, such as 64KiB")
        sizes.append(size)
    return sizes


def format_size(size: int) -> str:
    count, unit = min((size // bytes_, unit) for unit, bytes_ in UNITS.items() if not size % bytes_)
    return f"{count}{unit}"
