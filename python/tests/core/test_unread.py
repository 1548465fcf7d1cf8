"""Failures that nobody reads, each in an interpreter of its own."""

import pytest
from core_support import assert_quiet_success, run_python

FAIL = """
import asyncio, gc
runtime = roundel.Runtime()
def fail(*_):
    raise KeyError("bad input")
def ended(cell):
    while not cell.done():
        time.sleep(0.001)
    return cell
"""


@pytest.mark.parametrize(
    "work",
    [
        "runtime.spawn(fail)",
        "kept = ended(runtime.spawn(fail)); gc.collect()",
        "runtime.spawn(fail).add_done_callback(lambda cell: None)",
        "runtime.spawn(lambda: runtime.spawn(fail).result()); time.sleep(0.2)",
        "runtime.devices[0].execute(fail, outputs=[(1, int)])",
        "kept = runtime.devices[0].execute(fail, outputs=[(1, int)]); time.sleep(0.2); gc.collect()",
    ],
)
def test_work_that_fails_unread_is_reported_once(work):
    done = run_python(f"{FAIL}{work}\nruntime.close()")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 0
    assert line.startswith("roundel: warning: ")
    assert "nobody read" in line


@pytest.mark.parametrize(
    "read",
    [
        "runtime.spawn(fail).exception()",
        "runtime.spawn(fail).add_done_callback(lambda cell: cell.exception())",
        "async def wait(): await runtime.spawn(fail)\ntry: asyncio.run(wait())\nexcept roundel.Error: pass",
        "a, b = runtime.devices[0].execute(fail, outputs=[(1, int)] * 2)\ntry: b.numpy()\nexcept roundel.Error: pass",
        "(comm,) = roundel.Communicator.threads(1)\ncomm.background.receive(np.ones(1), 0).cancel()",
    ],
)
def test_a_failure_that_was_read_is_not_reported(read):
    assert_quiet_success(run_python(f"{FAIL}{read}\nruntime.close()"))


def test_every_rank_reports_a_background_call():
    program = """
    comm = roundel.Communicator.from_env()
    comm.background.all_reduce(np.ones(4 + comm.rank))
    comm.barrier()
    try:
        comm.broadcast(np.ones(1), root="first")
    except (TypeError, roundel.Error):
        comm.close()
    """
    lines = run_python(program, ranks=2).stderr.splitlines()
    assert ["nobody read" in it and "disagree" in it for it in lines] == [True] * 2


def test_a_forked_child_reports_nothing_of_its_parents():
    program = """
cell = ended(runtime.spawn(fail))
import warnings; warnings.simplefilter("ignore")
if not os.fork():
    sys.exit()
os.wait()
cell.exception()
    """
    assert_quiet_success(run_python(FAIL + program))


def test_a_forked_child_keeps_an_array_that_its_parent_drops():
    program = """
    import multiprocessing, warnings
    warnings.simplefilter("ignore")
    comm, fork = roundel.Communicator.from_env(), multiprocessing.get_context("fork")
    weights, dropped = comm.zeros(1 << 14, "f4"), fork.Event()
    weights[:] = 7
    saver = fork.Process(target=lambda: dropped.wait() and print(set(weights.tolist())))
    saver.start()
    weights = comm.zeros(1, "f4")
    dropped.set()
    saver.join()
    """
    done = run_python(program, ranks=1)
    assert (done.returncode, done.stdout.split()[-1]) == (0, "{7.0}")
