//! What a job takes from the host, and what it does when that is short.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::{fs, process};

use roundel::ErrorKind::{OutOfMemory, System};
use roundel::Reduce;
use roundel::collective::JobId;
use rustix::process::Resource;

use super::harness::{Child, Part, ensemble, finish, patient, pause, say, scene};
use super::tools::{assert_works, bytes_in, descriptors, eventually, limited};
use crate::conformance::{assert_error, side_channel};

fn entries(directory: &str) -> usize {
    fs::read_dir(directory).unwrap().count()
}

fn mappings() -> usize {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    maps.matches("memfd:roundel").count()
}

/// This process's descriptors, threads and shared mappings.
fn holdings() -> [usize; 3] {
    // The first group opens the record of waits, which lasts as long as the process.
    drop(roundel::Communicator::threads(1));
    [
        entries("/proc/self/fd"),
        entries("/proc/self/task"),
        mappings(),
    ]
}

#[test]
fn a_job_takes_at_most_4_mib_a_rank_whatever_the_message() {
    use roundel::__private::prelude::*;

    ensemble(2, |part| {
        let options = roundel::Communicator::builder().cores(1);
        let comm = options.join(part.job, part.rank, part.size).unwrap();
        let mut data = vec![1u8; 16 << 20];
        comm.all_reduce(&mut data, Reduce::Max).unwrap();
        match part.rank {
            0 => comm.send(1, &data).unwrap(),
            _ => drop(comm.receive(0, &mut data).unwrap()),
        }
        let reserved = bytes_in("roundel-groups");
        assert!((1..=2 * (4 << 20)).contains(&reserved), "{reserved}");
        assert_eq!(bytes_in("roundel-heap"), 0);
    });
}

#[test]
fn a_thousand_groups_leak_nothing() {
    ensemble(2, |part| {
        let comm = part.join();
        // The heap of blocks is mapped at its first use.
        let first = [[0, 1], [1, 0]].map(|members| comm.group(&members, "").unwrap());
        first.iter().for_each(assert_works);
        let before = (holdings(), bytes_in("roundel-groups"));
        comm.barrier().unwrap();
        for turn in 0..1000 {
            let group = comm
                .split(Some(part.rank as u32 * (turn % 2)), 0)
                .unwrap()
                .unwrap();
            let sending = group.start_send(group.rank(), [1]);
            assert_works(&group);
            sending.wait().unwrap();
        }
        eventually(|| holdings() == before.0 && bytes_in("roundel-groups") <= before.1);
    });
}

#[test]
fn a_group_takes_at_most_64_kib_a_rank_and_no_thread_or_descriptor() {
    const GROUPS: u64 = 200;
    ensemble(3, |part| {
        let (comm, mut data) = (part.join(), vec![1u8; 70_000]);
        let private = || {
            let status = fs::read_to_string("/proc/self/status").unwrap();
            let kib = status
                .split("RssAnon:")
                .nth(1)
                .unwrap()
                .split_whitespace()
                .next()
                .unwrap();
            kib.parse::<u64>().unwrap() << 10
        };
        let mut make = |number: u64| {
            let group = comm.group(&[0, 1, 2], &number.to_string()).unwrap();
            group.all_reduce(&mut data, Reduce::Max).unwrap();
            group
                .start_in_place(&roundel::collective::Op::barrier(), [0u8])
                .wait()
                .unwrap();
            group.send((part.rank + 1) % 3, &[1]).unwrap();
            group.receive((part.rank + 2) % 3, &mut [0]).unwrap();
            group
        };
        let _first: Vec<_> = (GROUPS..GROUPS + 10).map(&mut make).collect();
        let before = (holdings(), bytes_in("roundel-groups"), private());
        let _groups: Vec<_> = (0..GROUPS).map(make).collect();
        assert_eq!(holdings()[..2], before.0[..2]);
        let shared = (bytes_in("roundel-groups") - before.1) / 3;
        // A sanitizer's allocator keeps what has been freed.
        let private = if cfg!(any(roundel_asan, roundel_tsan)) {
            0
        } else {
            private().saturating_sub(before.2)
        };
        assert!(
            (shared + private) / GROUPS <= 64 << 10,
            "{shared} and {private} bytes"
        );
        comm.barrier().unwrap();
    });
}

#[test]
fn splitting_and_dropping_needs_no_longer_file() {
    ensemble(2, |part| {
        let (comm, mut data) = (part.join(), vec![1u8; 40_000]);
        let churn = || {
            for turn in 0..2000 {
                let group = comm
                    .split(Some(0), (turn % 2) * -(part.rank as i64))
                    .unwrap()
                    .unwrap();
                group.all_reduce(&mut data, Reduce::Max).unwrap();
            }
        };
        limited(Resource::Fsize, 16 << 20, churn);
    });
}

#[test]
fn a_thousand_jobs_leak_nothing() {
    ensemble(2, |part| {
        let (before, mut job) = (holdings(), part.job);
        for _ in 0..1000 {
            let (comm, mut next) = (
                Part { job, ..part }.join(),
                JobId::random().unwrap().to_bytes(),
            );
            let _heap = comm.allocate::<u8>(1).unwrap();
            comm.broadcast(&mut next, 0).unwrap();
            job = JobId::from_bytes(next);
        }
        eventually(|| holdings() == before);
    });
}

/// The kernel frees a socket or a file with no name when the last process that holds it ends.
#[test]
fn nothing_is_left_after_every_rank_is_killed() {
    let play = |part: Part| {
        let comm = part.join();
        let _held = (side_channel(&comm), comm.allocate::<u8>(1 << 20).unwrap());
        say("joined");
        pause();
    };
    scene(play, |stage| {
        let ranks = stage.start_all(3);
        let mut sockets = BTreeSet::new();
        for rank in &ranks {
            rank.expect("joined");
            let maps = fs::read_to_string(format!("/proc/{}/maps", rank.id())).unwrap();
            let mut shared = maps.lines().filter(|line| line.contains(" rw-s "));
            assert!(
                shared.all(|line| line.contains("/memfd:roundel-")),
                "{maps}"
            );
            let inode = |path| fs::metadata(path).unwrap().ino();
            sockets.extend(descriptors(rank.id(), "socket:").into_iter().map(inode));
        }
        let names = || -> Vec<String> {
            let table = fs::read_to_string("/proc/net/unix").unwrap();
            let name = |line: &str| {
                let (inode, name) = line.split_once(" @roundel-")?;
                let inode = inode.split_whitespace().last()?.parse().ok()?;
                sockets.contains(&inode).then(|| name.to_owned())
            };
            table.lines().filter_map(name).collect()
        };
        eventually(|| names().len() == 1);
        ranks.iter().for_each(Child::kill);
        eventually(|| names().is_empty());
    });
}

/// Each attempt allows one more descriptor, so every step of a join fails in turn.
#[test]
fn too_few_descriptors_is_an_error_at_creation() {
    for poor in [0, 1] {
        let play = |part: Part| {
            if part.rank != poor {
                return drop(part.try_join(patient()));
            }
            let spare: u64 = std::env::var("SPARE").unwrap().parse().unwrap();
            let before = holdings();
            match limited(Resource::Nofile, before[0] as u64 - 1 + spare, || {
                part.try_join(patient())
            }) {
                Ok(_) => say("joined"),
                Err(error) => {
                    assert_eq!(error.kind(), System, "{error}");
                    assert!(error.to_string().contains("Too many open files"), "{error}");
                    eventually(|| holdings() == before);
                    say("refused");
                }
            }
        };
        scene(play, |stage| {
            let needed = (0..20).find(|spare| {
                let stage = stage.with_new_job();
                let _rich = stage.start(1 - poor, 2);
                let poor = Child::start(stage.command(poor, 2).env("SPARE", spare.to_string()));
                poor.hear() == "joined"
            });
            assert!(needed.is_some_and(|needed| needed > 4), "{needed:?}");
        });
    }
}

fn address_space() -> u64 {
    let pages = fs::read_to_string(format!("/proc/{}/statm", process::id())).unwrap();
    let pages: u64 = pages.split(' ').next().unwrap().parse().unwrap();
    pages * rustix::param::page_size() as u64
}

#[test]
fn too_little_memory_to_join_is_an_error_on_every_rank() {
    ensemble(2, |part| {
        let limit = if part.rank == 0 { 100_000 } else { 1 << 30 };
        let error = limited(Resource::Fsize, limit, || part.try_join(patient())).unwrap_err();
        assert_error(&error, OutOfMemory, &[0], "limited to 100000");
    });
}

/// It has room for its door, and for a caller once it has let go of all else.
#[test]
fn a_rank_0_that_cannot_make_its_files_tells_those_who_wait() {
    let play = |part: Part| {
        let policy = patient().warn_after(std::time::Duration::ZERO);
        let join = || part.try_join(policy.on_warning(|_| say("waiting")));
        let limit = holdings()[0] as u64 + if part.rank == 0 { 2 } else { 100 };
        let error = limited(Resource::Nofile, limit, join).unwrap_err();
        assert_error(&error, System, &[0], "Too many open files");
    };
    scene(play, |stage| {
        let guest = stage.start(1, 2);
        guest.expect("waiting");
        finish([stage.start(0, 2), guest]);
    });
}

#[test]
fn a_rank_that_cannot_map_the_memory_is_named_on_every_rank() {
    for poor in [0, 2] {
        ensemble(3, |part| {
            let room = if part.rank == poor { 1 << 20 } else { 1 << 30 };
            let join = || part.try_join(patient());
            let error = limited(Resource::As, address_space() + room, join).unwrap_err();
            assert_error(&error, OutOfMemory, &[poor], "cannot map shared memory");
        });
    }
}

/// Makes `fallocate` refuse every mode but 0, as it does under gVisor.
fn refuse_fallocate_modes() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, k, jt, jf| libc::sock_filter {
        code: code as u16,
        jt,
        jf,
        k,
    };
    let (load, equals) = (BPF_LD | BPF_W | BPF_ABS, BPF_JMP | BPF_JEQ);
    // The call's number is at 0, and its second argument at 24.
    let mut steps = [
        step(load, 0, 0, 0),
        step(equals, libc::SYS_fallocate as u32, 0, 3),
        step(load, 24, 0, 0),
        step(equals, 0, 1, 0),
        step(
            BPF_RET,
            libc::SECCOMP_RET_ERRNO | libc::EOPNOTSUPP as u32,
            0,
            0,
        ),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0),
    ];
    let filter = libc::sock_fprog {
        len: steps.len() as u16,
        filter: steps.as_mut_ptr(),
    };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the kernel copies the filter, which has that many steps.
    let code = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter) };
    assert_eq!(code, 0);
}

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "an emulator has no seccomp")]
fn memory_that_the_kernel_cannot_free_is_cleared_and_reused() {
    ensemble(2, |part| {
        refuse_fallocate_modes();
        let comm = part.join();
        for _ in 0..50 {
            let mut slice = comm.allocate::<u8>(100_000).unwrap();
            assert!(slice[..] == [0; 100_000]);
            slice.fill(1);
            assert_works(&comm.split(Some(0), 0).unwrap().unwrap());
        }
        assert_eq!(
            comm.allocate::<u8>(1 << 39).unwrap_err().kind(),
            OutOfMemory
        );
        assert!((1..1 << 20).contains(&bytes_in("roundel-heap")));
    });
}

#[test]
fn too_little_memory_for_a_sub_group_is_an_error_on_every_rank() {
    ensemble(2, |part| {
        let comm = part.join();
        let room = if part.rank == 1 { 100_000 } else { 1 << 30 };
        let split = || comm.split(Some(0), 0);
        let error = limited(Resource::As, address_space() + room, split).unwrap_err();
        assert_error(&error, OutOfMemory, &[1], "cannot map shared memory");
    });
}

#[test]
fn the_others_hear_of_a_rank_with_too_few_descriptors() {
    ensemble(8, |part| {
        let spare = if part.rank == 3 { 8 } else { 100 };
        let limit = entries("/proc/self/fd") as u64 + spare;
        let error = limited(Resource::Nofile, limit, || part.try_join(patient())).unwrap_err();
        assert_error(&error, System, &[3], "Too many open files");
    });
}
