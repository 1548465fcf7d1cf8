"""One rank of three on two hosts. The argument says when mpi4py is imported."""

import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import roundel


def bytes_sent():
    return int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())


if sys.argv[1] == "before":
    from mpi4py import MPI

comm = roundel.Communicator.from_env(timeout=60)

if sys.argv[1] == "after":
    from mpi4py import MPI

data, before = np.full(1 << 20, comm.rank, np.float32), bytes_sent()
comm.all_reduce(data)
comm.barrier()
assert (data == 3).all()
assert 1 <= (bytes_sent() - before) / data.nbytes <= 1.05

# Rounding on each host would stay at 256.
narrow = np.full(5, [256, 1, 1][comm.rank], ml_dtypes.bfloat16)
assert (comm.background.all_reduce(narrow).result() == 258).all()

with pytest.raises(roundel.MismatchError) as refused:
    comm.all_reduce(np.zeros(2 if comm.rank == 1 else 3))
assert list(refused.value.ranks) == [1]

if sys.argv[1] != "never":
    assert MPI.COMM_WORLD.allreduce(comm.rank) == 3
    comm.barrier()
mapped = Path("/proc/self/maps").read_text().split()
assert len({path for path in mapped if "/libmpi" in path}) == 1
sys.stdout.write("done\n")
