//! Joining with an id, and those who are refused.

use std::time::Duration;

use roundel::ErrorKind::{InvalidArgument, InvalidState, Mismatch, Timeout};
use roundel::collective::{Communicator, JobId};
use roundel::{ErrorKind, Reduce, WaitPolicy};
use rustix::process::Resource;

use super::harness::{Child, Part, ensemble, finish, patient, pause, say, scene};
use super::tools::{assert_works, become_nobody, limited};
use crate::conformance::assert_error;

#[test]
fn a_job_id_survives_text_and_bytes() {
    let job = JobId::random().unwrap();
    assert_ne!(job, JobId::random().unwrap());
    assert_eq!(job.to_string().parse::<JobId>().unwrap(), job);
    assert_eq!(JobId::from_bytes(job.to_bytes()), job);
    for text in ["", "12", &"g".repeat(32), &format!("+{}", "1".repeat(31))] {
        let error = text.parse::<JobId>().unwrap_err();
        assert_error(&error, InvalidArgument, &[], "32 hexadecimal digits");
    }
}

#[test]
fn the_rank_and_the_size_are_checked() {
    let job = JobId::random().unwrap();
    for (rank, size, text) in [(0, 0, "1 to 256"), (0, 257, "1 to 256"), (2, 2, "below 2")] {
        let error = Communicator::builder().join(job, rank, size).unwrap_err();
        assert_error(&error, InvalidArgument, &[], text);
    }
}

#[test]
fn a_wait_for_rank_0_warns_and_goes_on() {
    let play = |part: Part| {
        let first = (part.rank == 1).then_some(Duration::ZERO);
        let policy = patient().warn_after(first);
        let policy = policy.on_warning(|warning| say(format_args!("{:?}", warning.ranks)));
        assert_works(&part.try_join(policy).unwrap());
    };
    scene(play, |stage| {
        let early = stage.start(1, 2);
        early.expect("[0]");
        finish([stage.start(0, 2), early]);
    });
}

#[test]
fn a_join_that_times_out_names_the_absent_ranks_to_all() {
    let play = |part: Part| {
        let policy = match part.rank {
            2 => WaitPolicy::default().fail_after(Duration::from_secs(2)),
            _ => patient(),
        };
        let error = part.try_join(policy).unwrap_err();
        assert_error(&error, Timeout, &[3, 4], "for ranks 3, 4: not started");
    };
    scene(play, |stage| {
        let patient = [0, 1].map(|rank| stage.start(rank, 5));
        patient[1].wait_until_admitted();
        stage.start(2, 5).finish();
        finish(patient);
    });
}

const INTRUDER: &str = "ROUNDEL_TEST_INTRUDER";

/// A process that says that it is `rank` of `size` comes to a job of three, after `prepare`. While the
/// job is joining that fails every rank, and afterwards only itself.
fn refused((rank, size): (usize, usize), prepare: fn(), kind: ErrorKind, text: &str) {
    for ranks in [2, 3] {
        let play = |part: Part| {
            if std::env::var_os(INTRUDER).is_some() {
                prepare();
            } else if ranks == 3 {
                let comm = part.join();
                say("joined");
                pause();
                return assert_works(&comm);
            }
            assert_error(&part.try_join(patient()).unwrap_err(), kind, &[rank], text);
        };
        scene(play, |stage| {
            let job: Vec<_> = (0..ranks).map(|rank| stage.start(rank, 3)).collect();
            job[1].wait_until_admitted();
            let joined = || job.iter().filter(|_| ranks == 3);
            joined().for_each(|rank| rank.expect("joined"));
            Child::start(stage.command(rank, size).env(INTRUDER, "1")).finish();
            joined().for_each(Child::resume);
            finish(job);
        });
    }
}

#[test]
fn a_duplicate_rank_fails_a_join_at_once_and_not_a_job() {
    for rank in [0, 1] {
        refused((rank, 3), || (), InvalidState, "another process has joined");
    }
}

#[test]
fn another_size_fails_a_join_at_once_and_not_a_job() {
    for rank in [2, 8] {
        refused(
            (rank, 9),
            || (),
            Mismatch,
            "has 3 ranks, and that process expects 9",
        );
    }
}

#[test]
fn another_user_fails_a_join_at_once_and_not_a_job() {
    if !rustix::process::geteuid().is_root() {
        return eprintln!("skipped: only root can start a process as another user");
    }
    refused(
        (2, 3),
        become_nobody,
        Mismatch,
        "different users, 0 and 65534",
    );
}

/// One of these is an impossible size, and one too small for its own rank.
#[test]
fn a_rank_with_bad_arguments_fails_those_who_wait_for_it() {
    for (bad, size) in [(0, 0), (1, 1)] {
        let play = |part: Part| {
            let policy = patient().warn_after(Duration::ZERO);
            let error = part.try_join(policy.on_warning(|_| say("waiting")));
            match part.rank == bad {
                true => assert_eq!(error.unwrap_err().kind(), InvalidArgument),
                false => assert!([InvalidArgument, Mismatch].contains(&error.unwrap_err().kind())),
            }
        };
        scene(play, |stage| {
            let good = stage.start(1 - bad, 2);
            good.expect("waiting");
            finish([stage.start(bad, size), good]);
        });
    }
}

#[test]
fn a_wrong_job_id_meets_nobody() {
    let play = |part: Part| {
        if std::env::var_os(INTRUDER).is_none() {
            return assert_works(&part.join());
        }
        let error = part.try_join(patient().fail_after(Duration::from_millis(50)));
        assert_error(&error.unwrap_err(), Timeout, &[0], "given another job id");
    };
    scene(play, |stage| {
        let host = stage.start(0, 2);
        host.wait_until_admitted();
        Child::start(stage.with_new_job().command(1, 2).env(INTRUDER, "1")).finish();
        finish([stage.start(1, 2), host]);
    });
}

/// With the usual limit on descriptors, which for anyone but root also bounds those in flight.
#[test]
fn a_job_can_have_256_ranks() {
    ensemble(Communicator::MAX_PROCESSES, |part| {
        become_nobody();
        let comm = limited(Resource::Nofile, 1024, || part.join());
        let mut ranks = [0u8; 256];
        comm.all_gather(&[part.rank as u8], &mut ranks).unwrap();
        assert!(ranks.into_iter().eq(0..=255));

        let mut heap = comm.allocate::<u32>(20_000).unwrap();
        for data in [&mut vec![0; 20_000][..], &mut heap] {
            data.fill(part.rank as u32);
            comm.all_reduce(data, Reduce::Sum).unwrap();
            assert!(data.iter().all(|&sum| sum == 255 * 128));
        }
    });
}
