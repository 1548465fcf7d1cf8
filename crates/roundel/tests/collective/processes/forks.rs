//! Forked children of a rank.

use std::io::Read;
use std::panic::{AssertUnwindSafe, catch_unwind};

use roundel::ErrorKind::InvalidState;
use roundel::collective::{JobId, Op};
use roundel::{Communicator, Error, Reduce};

use super::harness::ensemble;
use super::tools::{assert_works, bytes_in};
use crate::conformance::assert_error;

/// Runs `work` on a copy of `owned` in a forked child, and checks that it does not panic.
fn in_forked_child<T>(owned: T, work: impl FnOnce(T)) -> T {
    let mut status = 0;
    // SAFETY: the other threads of this process are asleep, and hold no lock.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::exit(
                catch_unwind(AssertUnwindSafe(|| work(owned)))
                    .is_err()
                    .into(),
            );
        }
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
    }
    assert_eq!(status, 0);
    owned
}

#[test]
fn a_forked_child_gets_errors_and_cannot_disturb_its_parent() {
    ensemble(2, |part| {
        let comm = part.join();
        let mut data = comm.allocate(5000).unwrap();
        data.fill(1);
        let (comm, mut data) = in_forked_child((comm, data), |(comm, mut data)| {
            let errors = [
                comm.all_reduce(&mut data, Reduce::Sum).unwrap_err(),
                comm.send(0, &[1]).unwrap_err(),
                comm.start_in_place(&Op::broadcast(0), [1])
                    .wait()
                    .unwrap_err()
                    .error,
                comm.split(Some(0), 0).unwrap_err(),
                comm.allocate::<u8>(1).unwrap_err(),
            ];
            for error in errors {
                assert_error(&error, InvalidState, &[], "forked child");
            }
            comm.abort(Error::other("from the child"));
        });
        comm.all_reduce(&mut data, Reduce::Sum).unwrap();
        assert_eq!(*data, [2; 5000]);
    });
}

#[test]
fn a_forked_child_can_join_a_job_of_its_own() {
    ensemble(2, |part| {
        let comm = in_forked_child(part.join(), |_| {
            let job = JobId::random().unwrap();
            assert_works(&Communicator::builder().join(job, 0, 1).unwrap());
        });
        assert_works(&comm);
    });
}

/// Forks a child that reads `data` once the result is called, which returns whether it found `value`.
fn reader(data: &[u8], value: u8) -> impl FnOnce() -> bool + use<> {
    let (mut wait, mut go) = std::io::pipe().unwrap();
    // SAFETY: the child makes only system calls.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let is_whole = wait.read_exact(&mut [0]).is_ok() && data.iter().all(|&it| it == value);
        // SAFETY: as above.
        unsafe { libc::_exit((!is_whole).into()) }
    }
    move || {
        let mut status = -1;
        std::io::Write::write_all(&mut go, &[0]).unwrap();
        // SAFETY: the child is this process's own.
        assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
        status == 0
    }
}

#[test]
fn a_forked_child_keeps_the_slices_that_its_parent_drops_and_no_others() {
    const LEN: usize = 1 << 20;
    ensemble(1, |part| {
        let comm = part.join();
        let filled = |value| {
            let mut data = comm.allocate::<u8>(LEN).unwrap();
            data.fill(value);
            data
        };
        let slices_held = || {
            drop(filled(9));
            bytes_in("roundel-heap") as usize / LEN
        };
        let mut early = filled(1);
        let lasting = reader(&early, 2);
        early.fill(2);
        drop(early);
        for value in 3..6 {
            let saved = filled(value);
            let saver = reader(&saved, value);
            drop(saved);
            assert_eq!(slices_held(), 2);
            assert!(saver());
            assert_eq!(slices_held(), 1);
        }
        assert!(lasting());
        assert_eq!(slices_held(), 0);

        let last = filled(7);
        let orphan = reader(&last, 7);
        drop((last, comm));
        assert!(orphan());
    });
}

#[test]
fn a_forked_child_is_refused_its_parents_pool() {
    ensemble(1, |_| {
        let pool = roundel::task::Pool::builder().workers(1).build().unwrap();
        let works = |pool: &roundel::task::Pool| pool.spawner().spawn(|| Ok(7)).wait().copied();
        assert_eq!(works(&pool).unwrap(), 7);
        let pool = in_forked_child(pool, |pool| {
            assert_error(
                &works(&pool).unwrap_err(),
                InvalidState,
                &[],
                "forked child",
            );
        });
        assert_eq!(works(&pool).unwrap(), 7);
    });
}
