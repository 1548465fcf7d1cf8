"""Times all-reduce in a loop, beside Gloo, while other processes want the cores as loaders do.

    python benches/torch/busy.py

There are two ranks, which are not bound, and two spinning processes for each core. Between its
calls a rank does a small matrix product. A figure is the mean time of a turn of that loop, since
the slow turns are what matter here, and then the median over the runs.
"""

import multiprocessing
import os
import statistics
import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist
from collectives import report

CALLS = {1 << 10: 600, 256 << 10: 300, 4 << 20: 100, 32 << 20: 15}
RUNS = 5
RANKS = 2


def spin() -> None:
    while True:
        pass


def mean_microseconds(size: int, calls: int, group: Any) -> float:
    work, data = torch.randn(128, 128), torch.zeros(size // 4)
    dist.all_reduce(data, group=group)
    start = time.perf_counter()
    for call in range(calls):
        work @ work
        data[-1] = call
        dist.all_reduce(data, group=group)
        if data[-1] != call * RANKS:
            raise SystemExit(f"call {call} gave {data[-1]}")
    return (time.perf_counter() - start) / calls * 1e6


def be_rank(rank: int, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("roundel", f"file://{store}", rank=rank, world_size=RANKS)
    groups = [None, dist.new_group(backend="gloo")]
    fork = multiprocessing.get_context("fork")
    spinners = [fork.Process(target=spin, daemon=True) for _ in os.sched_getaffinity(0)]
    for spinner in spinners:
        spinner.start()
    report(f"{'bytes':>10} {'roundel µs':>11} {'gloo µs':>11} {'ratio':>6}")
    for size, calls in CALLS.items():
        runs = [
            [mean_microseconds(size, calls, it) for it in groups] for _ in range(RUNS)
        ]
        ours, theirs = map(statistics.median, zip(*runs, strict=True))
        report(f"{size:10} {ours:11.0f} {theirs:11.0f} {theirs / ours:6.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        start = multiprocessing.get_context("spawn").Process
        ranks = [
            start(target=be_rank, args=(it, f"{folder}/store")) for it in range(RANKS)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
        raise SystemExit(any(rank.exitcode for rank in ranks))
