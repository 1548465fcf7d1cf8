"""The cost model of docs/scaling.md."""

from collections.abc import Sequence
from dataclasses import dataclass

import plot
from compare import print_table

RANKS_ON_A_HOST = 64
# As in crates/roundel/src/collective/algorithm.
RADIX = 8
MOST_WHOLE_BYTES = 128 << 10
LEAST_PER_RAIL = 32 << 10


@dataclass(frozen=True)
class Line:
    """Microseconds for a call: a fixed part, and a part for each byte."""

    fixed: float
    per_byte: float

    @classmethod
    def fit(cls, sizes: Sequence[int], times: Sequence[float]) -> "Line":
        """Least squares of the relative errors, so that every size counts alike."""
        ones = [1 / time for time in times]
        loads = [size / time for size, time in zip(sizes, times, strict=True)]
        aa, ab, bb = dot(ones, ones), dot(ones, loads), dot(loads, loads)
        a, b, determinant = sum(ones), sum(loads), aa * bb - ab * ab
        return cls((a * bb - b * ab) / determinant, (b * aa - a * ab) / determinant)

    def at(self, size: int) -> float:
        return self.fixed + self.per_byte * size


def dot(left: Sequence[float], right: Sequence[float]) -> float:
    return sum(a * b for a, b in zip(left, right, strict=True))


def agreement_packets(hosts: int) -> int:
    """One to each other part of a host's node, at every level of the tree."""
    packets = 0
    while hosts > 1:
        longest = 1
        while longest * RADIX < hosts:
            longest *= RADIX
        parts = -(-hosts // longest)
        packets, hosts = packets + parts - 1, hosts // parts
    return packets


def predict(network: Line, local: Line, hosts: int, size: int) -> float:
    opening = agreement_packets(hosts)
    rails = max(1, min(size // LEAST_PER_RAIL, RANKS_ON_A_HOST))
    if size * max(opening, RANKS_ON_A_HOST // 2) <= MOST_WHOLE_BYTES:
        packets, copies = opening, float(opening)
    elif hosts == 2 or size / rails * opening <= MOST_WHOLE_BYTES:
        packets, copies = 2 * opening, float(opening)
    else:
        packets, copies = 3 * opening, 2 * (hosts - 1) / hosts
    return local.at(size) + packets * network.fixed + copies * size * network.per_byte


def report(
    sizes: Sequence[int], alone: Sequence[float], paired: Sequence[float]
) -> None:
    """Takes the times on two hosts of one rank, and of two."""
    network, both = Line.fit(sizes, alone), Line.fit(sizes, paired)
    local = Line(both.fixed - network.fixed, both.per_byte - network.per_byte)
    for name, line in {"network": network, "local": local}.items():
        print(f"{name}: {line.fixed:.1f} µs + {line.per_byte * 1e3:.2f} ns a byte")
    errors = [
        line.at(size) / time - 1
        for line, times in ((network, alone), (both, paired))
        for size, time in zip(sizes, times, strict=True)
    ]
    print(f"errors of the fit: {min(errors):+.0%} to {max(errors):+.0%}\n")
    modelled = [4, 64 << 10, 1 << 20, 16 << 20, 256 << 20]
    lines = {"model, ms": [plot.size_label(size) for size in modelled]}
    for hosts in (2, 8, 64, 256, 1024):
        times = [predict(network, local, hosts, size) / 1e3 for size in modelled]
        lines[f"{hosts} hosts"] = list(map(plot.figure, times))
    print_table(lines)
