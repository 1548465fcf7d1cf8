"""Whole programs: how they start and end, and the examples."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[2] / "examples/torch"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
LAUNCH = ["-m", "roundel", "launch", "-n", "2", "--", sys.executable]


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=400, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_programs_end_cleanly(tmp_path):
    done = python("-W", "ignore", HERE / "exiting_ranks.py", tmp_path)
    codes = dict(line.split(" ", 1) for line in done.stdout.splitlines())
    assert codes.pop("by_an_exception") == "1 0"
    assert (len(codes), set(codes.values())) == (7, {"0 0"}), codes
    # The calls that nobody matches fail if the other rank is the first to leave.
    unread = r".* nobody read its result: rank [01] has left: .*\n"
    assert re.sub(unread, "", done.stderr) == ""


def test_mp_spawn_needs_no_import(tmp_path):
    program = tmp_path / "program.py"
    program.write_text("""
import sys, torch, torch.distributed as dist

def main(rank, store):
    dist.init_process_group("roundel", f"file://{store}", rank=rank, world_size=2)
    dist.all_reduce(data := torch.tensor(rank + 20))
    print(data.item())

if __name__ == "__main__":
    torch.multiprocessing.spawn(main, (sys.argv[1],), nprocs=2)
""")
    assert python(program, tmp_path / "store").stdout.replace("\n", "") == "4141"


def test_an_old_torch_gets_a_clear_message():
    program = """
import torch, torch.distributed as dist
torch.__version__ = "2.13.0+cpu"
assert dist.is_backend_available("roundel")
try:
    dist.init_process_group("roundel", store=dist.HashStore(), rank=0, world_size=1)
except ImportError as error:
    print(error)
"""
    assert "needs torch 2.14 or later, found 2.13.0+cpu" in python("-c", program).stdout


def test_the_training_example_learns_what_one_process_does():
    def losses(*launcher):
        output = python(*launcher, EXAMPLES / "train.py", "--steps=30").stdout
        return [float(it) for it in re.findall(r"loss (\S+)", output)]

    alone = losses()
    assert alone[-1] < 0.8 * alone[0]
    assert losses(*TORCHRUN) == pytest.approx(alone, abs=2e-3)


def test_the_generation_example_gives_the_tokens_of_one_process():
    pytest.importorskip("transformers")
    output = python(*LAUNCH, EXAMPLES / "generate.py", "--tokens=24", "--check").stdout
    assert "the same 24 tokens as one process" in output
