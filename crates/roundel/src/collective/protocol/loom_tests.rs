//! Models of the races between ranks. A lost wake-up shows as a deadlock.

use std::sync::Arc;

use loom::thread::{JoinHandle, spawn};

use super::{Arrival, Baton, Borrower, Failure, StandIn, completes_round};
use super::{Ends, Ring, RoomWanted, Turn};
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
        slot(own).0.post(round.into());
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
struct Mail {
    ends: Ends,
    cells: [(Turn, Checked); 2],
    wanted: RoomWanted,
    owner: Signal,
    senders: Signal,
}

impl Ring for Mail {
    const CELLS: u64 = 2;

    fn ends(&self) -> &Ends {
        &self.ends
    }

    fn turn(&self, index: usize) -> &Turn {
        &self.cells[index].0
    }
}

impl Mail {
    fn send(&self, value: u32) {
        let push = || self.push_with(|index| self.cells[index].1.set(value));
        park_until(&self.senders, || self.wanted.push_or_ask(push));
        self.owner.notify();
    }

    fn receive(&self) -> u32 {
        park_until(&self.owner, || self.oldest().is_some());
        let value = self.cells[self.oldest().unwrap()].1.get();
        self.pop();
        if self.wanted.answer() {
            self.senders.notify();
        }
        value
    }
}

#[test]
fn a_sender_that_finds_the_ring_full_is_woken() {
    bounded(3, || {
        let mail = Arc::<Mail>::default();
        mail.send(1);
        mail.send(2);
        let sender = beside(&mail, |mail| mail.send(3));
        assert_eq!(mail.receive(), 1);
        sender.join().unwrap();
        assert_eq!([mail.receive(), mail.receive()], [2, 3]);
        assert!(mail.is_drained());
    });
}

/// A sender in the background tries once, and does not look again as a parking one does.
#[test]
fn the_owner_sees_the_request_or_the_sender_sees_room() {
    loom::model(|| {
        let mail = Arc::<Mail>::default();
        mail.send(1);
        mail.send(2);
        let sender = beside(&mail, |mail| {
            mail.wanted.push_or_ask(|| mail.push_with(drop))
        });
        mail.pop();
        let answered = mail.wanted.answer();
        assert!(sender.join().unwrap() || answered);
    });
}

#[test]
fn two_senders_race_for_the_last_cell() {
    bounded(2, || {
        let mail = Arc::<Mail>::default();
        mail.send(1);
        let senders = [2, 3].map(|value| beside(&mail, move |mail| mail.send(value)));
        let received = [(); 3].map(|()| mail.receive());
        assert!(matches!(received, [1, 2, 3] | [1, 3, 2]));
        senders.into_iter().for_each(|it| it.join().unwrap());
    });
}

/// Work that any thread may make possible, and that the baton's holder does.
#[derive(Default)]
struct Lane {
    baton: Baton,
    stand_in: StandIn,
    possible: AtomicU32,
    done: Checked,
}

impl Lane {
    fn step(&self) {
        while self.baton.take_or_mark() {
            let (possible, done) = (self.possible.load(Relaxed), self.done.get());
            self.done.set(possible);
            if !self.baton.release((possible - done) as usize) {
                return;
            }
        }
    }

    fn add_job(&self) {
        self.baton.add_job();
        self.possible.fetch_add(1, Relaxed);
    }
}

#[test]
fn a_job_is_never_left_behind_a_busy_baton() {
    bounded(3, || {
        let lane = Arc::<Lane>::default();
        let issue = |lane: &Lane| {
            lane.add_job();
            lane.step();
        };
        let issuers = [(); 2].map(|()| beside(&lane, issue));
        if lane.baton.take_idle() {
            lane.done.get();
            if lane.baton.release(0) {
                lane.step();
            }
        }
        issuers.into_iter().for_each(|it| it.join().unwrap());
        assert_eq!(lane.done.get(), 2);
        assert!(lane.baton.take_idle());
    });
}

#[test]
fn a_step_is_not_lost_on_a_stand_in_that_is_leaving() {
    loom::model(|| {
        let lane = Arc::<Lane>::default();
        let waker = beside(&lane, |lane| {
            lane.add_job();
            if !lane.stand_in.call() {
                lane.step();
            }
        });
        lane.stand_in.wait(|| false);
        lane.step();
        waker.join().unwrap();
        assert_eq!(lane.done.get(), 1);
    });
}
