//! Models of the races between ranks. A lost wake-up shows as a deadlock.

use std::sync::Arc;

use loom::thread::{JoinHandle, spawn};

use super::{Arrival, Background, Baton, Borrower, Failure, Meeting, completes_round};
use super::{CellState, Cursor, Queue, RoomWanted, Tickets};
use crate::wait::sync::Checked;
use crate::wait::sync::atomic::AtomicU32;
use crate::wait::sync::atomic::Ordering::{Relaxed, SeqCst};
use crate::wait::{Signal, Wait};

/// Tries the interleavings that have up to `preemptions`.
fn bounded(preemptions: usize, model: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(model);
}

fn beside<S: Send + Sync + 'static, T: 'static>(
    shared: &Arc<S>,
    work: impl FnOnce(&S) -> T + 'static,
) -> JoinHandle<T> {
    let shared = shared.clone();
    spawn(move || work(&shared))
}

fn park_until(signal: &Signal, mut done: impl FnMut() -> bool) {
    Wait::new(None).until(signal, || done().then_some(()));
}

#[derive(Default)]
struct Rank {
    slots: [(Arrival, Checked); 2],
    signal: Signal,
}

/// Posts a value in each round, and checks everyone's.
fn exchange(ranks: &[Rank], own: usize, rounds: u32) {
    for round in 1..=rounds {
        let slot = |rank: usize| &ranks[rank].slots[round as usize % 2];
        let value = |rank| round * 10 + rank as u32;
        let peers = || (0..ranks.len()).filter(|&rank| rank != own);
        let complete = || peers().all(|peer| slot(peer).0.round() == round.into());
        slot(own).1.set(value(own));
        slot(own).0.post(round.into(), 0);
        match completes_round(complete) {
            true => peers().for_each(|peer| ranks[peer].signal.notify()),
            false => park_until(&ranks[own].signal, complete),
        }
        peers().for_each(|peer| assert_eq!(slot(peer).1.get(), value(peer)));
    }
}

#[test]
fn a_slot_is_used_again_with_no_closing_barrier() {
    bounded(3, || {
        let ranks = Arc::<[Rank; 2]>::default();
        let other = beside(&ranks, |ranks| exchange(ranks, 1, 3));
        exchange(&*ranks, 0, 3);
        other.join().unwrap();
    });
}

#[test]
fn one_of_three_ranks_completes_the_round() {
    bounded(2, || {
        let ranks = Arc::<[Rank; 3]>::default();
        let others = [1, 2].map(|own| beside(&ranks, move |ranks| exchange(ranks, own, 1)));
        exchange(&*ranks, 0, 1);
        others.into_iter().for_each(|it| it.join().unwrap());
    });
}

/// Ranks 0 and 1 meet at a leaf, and the last of them meets rank 2 at the root.
#[derive(Default)]
struct Tree {
    inputs: [[Checked; 2]; 3],
    meetings: [Meeting; 2],
    result: (Arrival, Checked),
    signals: [Signal; 2],
}

fn climb(tree: &Tree, own: usize, rounds: u32) {
    for round in 1..=rounds {
        let parity = round as usize % 2;
        tree.inputs[own][parity].set(round << own);
        if tree.meetings[own / 2..]
            .iter()
            .all(|meeting| meeting.is_last_of(2))
        {
            tree.result
                .1
                .set(tree.inputs.iter().map(|input| input[parity].get()).sum());
            tree.result.0.post(round.into(), 0);
            tree.signals[parity].notify();
        }
        park_until(&tree.signals[parity], || {
            tree.result.0.round() == round.into()
        });
        assert_eq!(tree.result.1.get(), 7 * round);
    }
}

#[test]
fn the_last_rank_up_a_tree_folds_for_all() {
    bounded(2, || {
        let tree = Arc::<Tree>::default();
        let others = [1, 2].map(|own| beside(&tree, move |tree| climb(tree, own, 2)));
        climb(&tree, 0, 2);
        others.into_iter().for_each(|it| it.join().unwrap());
    });
}

#[derive(Default)]
struct Loan {
    failure: Failure,
    borrower: Borrower,
    memory: Checked,
    lender: Signal,
}

/// Has `learn` bring the failure of the group to a lender, who then takes its memory back.
fn recall(learn: fn(&Arc<Loan>)) {
    let loan = Arc::<Loan>::default();
    // Loom orders a sequentially consistent load only after stores that are so too.
    loan.failure.word().store(0, SeqCst);
    loan.borrower.word().store(0, SeqCst);
    let borrower = beside(&loan, |loan| {
        let read = loan.borrower.touch(&loan.failure, || loan.memory.get());
        read.inspect_err(|_| loan.lender.notify())
    });
    learn(&loan);
    park_until(&loan.lender, || loan.borrower.is_idle());
    loan.memory.set(1);
    assert!(matches!(borrower.join().unwrap(), Ok(0) | Err(2)));
}

#[test]
fn a_lender_that_gives_up_races_its_borrower() {
    loom::model(|| recall(|loan| assert!(loan.failure.set(2))));
}

#[test]
fn a_lender_that_hears_of_a_failure_races_its_borrower() {
    bounded(3, || {
        recall(|loan| {
            beside(loan, |loan| {
                loan.failure.set(2);
                loan.lender.notify();
            });
            park_until(&loan.lender, || loan.failure.rank().is_some());
        });
    });
}

#[derive(Default)]
struct Inbox {
    tickets: Tickets,
    cells: [(CellState, Checked); 2],
    wanted: RoomWanted,
    owner: Signal,
    senders: Signal,
}

impl Queue for Inbox {
    const CELLS: usize = 2;

    fn tickets(&self) -> &Tickets {
        &self.tickets
    }

    fn state(&self, index: usize) -> &CellState {
        &self.cells[index].0
    }
}

impl Inbox {
    fn send(&self, value: u32) {
        let push = || self.push_with(|index| self.cells[index].1.set(value));
        park_until(&self.senders, || self.wanted.push_or_ask(push));
        self.owner.notify();
    }

    fn receive(&self, cursor: &mut Cursor) -> u32 {
        park_until(&self.owner, || self.oldest(cursor).is_some());
        let index = self.oldest(cursor).unwrap();
        let value = self.cells[index].1.get();
        self.free(index, cursor);
        if self.wanted.answer() {
            self.senders.notify();
        }
        value
    }
}

#[test]
fn a_sender_that_finds_the_queue_full_is_woken() {
    bounded(3, || {
        let (inbox, cursor) = (Arc::<Inbox>::default(), &mut Cursor::default());
        inbox.send(1);
        inbox.send(2);
        let sender = beside(&inbox, |inbox| inbox.send(3));
        assert_eq!(inbox.receive(cursor), 1);
        sender.join().unwrap();
        assert_eq!([inbox.receive(cursor), inbox.receive(cursor)], [2, 3]);
        assert!(inbox.oldest(cursor).is_none());
    });
}

/// A sender in the background tries once, and does not look again as a parking one does.
#[test]
fn the_owner_sees_the_request_or_the_sender_sees_room() {
    loom::model(|| {
        let (inbox, cursor) = (Arc::<Inbox>::default(), &mut Cursor::default());
        inbox.send(1);
        inbox.send(2);
        let sender = beside(&inbox, |inbox| {
            inbox.wanted.push_or_ask(|| inbox.push_with(drop))
        });
        inbox.free(0, cursor);
        let answered = inbox.wanted.answer();
        assert!(sender.join().unwrap() || answered);
    });
}

#[test]
fn two_senders_race_for_the_last_cell() {
    bounded(2, || {
        let (inbox, cursor) = (Arc::<Inbox>::default(), &mut Cursor::default());
        inbox.send(1);
        let senders = [2, 3].map(|value| beside(&inbox, move |inbox| inbox.send(value)));
        let received = [(); 3].map(|()| inbox.receive(cursor));
        assert!(matches!(received, [1, 2, 3] | [1, 3, 2]));
        senders.into_iter().for_each(|it| it.join().unwrap());
    });
}

/// The other sender may stay in its cell while these go past it.
#[test]
fn the_cells_of_one_sender_keep_their_order() {
    bounded(2, || {
        let (inbox, cursor) = (Arc::<Inbox>::default(), &mut Cursor::default());
        let senders = [&[1, 2][..], &[9]].map(|values| {
            beside(&inbox, move |inbox| {
                values.iter().for_each(|&it| inbox.send(it))
            })
        });
        let received = [(); 3].map(|()| inbox.receive(cursor));
        assert!(matches!(received, [1, 2, 9] | [1, 9, 2] | [9, 1, 2]));
        senders.into_iter().for_each(|it| it.join().unwrap());
    });
}

/// Work that any thread may make possible, and that the baton's holder does.
struct Work {
    /// How much has been done.
    baton: Baton<Checked>,
    background: Background,
    possible: AtomicU32,
}

impl Default for Work {
    fn default() -> Self {
        Self {
            baton: Baton::new(Checked::default()),
            background: Background::default(),
            possible: AtomicU32::new(0),
        }
    }
}

impl Work {
    fn step(&self) {
        while let Some(holder) = self.baton.take_or_mark() {
            let (possible, done) = (self.possible.load(Relaxed), holder.get());
            holder.set(possible);
            if !holder.release((possible - done) as usize) {
                return;
            }
        }
    }

    fn add_call(&self) {
        self.baton.add_call();
        self.possible.fetch_add(1, Relaxed);
    }
}

#[test]
fn a_call_is_never_left_behind_a_busy_baton() {
    bounded(3, || {
        let work = Arc::<Work>::default();
        let issue = |work: &Work| {
            work.add_call();
            work.step();
        };
        let issuers = [(); 2].map(|()| beside(&work, issue));
        if let Some(holder) = work.baton.take_idle() {
            holder.get();
            if holder.release(0) {
                work.step();
            }
        }
        issuers.into_iter().for_each(|it| it.join().unwrap());
        assert_eq!(work.baton.take_idle().unwrap().get(), 2);
    });
}

#[test]
fn a_step_is_not_lost_on_a_driver_that_is_leaving() {
    loom::model(|| {
        let work = Arc::<Work>::default();
        work.background.add(1);
        let waker = beside(&work, |work| {
            work.add_call();
            Signal::default().notify();
            if work.background.is_unattended() {
                work.step();
            }
        });
        work.background.drive(|| ());
        work.step();
        waker.join().unwrap();
        assert_eq!(work.baton.take_idle().unwrap().get(), 1);
    });
}
