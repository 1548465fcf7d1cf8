//! Sends and receives, over the ranks' inboxes.
//!
//! A small message travels whole, and its send ends at once. A large one stays with the sender, who
//! posts a notice. The matching receive then copies straight from the sender's memory or, if
//! that is out of reach, takes the piece that followed the notice and asks for the rest. A rank empties its inbox into a list of its
//! own, whatever it is looking for, so an unmatched message is never in another's way.

mod packet;
mod receive;
mod route;
mod send;
mod shortcut;
mod tracing;

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::compiler_fence;

use packet::{Packet, What};
use receive::Receiving;
use route::Direction;
pub(super) use route::Transfer;
pub use route::{Received, Route};
use send::Sending;

use super::engine::{Drive, Job, Work};
use super::link::{Gone, Link, corrupt};
use super::note;
use super::protocol::Ring;
use super::span::Span;
use super::transport::Label;
use crate::{Error, ErrorKind, Result, trace};

/// Once a rank holds this many bytes of unmatched messages, small sends to it wait as large ones do.
const MAX_BACKLOG: usize = 64 << 20;

/// A message that came before its receive.
struct Early {
    packet: Packet,
    payload: Vec<u8>,
}

impl Early {
    fn bytes(&self) -> usize {
        size_of::<Self>() + self.payload.len()
    }
}

/// A rank's unfinished sends and receives, each list oldest first.
#[derive(Default)]
pub(super) struct Mailbox {
    sends: Vec<Sending>,
    receives: Vec<Receiving>,
    early: VecDeque<Early>,
    backlog: usize,
    sends_issued: u64,
}

impl Mailbox {
    fn drain_inbox(&mut self, link: &Link, drive: &mut Drive) {
        let inbox = link.control.inbox(link.rank);
        let mut freed = false;
        while let Some((label, room)) = inbox.peek() {
            // SAFETY: the cell is this thread's until it is popped.
            unsafe { self.open_packet(label, |len| room.payload(len), link, drive) };
            inbox.pop();
            freed = true;
        }
        if freed {
            packet::announce_room(link, drive);
        }
        let from_afar = || link.hosts.as_ref()?.receive_mail(link);
        while let Some((label, mut room)) = from_afar() {
            let payload = |len| Some(room.payload_mut()).filter(|payload| payload.len == len);
            // SAFETY: the room is this function's own.
            unsafe { self.open_packet(label, payload, link, drive) };
        }
    }

    /// # Safety
    /// As for [`Self::take_packet`], for the span that `payload` gives.
    unsafe fn open_packet(
        &mut self,
        label: Label,
        payload: impl FnOnce(usize) -> Option<Span>,
        link: &Link,
        drive: &mut Drive,
    ) {
        let outcome = Packet::read(label, payload, link).and_then(|(packet, payload)| {
            drive.streamed |= packet.what == What::Data;
            // SAFETY: the caller's promise is the same.
            unsafe { self.take_packet(packet, payload, link) }
        });
        if let Err(error) = outcome {
            link.fail(error, drive);
        }
    }

    /// # Safety
    /// `payload` must be live and writable, and nobody else may use it.
    unsafe fn take_packet(&mut self, packet: Packet, payload: Span, link: &Link) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        let bytes = || unsafe { payload.to_vec() };
        match packet.what {
            What::Pull => self.take_reply(&packet, Ok(true)),
            What::Done => self.take_reply(&packet, Ok(false)),
            What::Declined => {
                let reason = note::decode(&bytes()).with_ranks([packet.peer]);
                self.take_reply(&packet, Err(reason));
            }
            What::Data => {
                for receive in &mut self.receives {
                    // SAFETY: the caller's promise is the same.
                    if unsafe { receive.take_data(&packet, payload) }? {
                        return Ok(());
                    }
                }
                return self.keep_piece(&packet, bytes(), link);
            }
            _ => match self.receives.iter_mut().find(|it| it.matches(&packet)) {
                // SAFETY: the caller's promise is the same.
                Some(receive) => unsafe { receive.accept(packet, payload, link) },
                None => {
                    let payload = bytes();
                    let early = Early { packet, payload };
                    self.set_backlog(self.backlog + early.bytes(), link);
                    self.early.push_back(early);
                }
            },
        }
        Ok(())
    }

    /// Keeps the first piece of a message that has no receive yet. One that was declined is dropped.
    fn keep_piece(&mut self, packet: &Packet, piece: Vec<u8>, link: &Link) -> Result<()> {
        let announced = |early: &&mut Early| {
            let Packet { what, peer, id, .. } = early.packet;
            (what, peer, id) == (What::Announcement, packet.peer, packet.id)
        };
        let Some(early) = self.early.iter_mut().rfind(announced) else {
            return Ok(());
        };
        let len = piece.len();
        if !early.payload.is_empty() || len > early.packet.len {
            return Err(corrupt("data that was not asked for"));
        }
        early.payload = piece;
        self.set_backlog(self.backlog + len, link);
        Ok(())
    }

    fn take_reply(&mut self, packet: &Packet, reply: Result<bool>) {
        if let Ok(index) = (self.sends).binary_search_by_key(&packet.id, |send| send.packet.id) {
            self.sends[index].take_reply(reply);
        }
    }

    fn set_backlog(&mut self, backlog: usize, link: &Link) {
        let crowded = backlog > MAX_BACKLOG;
        if crowded != (self.backlog > MAX_BACKLOG) {
            link.words().crowded.store(crowded.into(), Relaxed);
            if let Some(hosts) = &link.hosts {
                hosts.report_crowding(link);
            }
        }
        self.backlog = backlog;
    }

    fn admit_receive(&mut self, transfer: Transfer, job: Job, link: &Link) {
        let mut receive = Receiving {
            transfer,
            job,
            state: receive::State::Unmatched,
        };
        let oldest = (self.early.iter()).position(|early| receive.matches(&early.packet));
        if let Some(mut early) = oldest.and_then(|index| self.early.remove(index)) {
            self.set_backlog(self.backlog - early.bytes(), link);
            // SAFETY: the payload is this function's own.
            unsafe { receive.accept(early.packet, Span::of_mut(&mut early.payload), link) };
        }
        self.receives.push(receive);
    }

    /// A send that cannot go yet holds back the later ones that could match the same receive.
    fn step_sends(&mut self, link: &Link, drive: &mut Drive) {
        let (mut gated, mut full) = (Vec::new(), Vec::new());
        for send in &mut self.sends {
            let Packet { peer, tag, .. } = send.packet;
            let unsent = send.is_unsent();
            if full.contains(&peer) || unsent && gated.contains(&(peer, tag)) {
                continue;
            }
            if unsent && link.is_gone(peer, Gone::Receives) {
                link.fail(link.departure_of(peer), drive);
                return;
            } else if unsent && send.job.is_gated() {
                gated.push((peer, tag));
            } else if !send.step(link, drive) {
                full.push(peer);
            }
        }
    }

    /// Hands over what has ended, and with a `failure` everything that has its memory back.
    fn collect(&mut self, failure: Option<&Error>, link: &Link, drive: &mut Drive) {
        let failed = || Err(failure.expect("only a failure ends a call early").clone());
        let ended = |send: &mut Sending| {
            matches!(send.state, send::State::Ended(_))
                || failure.is_some() && (!send.is_lending() || link.loans_are_back())
        };
        for send in self.sends.extract_if(.., ended) {
            match send.state {
                send::State::Ended(sent) => {
                    drive.finish(send.job, sent.map(|()| Received::NOTHING))
                }
                _ => drive.finish(send.job, failed()),
            }
        }
        let ended = |receive: &mut Receiving| {
            matches!(receive.state, receive::State::Ended(_)) || failure.is_some()
        };
        for receive in self.receives.extract_if(.., ended) {
            match receive.state {
                receive::State::Ended(outcome) => drive.finish(receive.job, outcome),
                _ => drive.finish(receive.job, failed()),
            }
        }
    }

    /// A rank that a call is waiting for, and that will never answer.
    fn deserter(&self, link: &Link) -> Option<usize> {
        let mut receivers = self.sends.iter().map(|send| send.packet.peer);
        let unmatched = (self.receives.iter())
            .filter(|receive| matches!(receive.state, receive::State::Unmatched));
        let mut senders = unmatched.map(|receive| receive.transfer.route);
        let rank = (receivers.find(|&peer| link.is_gone(peer, Gone::Receives))).or_else(|| {
            senders.find_map(|route| match route.peer {
                Some(peer) => link.is_gone(peer, Gone::Sends).then_some(peer),
                None => last_hope(link, self.owes_itself(route.tag, link)),
            })
        })?;
        // Its last words may be in the inbox. Whoever is still pushing will wake this rank.
        let unread = link.hosts.as_ref().is_some_and(|hosts| hosts.has_mail());
        (link.control.inbox(link.rank).is_drained() && !unread).then_some(rank)
    }

    /// Whether this rank has issued a send to itself with `tag`, which has yet to go.
    fn owes_itself(&self, tag: u32, link: &Link) -> bool {
        let mut unsent = self.sends.iter().filter(|send| send.is_unsent());
        unsent.any(|send| (send.packet.peer, send.packet.tag) == (link.seat.rank, tag))
    }

    fn keep_time(&mut self, link: &Link, drive: &mut Drive) {
        let sends = (self.sends.iter_mut()).map(|send| (&mut send.job, &send.transfer));
        let receives = (self.receives.iter_mut()).map(|it| (&mut it.job, &it.transfer));
        for (job, transfer) in sends.chain(receives) {
            if job.deadline().is_some() || !job.is_gated() {
                job.record(link, drive, Some(transfer));
                job.inspect(link, drive, || transfer.blame(link));
            }
        }
    }

    fn say_farewell(&mut self, link: &Link, drive: &mut Drive) {
        if !self.sends.iter().any(Sending::is_unsent) {
            link.announce(Gone::Sends, drive);
        }
        if self.receives.is_empty() {
            link.announce(Gone::Receives, drive);
        }
        // While other receives are unfinished, a sender that matches none must be told by itself.
        self.early.retain(|Early { packet, .. }| {
            !(packet.what.needs_reply()
                && !self.receives.is_empty()
                && packet.signal(What::Declined, link.leaving(), link, drive))
        });
    }
}

/// Only the thread that is advancing the mailbox may call this. The word is read once its process
/// has ended, so only the compiler could show it out of order.
#[inline]
fn mark_transferring(under_way: bool, link: &Link) {
    compiler_fence(SeqCst);
    (link.words().own.transferring).store(under_way.into(), Relaxed);
    compiler_fence(SeqCst);
}

/// The rank to blame if a receive from any rank should give up: one that left because it failed, or
/// the first of all the others if they have all left and no message of its own is coming.
fn last_hope(link: &Link, owes_itself: bool) -> Option<usize> {
    let gone = |&rank: &usize| link.is_gone(rank, Gone::Sends);
    let failed = |&rank: &usize| link.departure_of(rank).kind() != ErrorKind::Abandoned;
    let seat = link.seat;
    seat.peers().filter(gone).find(failed).or_else(|| {
        let first = seat.peers().next().unwrap_or(seat.rank);
        (!owes_itself && gone(&first) && seat.peers().all(|rank| gone(&rank))).then_some(first)
    })
}

impl Work for Mailbox {
    type Request = Transfer;

    fn admit(&mut self, transfer: Transfer, job: Job, link: &Link, drive: &mut Drive) {
        mark_transferring(true, link);
        let peer = transfer.route.peer;
        match (link.seat.check_rank("peer", peer), transfer.direction, peer) {
            (Err(error), ..) => drive.finish(job, Err(error)),
            (_, Direction::Receive, _) => self.admit_receive(transfer, job, link),
            (_, Direction::Send, None) => {
                let error = Error::invalid("expected a rank to send to, found `Route::any()`");
                drive.finish(job, Err(error));
            }
            (_, Direction::Send, Some(peer)) => {
                self.sends_issued += 1;
                (self.sends).push(Sending::new(transfer, peer, self.sends_issued, job));
            }
        }
    }

    fn step(&mut self, leaving: bool, link: &Link, drive: &mut Drive) {
        // The inbox is read after the failure, so what was completed before it still succeeds.
        let failure = link.failure();
        self.drain_inbox(link, drive);
        for receive in &mut self.receives {
            receive.step(link, drive);
        }
        if failure.is_none() {
            self.step_sends(link, drive);
        }
        self.collect(failure.as_ref(), link, drive);
        if trace::may_be_on() {
            self.trace_waits();
        }
        mark_transferring(!self.sends.is_empty() || !self.receives.is_empty(), link);
        if failure.is_none() {
            match link.anyone_gone().then(|| self.deserter(link)).flatten() {
                Some(rank) => drop(link.fail(link.departure_of(rank), drive)),
                None => self.keep_time(link, drive),
            }
        }
        if leaving {
            self.say_farewell(link, drive);
        }
    }
}
