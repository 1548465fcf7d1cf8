//! Groups, and splits.

use std::time::Duration;

use roundel::__private::prelude::*;
use roundel::ErrorKind::{Abandoned, InvalidArgument, Mismatch, Timeout};
use roundel::collective::Op;
use roundel::tensor::Reduce;
use roundel::{Error, ErrorKind, WaitPolicy};

use super::failures::soon;
use super::{COUNTS, World, assert_error, pattern, pattern_sum, side_channel};

pub(crate) fn a_split_orders_ranks_by_key(world: &dyn World) {
    world.run(6, |comm| {
        let rank = comm.rank();
        let color = [Some(7), Some(u32::MAX), None][rank % 3].or((rank == 5).then_some(7));
        let key = [1, 0, 0, 1, -5, 0][rank];
        let Some(group) = comm.split(color, key).unwrap() else {
            return assert_eq!(rank, 2);
        };
        let mut members = vec![0; group.size()];
        group.all_gather(&[rank as u8], &mut members).unwrap();
        assert_eq!(
            members,
            if color == Some(7) {
                &[5, 0, 3][..]
            } else {
                &[4, 1]
            }
        );
        assert_eq!(usize::from(members[group.rank()]), rank);
    });
}

pub(crate) fn a_sub_group_outlives_its_parent(world: &dyn World) {
    world.run(3, |mut comm| {
        for _ in 0..50 {
            comm = side_channel(&comm);
            let mut data = [1];
            comm.all_reduce(&mut data, Reduce::Sum).unwrap();
            assert_eq!(data, [3]);
        }
    });
}

pub(crate) fn an_abort_reaches_sub_groups(world: &dyn World) {
    world.run(2, |comm| {
        let grandchild = side_channel(&comm).split(Some(0), -(comm.rank() as i64));
        let grandchild = grandchild.unwrap().unwrap();
        if comm.rank() == 0 {
            comm.abort(Error::other("bad batch"));
        }
        let error = grandchild.barrier().unwrap_err();
        assert_error(&error, ErrorKind::Other, &[1], "rank 0 aborted: bad batch");
    });
}

pub(crate) fn members_alone_make_a_group_in_their_order(world: &dyn World) {
    world.run(5, |comm| {
        assert_eq!(comm.members(), [0, 1, 2, 3, 4]);
        if comm.rank() == 2 {
            return;
        }
        let group = comm.group(&[4, 0, 3, 1], "").unwrap();
        let mut found = [0; 4];
        group.all_gather(&[comm.rank() as u8], &mut found).unwrap();
        assert_eq!((found, group.members()), ([4, 0, 3, 1], vec![4, 0, 3, 1]));
        // The list is of the job's ranks, whichever group makes the next.
        if [1, 4].contains(&comm.rank()) {
            let pair = group.group(&[1, 4], "pair").unwrap();
            let mut data = [comm.rank() as i32];
            pair.broadcast(&mut data, 1).unwrap();
            assert_eq!((data, pair.members()), ([4], vec![1, 4]));
        }
        assert_eq!(group.group(&[comm.rank()], "").unwrap().size(), 1);
    });
}

pub(crate) fn each_name_is_a_stream_of_its_own(world: &dyn World) {
    world.run(3, |comm| {
        let work = |name: &str, factor: i32| {
            let group = comm.group(&comm.members(), name).unwrap();
            for count in COUNTS.repeat(5) {
                let mut data: Vec<_> = pattern(comm.rank(), count)
                    .iter()
                    .map(|it| it * factor)
                    .collect();
                group.all_reduce(&mut data, Reduce::Sum).unwrap();
                assert!(
                    data.into_iter()
                        .eq(pattern_sum(3, count).iter().map(|it| it * factor))
                );
                group.send((comm.rank() + 1) % 3, &[factor]).unwrap();
                let mut got = [0];
                group.receive((comm.rank() + 2) % 3, &mut got).unwrap();
                assert_eq!(got, [factor]);
            }
        };
        std::thread::scope(|scope| {
            let mut streams = [("loader", 1), ("metrics", -1), ("", 2)];
            streams.rotate_left(comm.rank());
            _ = streams.map(|(name, factor)| scope.spawn(move || work(name, factor)));
        });
    });
}

pub(crate) fn the_same_group_can_be_made_again_and_again(world: &dyn World) {
    world.run(2, |comm| {
        let groups: Vec<_> = (0..20).map(|_| comm.group(&[0, 1], "").unwrap()).collect();
        let start = |turn: usize| {
            let index = if comm.rank() == 0 { turn } else { 19 - turn };
            (
                index,
                groups[index]
                    .start_in_place(&Op::all_reduce(Reduce::Sum), vec![index as i32; 10_000]),
            )
        };
        for (index, call) in (0..20).map(start).collect::<Vec<_>>() {
            assert!(call.wait().unwrap() == vec![2 * index as i32; 10_000]);
        }
    });
}

pub(crate) fn a_bad_list_of_members_is_refused(world: &dyn World) {
    world.run(3, |comm| {
        let rank = comm.rank();
        let lists: [(&[usize], _); 4] = [
            (&[], "is not among them"),
            (&[(rank + 1) % 3], "is not among them"),
            (&[rank, rank], "twice"),
            (&[rank, 3], "expected members below 3"),
        ];
        for (members, text) in lists {
            assert_error(
                &comm.group(members, "").unwrap_err(),
                InvalidArgument,
                &[],
                text,
            );
        }
        let members = if rank == 1 { [1, 0, 2] } else { [2, 1, 0] };
        let odd = members.iter().position(|&member| member == 1).unwrap();
        let text = "rank 1 asked for the making of a group as [1, 0, 2]";
        assert_error(
            &comm.group(&members, "").unwrap_err(),
            Mismatch,
            &[odd],
            text,
        );
        comm.group(&[2, 1, 0], "").unwrap().barrier().unwrap();
    });
}

pub(crate) fn a_member_that_never_comes_is_named(world: &dyn World) {
    world.run(3, |comm| {
        let impatient = WaitPolicy::default().fail_after(Duration::from_millis(30));
        // The first member, who would invite the other, and then the one who would be invited.
        for (caller, absent, at_fault) in [(2, 1, 0), (1, 2, 1)] {
            if comm.rank() == caller {
                let error = comm
                    .group_with(&[1, 2], &caller.to_string(), impatient.clone())
                    .unwrap_err();
                assert_error(&error, Timeout, &[at_fault], &format!("for rank {absent}"));
            }
            comm.barrier().unwrap();
        }
        let name = |rank: usize| comm.group(&[rank, comm.rank()], "").unwrap_err();
        if comm.rank() == 1 {
            assert_error(&name(0), Abandoned, &[0], "rank 0 has left");
            assert_error(&name(2), Abandoned, &[0], "rank 2 has left");
        }
    });
}

pub(crate) fn an_abort_reaches_a_group_that_is_being_made(world: &dyn World) {
    for quitter in [0, 1] {
        world.run(2, |comm| {
            let (parent, rank) = (side_channel(&comm), comm.rank());
            match rank == quitter {
                true => parent.abort(Error::other("bad batch")),
                false => assert_error(
                    &parent.group(&[0, 1], "").unwrap_err(),
                    ErrorKind::Other,
                    &[quitter],
                    "bad batch",
                ),
            }
            comm.barrier().unwrap();
        });
    }
}

pub(crate) fn a_failed_attempt_at_a_group_is_no_part_of_the_next(world: &dyn World) {
    world.run(3, |comm| {
        let brief = WaitPolicy::default().fail_after(Duration::from_millis(30));
        let ended = comm.group(&[0, 1, 2], "ended").unwrap();
        for alone in 0..3 {
            if comm.rank() == alone {
                let error = comm.group_with(&[0, 1, 2], "a", brief.clone()).unwrap_err();
                assert_eq!(error.kind(), Timeout, "{error}");
            }
            comm.barrier().unwrap();
            comm.group(&[0, 1, 2], "a").unwrap().barrier().unwrap();
        }
        if comm.rank() == 0 {
            ended.abort(Error::new(ErrorKind::Cancelled, "stop"));
        }
        ended.barrier().unwrap_err();
        assert_error(
            &ended.group(&[0, 1, 2], "a").unwrap_err(),
            ErrorKind::Cancelled,
            &[0],
            "stop",
        );
        comm.group(&[0, 1, 2], "a").unwrap().barrier().unwrap();
    });
}

pub(crate) fn messages_name_the_ranks_of_the_job(world: &dyn World) {
    world.run(4, |comm| {
        let (column, rank) = (
            comm.split(Some(comm.rank() as u32 % 2), 0)
                .unwrap()
                .unwrap(),
            comm.rank(),
        );
        let [first, second] = [rank % 2, rank % 2 + 2];
        let error = column
            .broadcast(&mut vec![0u8; 1 + rank / 2], 0)
            .unwrap_err();
        assert_error(
            &error,
            Mismatch,
            &[0, 1],
            &format!("; rank {second} asked for"),
        );
        let error = column.broadcast(&mut [0u8], rank / 2 * 5).unwrap_err();
        assert_error(
            &error,
            InvalidArgument,
            &[1],
            &format!("rank {second} cannot take part in broadcast"),
        );
        if rank == first {
            let error = column
                .receive(
                    roundel::collective::Route::rank(1).deadline(soon()),
                    &mut [0],
                )
                .unwrap_err();
            let group = format!("in the group of ranks {first}, {second},");
            let text = format!("receive from rank {second} with tag 0 on rank {first}, {group}");
            assert_error(&error, Timeout, &[1], &text);
        }
        comm.barrier().unwrap();
        if rank == first {
            assert_error(
                &column.barrier().unwrap_err(),
                Abandoned,
                &[1],
                &format!("rank {second} has left"),
            );
        }
    });
}
