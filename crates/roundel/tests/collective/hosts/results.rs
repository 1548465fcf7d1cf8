//! What collectives across hosts compute, and what they send.

use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;

use roundel::collective::{Communicator, Op};
use roundel::{DType, Reduce};

use super::memory::{Hosts, Mode, Placement};
use super::unequal;
use crate::conformance::{World, pattern, pattern_sum};
use crate::processes::harness::patient;
use crate::threads::Threads;

/// The result of every reduction of every type on rank 0, or its error, checked to be that of all.
fn reduce_everything(
    world: &dyn World,
    size: usize,
    count: usize,
    live: &[usize],
) -> Vec<(String, Option<Vec<u8>>)> {
    let results = Mutex::new(vec![Vec::new(); size]);
    world.run(size, |comm| {
        let mut state = 0x9e37_79b9_7f4a_7c15u64.wrapping_mul(comm.rank() as u64 + 1);
        let mut random = move || {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
            (state >> 56) as u8
        };
        for (dtype, reduce) in
            (DType::ALL.iter()).flat_map(|&it| Reduce::ALL.iter().map(move |&how| (it, how)))
        {
            let rounds = !dtype.name().starts_with(['i', 'u']) && dtype != DType::Bool;
            let adds = matches!(reduce, Reduce::Sum | Reduce::Average);
            // The order of a product matters whatever the other factors are.
            if rounds && reduce == Reduce::Product && size > 2 {
                continue;
            }
            let is_zero = rounds && adds && !live.contains(&comm.rank());
            let byte = |_| if is_zero { 0 } else { random() };
            let mut data: Vec<u8> = (0..count * dtype.host_bytes()).map(byte).collect();
            let outcome = comm.run_in_place(&Op::all_reduce(reduce).dtype(dtype), &mut data);
            let result = (format!("{reduce} of {dtype}"), outcome.ok().map(|()| data));
            results.lock().unwrap()[comm.rank()].push(result);
        }
    });
    let mut results = results.into_inner().unwrap();
    assert!(results.iter().all(|result| *result == results[0]));
    results.swap_remove(0)
}

/// The inputs are any bits, NaNs among them. Where floats are added only two ranks have any, so that
/// the order cannot matter.
#[test]
fn every_reduction_of_every_type_has_the_bits_of_one_host() {
    let one_host = Threads(Communicator::builder());
    let cases: [(Placement, _, _); 3] = [
        (unequal, 5, 300),
        (|rank| rank, 2, 300),
        (unequal, 3, 17_000),
    ];
    for (place, size, count) in cases {
        let live = [0, size - 1];
        let found = reduce_everything(&Hosts::new(place, Mode::Immediate), size, count, &live);
        let expected = reduce_everything(&one_host, size, count, &live);
        for (found, expected) in found.iter().zip(&expected) {
            assert!(found == expected, "{} on {size} ranks", expected.0);
        }
    }
}

/// Enough hosts for the agreement to take three steps.
#[test]
fn many_hosts_agree_and_disagree() {
    const SIZE: usize = 70;
    let world: &dyn World = &Hosts::new(|rank| rank.min(66), Mode::Immediate);
    world.run(SIZE, |comm| {
        assert_eq!(comm.host_count(), 67);
        for count in [3, 20_000] {
            let mut data = vec![comm.rank() as i32; count];
            comm.all_reduce(&mut data, Reduce::Sum).unwrap();
            assert!(data == vec![(0..SIZE as i32).sum::<i32>(); count]);
        }
        let root = usize::from([13, 68].contains(&comm.rank()));
        assert_eq!(
            comm.broadcast(&mut [0], root).unwrap_err().ranks(),
            [13, 68]
        );
    });
}

/// Longer than the window of credit, and in many steps.
#[test]
fn no_host_sends_more_than_it_must() {
    const COUNT: usize = 4_000_003;
    for (place, hosts) in [((|rank| rank % 2) as Placement, 2.0), (unequal, 3.0)] {
        Hosts::new(place, Mode::Polled).watch(4, patient(), |comm, processes| {
            let here = || (0..4).filter(|&rank| comm.host_of(rank) == comm.host_of(comm.rank()));
            let sent = || {
                here()
                    .map(|rank| processes[rank].bytes_sent.load(SeqCst))
                    .sum::<usize>()
            };
            let copies_sent = |op: Op, data: &mut [i32]| {
                let before = sent();
                comm.barrier().unwrap();
                comm.run_in_place(&op, data).unwrap();
                let copies = (sent() - before) as f64 / size_of_val(data) as f64;
                comm.barrier().unwrap();
                copies
            };
            let mut data = pattern(comm.rank(), COUNT);
            let copies = copies_sent(Op::all_reduce(Reduce::Sum), &mut data);
            assert!(
                (copies - 2.0 * (hosts - 1.0) / hosts).abs() < 0.01,
                "{copies}"
            );
            let sum = pattern_sum(4, COUNT);
            assert!(data == sum);

            data[..].fill(comm.rank() as i32);
            let copies = copies_sent(Op::broadcast(2), &mut data);
            assert!(copies < 1.01 && data == vec![2; COUNT], "{copies}");
        });
    }
}

/// Each takes several steps, and the last is short.
#[test]
fn long_blocks_arrive_whole_on_unequal_hosts() {
    let world: &dyn World = &Hosts::new(unequal, Mode::Polled);
    world.run(4, |comm| {
        crate::conformance::results::check_all(&comm, 270_001)
    });
}

#[test]
fn ranks_on_one_host_never_start_the_network() {
    Hosts::new(|_| 3, Mode::Polled).watch(3, patient(), |comm, processes| {
        comm.barrier().unwrap();
        assert!(comm.host_count() == 1 && processes.iter().all(|it| it.port.get().is_none()));
    });
}

#[test]
fn a_sub_group_within_a_host_sends_nothing() {
    Hosts::new(|rank| rank % 2, Mode::Immediate).watch(4, patient(), |comm, processes| {
        let group = comm
            .split(Some(comm.rank() as u32 % 2), 0)
            .unwrap()
            .unwrap();
        let sent = || processes[comm.rank()].bytes_sent.load(SeqCst);
        let before = sent();
        group.all_reduce(&mut [1; 100], Reduce::Sum).unwrap();
        assert_eq!((group.host_count(), sent()), (1, before));
    });
}
