//! Particular damage that must not make a rank panic, or loop past its deadline.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::network::{Mishap, connect};
use crate::collective::memory::slot::Slot;
use crate::collective::{Communicator, Op};
use crate::tensor::Reduce;
use crate::{ErrorKind, WaitPolicy};

fn first_slot(comm: &Communicator) -> Slot<'_> {
    comm.stream.group.team.latest(comm.stream.group.team.rank)
}

#[test]
fn a_rank_does_not_read_its_own_offset_back_from_shared_memory() {
    let ranks = Communicator::builder().staging_limit(0).threads(2).unwrap();
    let op = Op::all_to_all().send_counts([1, 1]).receive_counts([1, 1]);
    let first = ranks[0].start(&op, [1, 2], [0; 2]);
    first_slot(&ranks[0]).words(4)[0].store(1 << 20, SeqCst);
    ranks[1].run(&op, &[3, 4], &mut [0; 2]).unwrap();
    assert_eq!(first.wait().unwrap().1, [1, 3]);
}

#[test]
fn an_offer_of_another_length_than_its_memory_is_refused() {
    let ranks = Communicator::builder().staging_limit(0).threads(2).unwrap();
    let _sending = ranks[1].start_send(0, vec![1u8; 1 << 16]);
    let mut room = vec![0u8; 1 << 17];
    let host = &ranks[0].stream.group.team.host;
    let [_, _, _, len, ..] = host.cells(host.rank).newest_words();
    len.store(1 << 17, SeqCst);
    let error = ranks[0].receive(1, &mut room).unwrap_err();
    assert!(error.to_string().contains("damaged"), "{error}");
}

/// The outcome on each of two hosts, when `count` takes the place of the second's longest block.
fn with_false_count(op: &Op, lens: [usize; 2], count: u64) -> Vec<Result<(), ErrorKind>> {
    let effect = Box::new(move |mut packet: Vec<u8>| {
        // After the head come the call and the count.
        packet[72..80].copy_from_slice(&count.to_ne_bytes());
        vec![packet]
    });
    let (sender, number) = (1, 0);
    let policy = WaitPolicy::default().fail_after(Duration::from_secs(60));
    let ranks = connect(
        &[0, 1],
        vec![Mishap {
            sender,
            number,
            effect,
        }],
        &Communicator::builder().wait_policy(policy),
    );
    let start = |comm: &Communicator| comm.start(op, vec![1; lens[0]], vec![0; lens[1]]);
    let calls: Vec<_> = ranks.iter().map(start).collect();
    (calls.into_iter().map(|call| call.wait()))
        .map(|outcome| outcome.map(drop).map_err(|returned| returned.error.kind()))
        .collect()
}

#[test]
fn a_huge_count_from_another_host_adds_no_steps_to_a_call() {
    // Too long to ride on the agreement, and short enough for one packet.
    const LEN: usize = 10_000;
    let both = Op::all_to_all().send_counts([LEN; 2]);
    let calls = [
        (Op::all_gather().receive_counts([LEN; 2]), [LEN, 2 * LEN]),
        (
            Op::reduce_scatter(Reduce::Sum).send_counts([LEN; 2]),
            [2 * LEN, LEN],
        ),
        (Op::gather(1).receive_counts([LEN; 2]), [LEN, 2 * LEN]),
        (both.receive_counts([LEN; 2]), [2 * LEN; 2]),
    ];
    for (op, lens) in &calls {
        for count in [1 << 56, u64::MAX] {
            assert_eq!(with_false_count(op, *lens, count), [Ok(()); 2], "{op:?}");
        }
    }
}

#[test]
fn a_longest_block_that_is_shorter_than_a_ranks_own_is_refused() {
    let ranks = Communicator::threads(2).unwrap();
    let op = Op::gather(1).receive_counts([4, 0]);
    let first = ranks[0].start(&op, [1; 4], [0; 0]);
    let slot = first_slot(&ranks[0]);
    let [_round, _call, count, _dims] = slot.head_words();
    count.store(1, SeqCst);
    assert!(ranks[1].run(&op, &[], &mut [0; 4]).is_err());
    let error = first.wait().unwrap_err().error;
    assert!(error.to_string().contains("damaged"), "{error}");
}
