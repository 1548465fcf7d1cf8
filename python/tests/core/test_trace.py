import json
import time

import pytest
from core_support import assert_quiet_success, run_python


@pytest.fixture
def events(tmp_path, monkeypatch):
    """Turns tracing on for new interpreters. Gives those of a phase, by name."""
    path = tmp_path / "trace.json"
    monkeypatch.setenv("ROUNDEL_TRACE", str(path))

    def find(phase, name):
        found = json.loads(path.read_text(encoding="utf-8"))
        return [it for it in found if (it["ph"], it["name"]) == (phase, name)]

    return find


def test_the_ranks_of_a_job_share_a_trace_on_pythons_clock(events):
    program = """
        with roundel.Communicator.from_env() as comm:
            comm.all_reduce(np.ones(4, np.float32))
            comm.background.all_gather(np.ones(2)).result()
        os._exit(0)
    """
    began = time.monotonic()
    assert_quiet_success(run_python(program, ranks=2))
    reduces = events("B", "all-reduce")
    assert all(began < it["ts"] / 1e6 < time.monotonic() for it in reduces)
    labels = {it["pid"]: it["args"]["name"] for it in events("M", "process_name")}
    ranks = {it["args"]["rank"]: labels[it["pid"]].split(":")[0] for it in reduces}
    assert ranks == {0: "rank 0", 1: "rank 1"}
    assert len(events("b", "all-gather")) == len(events("e", "all-gather")) == 2


def test_steps_feeds_rendezvous_and_a_forked_child(events, monkeypatch):
    program = """
        def scale(x, out):
            out[:] = 2 * x

        with roundel.Runtime() as runtime:
            x = runtime.devices[0].put(np.ones(3))
            runtime.devices[0].execute(scale, x, outputs=[x])[0].numpy()
        feed = roundel.Infeed()
        feed.push(np.ones(3))
        feed.pop()
        if os.fork() == 0:
            roundel.Rendezvous('the "child"').meet("key", 0, 1, 5, combine=sum)
        else:
            os.wait()
    """
    # Python warns of a fork in a process that has threads.
    monkeypatch.setenv("PYTHONWARNINGS", "ignore::DeprecationWarning")
    assert_quiet_success(run_python(program))
    (step,), (met,) = events("E", "scale"), events("E", 'the "child"')
    assert step["cat"] == "execution" and step["pid"] != met["pid"]
    assert events("E", "task") and events("E", "leader")
    full, empty = events("C", "the infeed of cpu:0")
    assert full["args"]["queued bytes"] >= 24 and empty["args"]["queued bytes"] == 0
