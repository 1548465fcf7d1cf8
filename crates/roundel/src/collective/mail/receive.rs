//! One receive, as a state machine.

use super::packet::{Packet, What};
use super::route::{Received, Transfer};
use crate::collective::engine::{Drive, Job};
use crate::collective::link::{Link, corrupt};
use crate::collective::note;
use crate::collective::span::Span;
use crate::collective::unload::Unload;
use crate::{Error, ErrorKind, Result};

pub(super) enum State {
    Unmatched,
    /// It has a message that is still with the sender, and the memory for what has not come.
    Matched(Packet, Span),
    /// With the memory that is still to be filled.
    Pulling(Packet, Span),
    /// The sender has not been told how it ended.
    Replying(Packet, Result<()>),
    Ended(Result<Received>),
}

pub(super) struct Receiving {
    pub(super) transfer: Transfer,
    pub(super) job: Job,
    pub(super) state: State,
}

impl Receiving {
    pub(super) fn matches(&self, message: &Packet) -> bool {
        matches!(self.state, State::Unmatched) && message.matches(&self.transfer.route)
    }

    /// Takes a matching message, with as much of it as has come.
    ///
    /// # Safety
    /// `payload` must be live and writable, and nobody else may use it.
    pub(super) unsafe fn accept(&mut self, message: Packet, payload: Span, link: &Link) {
        self.state = match message.what {
            What::Refusal => {
                // SAFETY: the caller's promise is the same.
                let reason = note::decode(&unsafe { payload.to_vec() });
                let source = message.peer;
                let reason = reason.context(format_args!("rank {source} cannot send"));
                State::Ended(Err(reason.with_ranks([source])))
            }
            What::Eager => State::Ended(self.room_for(&message, link).map(|room| {
                // SAFETY: the job holds the memory, and the caller vouches for the payload.
                unsafe { message.unload(room, payload) };
                message.received()
            })),
            _ => match self.room_for(&message, link) {
                Ok(room) => {
                    // SAFETY: the job holds the memory, and the caller vouches for the payload.
                    unsafe { message.unload(room, payload) };
                    State::Matched(message, room.cut(payload.len..room.len))
                }
                Err(error) => State::Replying(message, Err(error)),
            },
        };
    }

    fn room_for(&mut self, message: &Packet, link: &Link) -> Result<Span> {
        let operands = self.job.memory.open()?;
        let (dtype, room) = (operands.dtype(self.transfer.route.dtype)?, operands.output);
        if dtype == message.dtype && message.len <= room.len {
            return Ok(room.cut(0..message.len));
        }
        let (Received { source, count }, rank) = (message.received(), link.seat.rank);
        let message = format!(
            "rank {source} sent {}[{count}] with tag {}, but rank {rank} expects {dtype}[<={}]",
            message.dtype,
            message.tag,
            room.len / dtype.host_bytes(),
        );
        Err(Error::new(ErrorKind::Mismatch, message).with_ranks([source, rank]))
    }

    /// Takes `piece` if it belongs to this receive's message, and returns whether it did.
    ///
    /// # Safety
    /// As for [`Self::accept`].
    pub(super) unsafe fn take_data(&mut self, packet: &Packet, piece: Span) -> Result<bool> {
        let (State::Matched(message, rest) | State::Pulling(message, rest)) = &mut self.state
        else {
            return Ok(false);
        };
        if (message.peer, message.id) != (packet.peer, packet.id) {
            return Ok(false);
        }
        if piece.len > rest.len || message.what != What::Announcement {
            return Err(corrupt("more data than its message has"));
        }
        // SAFETY: the job holds the memory, and the caller vouches for the piece.
        unsafe { message.unload(*rest, piece) };
        *rest = rest.cut(piece.len..rest.len);
        Ok(true)
    }

    /// Goes as far as it can.
    pub(super) fn step(&mut self, link: &Link, drive: &mut Drive) {
        loop {
            self.state = match self.state {
                State::Matched(message, room) if message.what == What::Announcement => {
                    if !message.signal(What::Pull, None, link, drive) {
                        return;
                    }
                    State::Pulling(message, room)
                }
                State::Matched(_, room) if drive.defers(room.len) => return,
                State::Matched(message, room) => match copy_offer(&message, room, link, drive) {
                    Ok(()) => State::Replying(message, Ok(())),
                    Err(cause) => State::Ended(Err(cause)),
                },
                State::Pulling(message, rest) if rest.len == 0 => {
                    State::Ended(Ok(message.received()))
                }
                State::Replying(message, ref outcome) => {
                    let what = outcome.as_ref().map_or(What::Declined, |()| What::Done);
                    if !message.signal(what, outcome.as_ref().err(), link, drive) {
                        return;
                    }
                    State::Ended(outcome.clone().map(|()| message.received()))
                }
                State::Unmatched | State::Pulling(..) | State::Ended(_) => return,
            };
        }
    }
}

fn copy_offer(offer: &Packet, room: Span, link: &Link, drive: &mut Drive) -> Result<()> {
    link.touch(drive, || {
        let lender =
            (link.locate(offer.peer)).map_err(|_| corrupt("an offer from another host"))?;
        let data = (link.transport).resolve(lender, offer.address, offer.len)?;
        if data.start.addr().abs_diff(room.start.addr()) < data.len {
            return Err(corrupt("an offer of the memory that is to receive it"));
        }
        // SAFETY: the sender lends its data until it has a reply, or the group has ended and this
        // thread has left `touch`. The job holds `room`.
        unsafe { link.copy(room, data, Unload::to_output_of(data.len)) }
    })
}
