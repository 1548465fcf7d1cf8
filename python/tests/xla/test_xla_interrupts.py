"""Ctrl-C and the interpreter's exit end a program's waits."""

import subprocess
import sys
from pathlib import Path

import pytest


# A shell starts its background jobs with SIGINT ignored.
@pytest.mark.parametrize("inherited", ["--default-signal=INT", "--ignore-signal=INT"])
def test_interrupts_and_exit(inherited):
    script = Path(__file__).with_name("xla_interrupted.py")
    done = subprocess.run(
        ["env", inherited, sys.executable, script],
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    steps = [
        *["infeed"] * 4,
        *["first use"] * 2,
        "busy loop",
        "collective",
        "stream",
        "own handler",
        "exit",
    ]
    assert (done.stdout.splitlines(), done.returncode) == (steps, 0), done.stderr
