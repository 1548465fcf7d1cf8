#!/usr/bin/env python3
"""Times `roundel bench` and MPI libraries in turns, on the same cores.

Needs Linux, cargo and a C compiler. Each library is installed from PyPI into a
virtual environment of its own under target/mpi.
"""

import argparse
import json
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import plot
from peers import PEERS, TARGET, Command, Peer, run

# What can be timed: its words for `roundel bench`, and for collective.c.
PLAIN = [
    "all-reduce",
    "all-gather",
    "reduce-scatter",
    "broadcast",
    "all-to-all",
    "send-receive",
]
COLLECTIVES = {name: ([name], [name]) for name in PLAIN} | {
    "late-all-reduce": (["all-reduce", "--late", "1000"], ["all-reduce", "late=1000"]),
    "started-all-reduce": (["all-reduce", "--started"], ["started-all-reduce"]),
}
# The ways to run Roundel: each one's title, and its flags for `roundel bench`.
MODES = {
    "private": ("Roundel", ["--transport", "processes", "--memory", "private"]),
    "shared": ("Roundel, heap", ["--transport", "processes", "--memory", "shared"]),
    "threads": ("Roundel, threads", ["--transport", "threads"]),
}
FLOOR = "floor"


@dataclass(frozen=True)
class Table:
    """Median microseconds at each size, by contender."""

    sizes: list[int]
    ours: dict[str, list[float]]
    theirs: dict[str, list[float]]
    floor: list[float] | None


def measure(command: Command, ranks: int) -> list[dict[str, float]]:
    rows = [json.loads(line) for line in run(command).splitlines()]
    # Started by an mpiexec that it does not know, each process is a job of one rank.
    if any(row["ranks"] != ranks for row in rows):
        raise SystemExit(f"expected {ranks} ranks, found {rows}")
    return rows


def compare(
    collective: str, ranks: int, peers: Sequence[Peer], options: argparse.Namespace
) -> Table:
    """Runs the contenders in turns. The peers make as many calls as Roundel did."""
    ours, theirs = COLLECTIVES[collective]
    bench: Command = [
        TARGET / "release" / "roundel",
        *("bench", *ours, "--json"),
        *("--ranks", str(ranks), "--sizes", options.sizes),
    ]
    has_floor = collective == "all-reduce" and ranks == 2 <= options.cores
    runs: dict[str, list[list[float]]] = {}
    for _ in range(options.repeats):
        for mode in options.modes:
            title, flags = MODES[mode]
            floor = ["--floor"] if has_floor and mode == options.modes[-1] else []
            rows = measure([*bench, *flags, *floor], ranks)
            runs.setdefault(title, []).append([row["median_us"] for row in rows])
            if floor:
                runs.setdefault(FLOOR, []).append([row["floor_us"] for row in rows])
        work = [*theirs, *(f"{row['bytes']}:{row['calls']}" for row in rows)]
        for peer in peers:
            times = measure([*peer.command(ranks, options.cores), *work], ranks)
            runs.setdefault(peer.title, []).append([row["median_us"] for row in times])
    medians = {
        title: [statistics.median(times) for times in zip(*each, strict=True)]
        for title, each in runs.items()
    }
    return Table(
        sizes=[int(row["bytes"]) for row in rows],
        ours={MODES[mode][0]: medians[MODES[mode][0]] for mode in options.modes},
        theirs={peer.title: medians[peer.title] for peer in peers},
        floor=medians.get(FLOOR),
    )


def report(table: Table) -> None:
    """Prints the times and their ratios as a Markdown table."""

    def ratios(above: list[float], below: list[float]) -> list[str]:
        return [f"{a / b:.2f}×" for a, b in zip(above, below, strict=True)]

    times = table.theirs | table.ours | ({FLOOR: table.floor} if table.floor else {})
    lines = {"µs": [plot.size_label(size) for size in table.sizes]}
    lines |= {title: list(map(plot.figure, each)) for title, each in times.items()}
    fastest = [min(each) for each in zip(*table.theirs.values(), strict=True)]
    for title, each in table.ours.items():
        lines[f"fastest MPI / {title}"] = ratios(fastest, each)
    if table.floor:
        title, each = list(table.ours.items())[-1]
        lines[f"{title} / {FLOOR}"] = ratios(each, table.floor)
    print_table(lines)


def print_table(lines: dict[str, list[str]]) -> None:
    """Prints Markdown, with the first line as the heading."""
    width = max(map(len, lines))
    for index, (title, cells) in enumerate(lines.items()):
        print(f"| {title:<{width}} |" + "".join(f" {cell:>7} |" for cell in cells))
        if index == 0:
            print(f"|{'-' * (width + 2)}|" + "--------:|" * len(cells))
    print(flush=True)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(
            f"expected a positive whole number, found {text!r}"
        )
    return int(text)


def parse_options(usable_cores: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add(
        "--collectives",
        nargs="+",
        choices=COLLECTIVES,
        default=list(COLLECTIVES),
        help="what to time",
    )
    add(
        "--modes",
        nargs="+",
        choices=MODES,
        default=["private", "shared"],
        help="how Roundel runs",
    )
    add("--peers", nargs="+", choices=PEERS, default=list(PEERS), help="MPI libraries")
    add("--ranks", nargs="+", type=positive, default=[2, 8], help="sizes of the group")
    add("--cores", type=positive, default=2, help="how many cores the ranks share")
    add("--sizes", default="4,4K,64K,1M,16M,128M", help="as for roundel bench")
    add("--repeats", type=positive, default=5, help="runs of each contender")
    add("--plot", type=Path, metavar="FILE.svg", help="draw the first table")
    add("--only", choices=["build", "measure"], help="do one of the two steps")
    options = parser.parse_args()
    if options.cores > usable_cores:
        parser.error(f"--cores is {options.cores}, but only {usable_cores} are usable")
    options.modes = list(dict.fromkeys(options.modes))
    return options


def main() -> None:
    cores = sorted(os.sched_getaffinity(0))
    options = parse_options(len(cores))
    peers = [PEERS[name] for name in dict.fromkeys(options.peers)]
    if options.only != "measure":
        run(["cargo", "build", "--release", "--package", "roundel-cli"])
        for peer in peers:
            peer.build()
    if options.only == "build":
        return

    os.sched_setaffinity(0, cores[: options.cores])
    for ranks in options.ranks:
        # With too few cores, a library that only spins takes milliseconds a call.
        crowded = ranks > options.cores
        rivals = [peer for peer in peers if peer.yields or not crowded] or peers
        for collective in options.collectives[: 1 if crowded else None]:
            title = f"{collective}, f32, {ranks} ranks on {options.cores} cores"
            print(f"{title}:\n", flush=True)
            table = compare(collective, ranks, rivals, options)
            report(table)
            if options.plot:
                drawing = plot.draw(title, table.sizes, table.ours, table.theirs)
                options.plot.write_text(drawing, encoding="utf-8")
                options.plot = None


if __name__ == "__main__":
    main()
