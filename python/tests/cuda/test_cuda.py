"""Runs `cuda_cases.py` in a process for each driver, since a process has only one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from numpy._core import _multiarray_umath

import roundel

HERE = Path(__file__).parent


def run_cases(**variables):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    done = subprocess.run(
        [*command, "--timeout=120", HERE / "cuda_cases.py"],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """A folder in which `libcuda.so.1` is the stand-in, and `libcuda.so` is no driver."""
    build = ["cargo", "build", "-p", "cuda-stand-in", "--message-format=json"]
    lines = subprocess.check_output(build, cwd=HERE, text=True).splitlines()
    files = [name for line in lines for name in json.loads(line).get("filenames", [])]
    folder = tmp_path_factory.mktemp("driver")
    [library] = [name for name in files if name.endswith("libcuda_stand_in.so")]
    (folder / "libcuda.so.1").symlink_to(library)
    (folder / "libcuda.so").symlink_to(_multiarray_umath.__file__)
    return str(folder)


@pytest.mark.parametrize("seed", [1, 2])
def test_on_the_stand_in(stand_in, seed):
    path = os.pathsep.join(filter(None, [stand_in, os.getenv("LD_LIBRARY_PATH")]))
    report = run_cases(LD_LIBRARY_PATH=path, CUDA_STAND_IN=f"seed {seed}")
    assert "skipped" not in report


def run_python(stand_in: str, *arguments: str) -> None:
    variables = os.environ | {"LD_LIBRARY_PATH": stand_in}
    subprocess.run([sys.executable, *arguments], env=variables, check=True)


def test_a_child_that_is_forked_after_counting_can_use_a_gpu(stand_in: str) -> None:
    program = """
import os, roundel
assert roundel.cuda_device_count() == 2
if os.fork() == 0:
    with roundel.Runtime(cuda_devices=[1]) as runtime:
        os._exit(int(runtime.devices[0].put(7)))
assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
"""
    run_python(stand_in, "-c", program)


def test_the_benchmark_opens_the_same_library(stand_in: str) -> None:
    command = "-m roundel bench infeed --device cuda --sizes 64 --items 1"
    run_python(stand_in, *command.split())


def test_on_this_machine():
    if roundel.cuda_device_count() > 0:
        run_cases()
    else:
        with pytest.raises(roundel.UnsupportedError, match="cannot open cuda:0"):
            roundel.Runtime(cuda_devices=[0])
