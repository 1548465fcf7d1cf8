//! Ranks that use several cores. The number is forced, so that two real cores are enough.

use roundel::__private::prelude::*;
use roundel::collective::Op;
use roundel::{Communicator, Reduce};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

use super::harness::{ensemble, patient};
use crate::conformance::World;
use crate::conformance::results::check_all;
use crate::threads::Threads;

/// It takes several rounds, and ends in no whole tile.
const COUNT: usize = 700_001;

fn helpers() -> usize {
    let names = std::fs::read_dir("/proc/self/task").unwrap().flatten();
    let names = names.filter_map(|task| std::fs::read_to_string(task.path().join("comm")).ok());
    names
        .filter(|name| name.starts_with("roundel-helper"))
        .count()
}

fn gives_the_same_bits(comm: &Communicator) {
    check_all(comm, COUNT / 3);
    let value =
        |rank: usize, i: usize| (i % 1013 * (rank + 3)) as f32 * 0.37f32.powi(rank as i32 * 5);
    let mean = |i| (0..comm.size()).map(|rank| value(rank, i)).sum::<f32>() / comm.size() as f32;
    let mut private: Vec<_> = (0..COUNT).map(|i| value(comm.rank(), i)).collect();
    let mut shared = comm.allocate(COUNT).unwrap();
    shared.copy_from_slice(&private);
    comm.all_reduce(&mut private, Reduce::Average).unwrap();
    let shared = comm
        .start_in_place(&Op::all_reduce(Reduce::Average), shared)
        .wait()
        .unwrap();
    assert!(private.iter().copied().eq((0..COUNT).map(mean)) && private == *shared);
}

#[test]
fn threads_with_helpers_get_the_same_bits() {
    let world: &dyn World = &Threads(Communicator::builder().cores(3));
    world.run(3, |comm| gives_the_same_bits(&comm));
}

#[test]
fn processes_with_helpers_get_the_same_bits_and_end_them() {
    ensemble(3, |part| {
        let options = Communicator::builder().wait_policy(patient()).cores(3);
        let comm = options.join(part.job, part.rank, part.size).unwrap();
        comm.all_reduce(&mut [1; 1000], Reduce::Sum).unwrap();
        assert_eq!(helpers(), 0);
        gives_the_same_bits(&comm);
        super::tools::eventually(|| helpers() == 2);
        drop(comm);
        super::tools::eventually(|| helpers() == 0);
    });
}

#[test]
fn a_rank_has_a_helper_for_each_further_core_of_its_own() {
    ensemble(1, |part| {
        let helpers_of_a_large_call = |expected: usize| {
            let comm = Communicator::builder()
                .join(roundel::collective::JobId::random().unwrap(), part.rank, 1)
                .unwrap();
            comm.all_gather(&vec![7; COUNT], &mut vec![0; COUNT])
                .unwrap();
            super::tools::eventually(|| helpers() == expected);
        };
        let allowed = sched_getaffinity(None).unwrap().count() as usize;
        let usable = std::thread::available_parallelism().unwrap().get();
        helpers_of_a_large_call(allowed.min(usable).min(16) - 1);
        let mut one = CpuSet::new();
        one.set(sched_getcpu());
        sched_setaffinity(None, &one).unwrap();
        helpers_of_a_large_call(0);
    });
}
