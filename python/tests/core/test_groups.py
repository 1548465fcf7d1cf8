"""Groups that are made from a job's ranks."""

import numpy as np
import pytest
from core_support import PATIENCE, assert_quiet_success, on_ranks, run_python, together

import roundel


def test_a_split_makes_groups():
    def body(comm):
        group = comm.split(None if comm.rank == 1 else 0, key=-comm.rank)
        return group and (repr(group), group.all_gather(comm.rank).tolist())

    assert on_ranks(3, body) == [
        ("<roundel.Communicator rank 1 of 2>", [2, 0]),
        None,
        ("<roundel.Communicator rank 0 of 2>", [2, 0]),
    ]


def test_members_alone_make_a_group_and_their_order_gives_the_ranks():
    def body(comm):
        assert comm.members == [0, 1, 2, 3]
        if comm.rank == 1:
            return None
        three = comm.group([3, 0, 2])
        assert three.members == three.all_gather(comm.rank).tolist() == [3, 0, 2]
        # However a group was made, its members are ranks of the job.
        pair = three.split(None if comm.rank == 0 else 0)
        if pair is not None:
            assert pair.members == [3, 2]
            assert pair.group(np.array([2, 3])).all_gather(comm.rank).tolist() == [2, 3]
        return three.rank

    assert on_ranks(4, body) == [1, None, 2, 0]


def test_each_name_is_a_stream_of_calls_of_its_own():
    def body(comm):
        groups = {name: comm.group(range(2), name) for name in ("loss", "count")}
        values = {"loss": 1, "count": 100}
        order = sorted(groups, reverse=comm.rank == 1)
        cells = {it: groups[it].background.all_reduce(values[it]) for it in order}
        return {name: cell.result() for name, cell in cells.items()}

    assert on_ranks(2, body) == [{"loss": 2, "count": 200}] * 2


@pytest.mark.parametrize("members", [[], [0, 0], [0, 2], [1], [0, -1], "01", 0, {0, 1}])
def test_a_bad_list_of_members_is_refused_at_once(members):
    first, _second = roundel.Communicator.threads(2)
    with pytest.raises(roundel.InvalidArgumentError):
        first.group(members)


def test_members_in_other_orders_disagree():
    def body(comm):
        with pytest.raises(roundel.MismatchError):
            comm.group([comm.rank, 1 - comm.rank])
        assert comm.all_reduce(1) == 2

    on_ranks(2, body)


def test_a_group_is_closed_with_the_one_that_made_it():
    def body(comm):
        group, values = comm.group([0, 1]), np.ones((1024, 1024), np.uint8)
        reducing = group.background.all_reduce(values.T)
        comm.close()
        assert reducing.done() and values[-1, -1] == 2
        with pytest.raises(roundel.Error, match="closed"):
            group.barrier()

    on_ranks(2, body)


def test_a_message_names_the_job_s_rank_and_an_error_has_the_group_s():
    ranks = roundel.Communicator.threads(4, timeout=PATIENCE)
    one, three = together(*(lambda it=it: ranks[it].group([1, 3]) for it in (1, 3)))
    three.abort(KeyError())
    with pytest.raises(roundel.Error, match="rank 3 aborted") as raised:
        one.barrier()
    assert raised.value.ranks == (1,)


def test_a_dead_process_has_its_rank_in_the_job():
    program = """
    job, rank = roundel.Communicator.new_job(), 0
    while rank < 2 and os.fork() == 0:
        rank += 1
    comm = roundel.Communicator.join(job, rank, 3)
    pair = comm.split(rank % 2)
    if rank == 2:
        pair.receive(np.zeros(()), 0)
        os.kill(os.getpid(), signal.SIGKILL)
    if rank == 0:
        pair.send(0.0, 1)
        try:
            pair.barrier()
        except roundel.AbandonedError as error:
            print("rank 2" in str(error), "rank 1" in str(error), error.ranks)
    """
    assert_quiet_success(run_python(program), "True False (1,)\n")


def test_groups_of_processes_hold_no_thread_or_descriptor():
    program = """
    def resources():
        return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")]

    def used(name):
        group = comm.group([1, 0], name)
        assert group.background.all_reduce(1).result() == 2
        return group

    with roundel.Communicator.from_env() as comm:
        groups = [used("first")]
        before = resources()
        groups += [used(str(number)) for number in range(50)]
        assert all(now <= then + 1 for now, then in zip(resources(), before))
    """
    assert_quiet_success(run_python(program, ranks=2))
