//! How many packets and bytes each rank sends for a call among many hosts.

use std::sync::Barrier;
use std::sync::atomic::Ordering::SeqCst;

use roundel::Reduce;
use roundel::collective::Op;

use super::memory::{Hosts, Mode};
use crate::conformance::results::check_all;
use crate::conformance::{World, pattern, pattern_sum};
use crate::processes::harness::patient;

/// One packet to each other host would be 63. Two levels of 8 hosts are 14 in each direction.
#[test]
fn on_64_hosts_every_rank_carries_its_share_in_few_packets() {
    const SIZE: usize = 128;
    let quiet = Barrier::new(SIZE);
    Hosts::new(|rank| rank / 2, Mode::Immediate).watch(SIZE, patient(), |comm, processes| {
        let (own, leads) = (&processes[comm.rank()], comm.rank() % 2 == 0);
        let sent = || [&own.packets_sent, &own.bytes_sent].map(|count| count.load(SeqCst));
        // The packets beyond those of the agreement, and the bytes.
        let cost = |op: Op, input: usize, output: usize| {
            let (input, mut output, before) = (vec![1u8; input], vec![0; output], sent());
            comm.run(&op, &input, &mut output).unwrap();
            let after = sent();
            (
                after[0] - before[0] - 14 * usize::from(leads),
                after[1] - before[1],
            )
        };
        let sum = || Op::all_reduce(Reduce::Sum);
        assert_eq!(cost(Op::barrier(), 0, 0).0, 0);
        assert_eq!(cost(sum(), 4, 4).0, 0);
        for len in [64 << 10, 256 << 10] {
            let (packets, bytes) = cost(sum(), len, len);
            assert!((1..=30).contains(&packets), "{packets}");
            // Half of the host's two copies, for the way up and the way down.
            assert!(
                (len * 9 / 10..len * 11 / 10).contains(&bytes),
                "{bytes} of {len}"
            );
        }
        let calls = [
            (Op::reduce(Reduce::Sum, 77), 1 << 18, 1 << 18, 16),
            (Op::broadcast(77), 1 << 18, 1 << 18, 34),
            (Op::all_gather(), 2048, 2048 * SIZE, 16),
            (Op::reduce_scatter(Reduce::Sum), 2048 * SIZE, 2048, 16),
        ];
        for (op, input, output, most) in calls {
            let (packets, bytes) = cost(op.clone(), input, output);
            assert!(
                packets <= most + 2 && bytes < 1 << 18,
                "{packets} of {bytes} bytes for {op:?}"
            );
        }
        // A departure would add packets.
        quiet.wait();
    });
}

/// The tree of hosts is uneven, and so are the hosts.
#[test]
fn every_collective_matches_the_model_on_an_uneven_tree_of_hosts() {
    let world: &dyn World = &Hosts::new(|rank| rank % 11, Mode::Immediate);
    world.run(14, |comm| {
        [1, 700, 20_001]
            .into_iter()
            .for_each(|count| check_all(&comm, count));
        // Every size is folded in one order, whichever way it goes.
        let value = [1e8, 1.0, -1e8, 0.3, 7e-3f32][comm.rank() % 5] * (1 + comm.rank()) as f32;
        let bits = [1, 3000, 10_000, 300_000].map(|count| {
            let mut data = vec![value; count];
            comm.all_reduce(&mut data, Reduce::Sum).unwrap();
            assert!(data.iter().all(|it| *it == data[0]));
            data[0].to_bits()
        });
        assert_eq!(bits, [bits[0]; 4]);
        let group = comm.group(&Vec::from_iter((0..14).rev()), "").unwrap();
        let mut data = pattern(group.rank(), 100);
        group.all_reduce(&mut data, Reduce::Sum).unwrap();
        assert!(data == pattern_sum(14, 100));
    });
}
