//! What a call among many ranks costs each of them, in things that two cores can count.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::Duration;

use crate::collective::Communicator;
use crate::tensor::Reduce;
use crate::wait::WAKE_UPS;

thread_local!(static LINES: RefCell<Option<BTreeSet<usize>>> = const { RefCell::new(None) });

/// Runs `look`, which is for a message or a record, without counting what it reads.
pub(crate) fn uncounted<T>(look: impl FnOnce() -> T) -> T {
    let (lines, value) = (LINES.take(), look());
    LINES.set(lines);
    value
}

/// This thread has read `len` bytes of a block at `address`.
pub(crate) fn note_read(address: usize, len: usize) {
    LINES.with_borrow_mut(|lines| {
        lines
            .iter_mut()
            .for_each(|it| it.extend(address / 64..(address + len).div_ceil(64)))
    });
}

/// For each rank, the cache lines that it reads and the wake-ups that it makes. Rank 0 comes once the
/// others have parked.
fn costs(size: usize, call: fn(&Communicator)) -> Vec<[usize; 2]> {
    let ranks = Communicator::threads(size).unwrap();
    let cost = |comm: &Communicator| {
        // The first call of a process looks for a trace, and is slower.
        comm.barrier().unwrap();
        let team = &comm.stream.group.team;
        while comm.rank() == 0 && team.peers().any(|rank| team.latest(rank).round() == 1) {
            std::thread::sleep(Duration::from_millis(5));
        }
        std::thread::sleep(Duration::from_millis(if comm.rank() == 0 { 2 } else { 0 }));
        LINES.set(Some(BTreeSet::new()));
        WAKE_UPS.set(0);
        call(comm);
        [LINES.take().unwrap().len(), WAKE_UPS.get()]
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = ranks
            .iter()
            .map(|comm| scope.spawn(move || cost(comm)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}

#[test]
fn a_small_call_among_many_ranks_reads_few_lines_and_wakes_by_leaves() {
    let calls: [fn(&Communicator); 2] = [
        |comm| comm.barrier().unwrap(),
        |comm| {
            let mut data = [comm.rank() as u32];
            comm.all_reduce(&mut data, Reduce::Sum).unwrap();
            assert_eq!(data, [(0..comm.size() as u32).sum::<u32>()]);
        },
    ];
    // If each read every other, the 256 would read 65,280 lines between them, and the last would wake 255.
    for (size, most_lines, leaves) in [(16, 18, 1), (256, 66, 16)] {
        for call in calls {
            let costs = costs(size, call);
            let total = |index: usize| costs.iter().map(|cost| cost[index]).sum::<usize>();
            assert!(
                costs.iter().all(|cost| (1..=most_lines).contains(&cost[0])),
                "{costs:?}"
            );
            assert!(
                total(0) <= 5 * size / 2,
                "{} lines for {size} ranks",
                total(0)
            );
            // A rank that was about to park can leave its leaf to be woken a second time.
            assert!(
                (1..=2 * leaves + 1).contains(&total(1)),
                "{} wake-ups for {size} ranks",
                total(1)
            );
        }
    }
}
