"""Signal handlers that run while a call waits, each in an interpreter of its own."""

import pytest
from core_support import assert_quiet_success, run_python

BATCHES = {
    "push_stacked": ("feed.push_stacked(np.zeros(10**6))", "feed.pop()"),
    "pop_stacked": ("feed.pop_stacked(10**6)", "feed.push(0)"),
}


@pytest.mark.parametrize("batch", BATCHES)
def test_ctrl_c_ends_a_batch_whose_waits_are_all_short(batch):
    call, other_end = BATCHES[batch]
    program = f"""
    feed = roundel.Infeed(budget=256)

    def trickle():
        for count in range(10**6):
            {other_end}
            time.sleep(0.002)
            if count == 5:
                os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=trickle, daemon=True).start()
    try:
        {call}
    except KeyboardInterrupt:
        print("interrupted")
    """
    assert_quiet_success(run_python(program), "interrupted\n")


def test_a_handler_cannot_reenter_the_collective_that_it_interrupted():
    program = """
    calls = [
        lambda comm: comm.barrier(),
        lambda comm: comm.background.all_reduce(1).result(),
        lambda comm: comm.split(0),
    ]
    for call in calls:
        (first, second), (alone,) = map(roundel.Communicator.threads, (2, 1))
        signal.signal(signal.SIGALRM, lambda *_: (alone.barrier(), call(first)))
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            first.barrier()
        except roundel.InvalidStateError as error:
            assert "signal handler" in str(error)
        print(second.background.barrier().exception().ranks)
    """
    assert_quiet_success(run_python(program), "(0,)\n" * 3)


def test_numpy_gets_whatever_a_handler_raises_and_gets_it_once():
    program = """
    (device,), gate = roundel.Runtime().devices, roundel.Cell()
    (pending,) = device.execute(lambda out: gate.result(), outputs=[(1, int)])

    def handler(*_):
        raise kind

    signal.signal(signal.SIGALRM, handler)
    for kind, read in [(KeyboardInterrupt, memoryview), (LookupError, np.asarray)]:
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            read(pending)
        except kind:
            print(device.put(1).__array__())
    gate.set_result(None)
    """
    assert_quiet_success(run_python(program), "1\n1\n")
