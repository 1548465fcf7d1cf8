"""Who waits for what, from inside a process and from outside."""

import json
import subprocess
import sys

import numpy as np
import pytest
from core_support import PATIENCE, together, until

import roundel

COMMAND = [sys.executable, "-m", "roundel"]


def test_a_runtime_gives_its_levels_and_its_waits():
    def own_waits():
        ranks = [rank for job in runtime.status()["jobs"] for rank in job["ranks"]]
        return [wait for rank in ranks for wait in rank["waits"]]

    def look_and_come():
        try:
            until(own_waits)
            return own_waits()
        finally:
            late.barrier()

    early, late = roundel.Communicator.threads(2, timeout=PATIENCE)
    with roundel.Runtime(cpu_devices=2) as runtime, early, late:
        runtime.infeeds[1].push(np.zeros(1024, np.uint8))
        status = runtime.status()
        assert status["infeeds"] == [feed.stats() for feed in runtime.infeeds]
        assert status["infeeds"][1]["queued"] >= 1024
        assert status["memory"] == [it.memory_stats() for it in runtime.devices]
        assert (status["hand_offs"], len(status["outfeeds"])) == ([], 2)
        _, [wait] = together(early.barrier, look_and_come)
        assert (wait["call"], wait["ranks"]) == ("barrier", [1])
    with pytest.raises(roundel.ClosedError):
        runtime.status()


def test_the_command_finds_a_cycle_under_the_launcher():
    program = (
        "import roundel\n"
        f"comm = roundel.Communicator.from_env(timeout={PATIENCE})\n"
        "other = comm.split(0)\n"
        "other.background.barrier().result() if comm.rank else comm.barrier()\n"
    )
    launch = [*COMMAND, "launch", "-n", "2", "--", sys.executable, "-c", program]
    with subprocess.Popen(launch, stderr=subprocess.DEVNULL) as launcher:

        def cycles():
            look = [*COMMAND, "status", "--json", str(launcher.pid)]
            jobs = json.loads(subprocess.check_output(look))["jobs"]
            return [cycle["steps"] for job in jobs for cycle in job["cycles"]]

        expected = [
            {"rank": 0, "call": "barrier", "blocked": True},
            {"rank": 1, "call": "barrier, as rank 1 of a group of 2", "blocked": True},
        ]
        try:
            until(lambda: cycles() == [expected])
        finally:
            launcher.terminate()
