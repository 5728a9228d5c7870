"""Prints the table of `link`: link_share.py MBIT_PER_S

For each layout, it reads a line with the layout and a line with the JSON of halay-bench.
"""

import json
import sys
from collections.abc import Iterable

TARGET = 85  # Percent.


def link_load(collective: str, layout: list[int]) -> float:
    """The bytes that the busiest host must send or receive, over those of the largest tensor.

    The root is on the first host. Ranks of one host share what arrives, and sum before they send.
    """
    ranks, hosts = sum(layout), len(layout)
    if collective == "allreduce":
        return 2 * (hosts - 1) / hosts
    if collective in ("broadcast", "reduce", "send"):
        return 1
    if collective in ("allgather", "reducescatter"):
        return (ranks - min(layout)) / ranks
    if collective in ("gather", "scatter"):
        return (ranks - layout[0]) / ranks
    if collective == "alltoall":
        return max(own * (ranks - own) for own in layout) / ranks
    raise ValueError(f"no bound is known for {collective}")


def print_row(title: str, cells: Iterable[str]) -> None:
    print(f"{title:14}" + "".join(f"{cell:>14}" for cell in cells), flush=True)


def main() -> int:
    rate, missed = int(sys.argv[1]), []
    for index, layout in enumerate(map(str.strip, sys.stdin)):
        try:
            lines = [line for line in json.loads(sys.stdin.readline()) if line["bytes"]]
        except ValueError:
            lines = []
        if not lines:
            print(f"link: no bytes were timed on {layout}", file=sys.stderr)
            return 2
        names, counts = [line["collective"] for line in lines], list(map(int, layout.split(",")))
        if index == 0:
            print(f"The time that a link of {rate} Mbit/s allows, over the time taken:")
            print_row("layout", names)
        bounds = [
            link_load(line["collective"], counts) * line["bytes"] * 8 / rate for line in lines
        ]
        shares = [100 * bound / line["us"] for bound, line in zip(bounds, lines, strict=True)]
        print_row(layout, (f"{share:.1f}%" for share in shares))
        if all(line["mpi_us"] for line in lines):
            of_mpi = [100 * us / line["mpi_us"] for us, line in zip(bounds, lines, strict=True)]
            print_row("  MPI's own", (f"{share:.1f}%" for share in of_mpi))
        missed += [
            f"{name} on {layout}"
            for name, share in zip(names, shares, strict=True)
            if share < TARGET
        ]
    print(f"missed {TARGET}%: " + "; ".join(missed) if missed else f"every target of {TARGET}% met")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
