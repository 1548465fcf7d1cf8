//! Small blocking sends and receives that succeed at once, or nearly, without becoming jobs.
//!
//! Whatever is unusual is left untouched for the state machines, errors included.

use super::packet::{Packet, What, announce_room, is_eager};
use super::route::{Direction, Received, Route, Transfer};
use super::{Mailbox, mark_transferring};
use crate::collective::engine::Drive;
use crate::collective::link::{Gone, Link};
use crate::collective::protocol::Ring;
use crate::collective::span::{Operands, Span};
use crate::tensor::DType;
use crate::wait::Wait;

impl Mailbox {
    /// Does the transfer if it can. The mailbox must have no unfinished job, and the group must be on one host.
    ///
    /// # Safety
    /// The memory must be borrowed for this call, and no other thread may read the rank's inbox.
    pub(in crate::collective) unsafe fn shortcut(
        &self,
        Transfer { direction, route }: &Transfer,
        memory: &Operands,
        link: &Link,
        drive: &mut Drive,
    ) -> Option<Received> {
        let dtype = memory.dtype(route.dtype).ok()?;
        // SAFETY: the caller's promise is the same.
        unsafe {
            match direction {
                Direction::Send => send(route, dtype, memory.input, link, drive),
                _ if self.early.is_empty() => receive(route, dtype, memory.output, link, drive),
                Direction::Receive => None,
            }
        }
    }
}

/// # Safety
/// As for [`Mailbox::shortcut`].
unsafe fn send(
    route: &Route,
    dtype: DType,
    data: Span,
    link: &Link,
    drive: &mut Drive,
) -> Option<Received> {
    let peer = route.peer.filter(|&peer| peer < link.size())?;
    let packet = Packet {
        dtype,
        ..Packet::new(peer, route.tag, 0)
    };
    let usual = is_eager(data.len, peer, link) && !link.is_gone(peer, Gone::Receives);
    mark_transferring(true, link);
    // SAFETY: the caller vouches for the data.
    let sent = usual && unsafe { packet.send(What::Eager, data, link, drive) };
    mark_transferring(false, link);
    sent.then_some(Received::NOTHING)
}

/// Only spins, as other threads' sends and receives on this rank wait meanwhile.
///
/// # Safety
/// As for [`Mailbox::shortcut`].
unsafe fn receive(
    route: &Route,
    dtype: DType,
    room: Span,
    link: &Link,
    drive: &mut Drive,
) -> Option<Received> {
    let inbox = link.control.inbox(link.rank);
    let (label, cell) = Wait::new(None)
        .crowded(link.shares_cores)
        .spin(|| inbox.peek())?;
    let (packet, payload) = Packet::read(label, |len| cell.payload(len), link).ok()?;
    let fits = packet.dtype == dtype && packet.len <= room.len;
    (packet.what == What::Eager && packet.matches(route) && fits).then(|| {
        // SAFETY: the caller vouches for the room, and the cell is this thread's until it is popped.
        unsafe { packet.unload(room, payload) };
        inbox.pop();
        announce_room(link, drive);
        packet.received()
    })
}
