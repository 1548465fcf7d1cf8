//! What ranks put in each other's inboxes.

use std::sync::atomic::Ordering::Relaxed;

use super::route::{Received, Route};
use crate::collective::engine::Drive;
use crate::collective::hosts::Room;
use crate::collective::link::{Link, Topic, corrupt};
use crate::collective::note;
use crate::collective::span::Span;
use crate::collective::transport::{Inbox, Label, Slot};
use crate::collective::unload::Unload;
use crate::tensor::DType;
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum What {
    /// A whole message.
    Eager,
    /// A message that the receiver may copy from the sender's memory.
    Offer,
    /// A message whose first piece may follow at once, and whose rest is streamed when asked for.
    Announcement,
    /// In place of a message, a note of why there is none.
    Refusal,
    /// The next piece of an announced message.
    Data,
    /// A reply: stream the message.
    Pull,
    /// A reply: the offer has been copied.
    Done,
    /// A reply: a note of why the message is not wanted.
    Declined,
}

impl What {
    /// Each is at the index that `as u8` gives.
    const ALL: [Self; 8] = [
        Self::Eager,
        Self::Offer,
        Self::Announcement,
        Self::Refusal,
        Self::Data,
        Self::Pull,
        Self::Done,
        Self::Declined,
    ];

    /// Whether the sender waits for a reply. If so `len` is the message's, and there is no payload.
    pub(super) fn needs_reply(self) -> bool {
        matches!(self, Self::Offer | Self::Announcement)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Packet {
    pub(super) what: What,
    /// The rank that it came from, or goes to.
    pub(super) peer: usize,
    pub(super) dtype: DType,
    pub(super) tag: u32,
    /// The sender's number for the message.
    pub(super) id: u64,
    pub(super) len: usize,
    pub(super) address: u64,
}

impl Packet {
    /// An empty message.
    pub(super) fn new(peer: usize, tag: u32, id: u64) -> Self {
        Self {
            what: What::Eager,
            peer,
            dtype: DType::U8,
            tag,
            id,
            len: 0,
            address: 0,
        }
    }

    /// Whether a receive on `route` is for this message.
    pub(super) fn matches(&self, route: &Route) -> bool {
        route.tag == self.tag && route.peer.is_none_or(|peer| peer == self.peer)
    }

    /// The report of a receive that took this message.
    pub(super) fn received(&self) -> Received {
        Received {
            source: self.peer,
            count: self.len / self.dtype.host_bytes(),
        }
    }

    /// Copies all or a `piece` of this message to the start of `into`.
    ///
    /// # Safety
    /// Both must be live, writable and apart, and nobody else may use them.
    #[inline]
    pub(super) unsafe fn unload(&self, into: Span, piece: Span) {
        // SAFETY: the caller's promise is the same.
        unsafe {
            Unload::to_output_of(self.len)
                .recycling(true)
                .copy(into, piece)
        }
    }

    /// Checks a packet from the inbox, and finds its payload of a given length with `payload`.
    #[inline]
    pub(super) fn read(
        label: Label,
        payload: impl FnOnce(usize) -> Option<Span>,
        link: &Link,
    ) -> Result<(Self, Span)> {
        let [kinds, route, id, len, address] = label;
        let decode = || {
            let packet = Self {
                what: *What::ALL.get(kinds as u8 as usize)?,
                dtype: *DType::ALL.get(usize::try_from(kinds >> 8).ok()?)?,
                peer: Some((route >> 32) as usize).filter(|&peer| peer < link.seat.size)?,
                tag: route as u32,
                id,
                len: usize::try_from(len).ok()?,
                address,
            };
            let carried = if packet.what.needs_reply() {
                0
            } else {
                packet.len
            };
            let empty_offer = packet.what == What::Offer && packet.len == 0;
            Some((packet, payload(carried).filter(|_| !empty_offer)?))
        };
        decode().ok_or_else(|| corrupt(format_args!("the packet {label:x?}")))
    }

    /// Sends it to its peer as a `what`. Returns false if the inbox is full: this rank is then woken
    /// when there is room.
    ///
    /// # Safety
    /// `payload` must be live, and nobody may write it.
    pub(super) unsafe fn send(
        &self,
        what: What,
        payload: Span,
        link: &Link,
        drive: &mut Drive,
    ) -> bool {
        let len = if what.needs_reply() {
            self.len
        } else {
            payload.len
        };
        let label = [
            what as u64 | (self.dtype as u64) << 8,
            u64::from(self.tag) | (link.seat.rank as u64) << 32,
            self.id,
            len as u64,
            self.address,
        ];
        let peer = match link.locate(self.peer) {
            Ok(peer) => peer,
            Err(hosts) => {
                // SAFETY: the caller's promise is the same.
                let copy = || unsafe { Room::copy_of(payload) };
                let sent = hosts.send_mail(self.peer, label, payload.len, copy);
                return sent
                    .map_err(|cause| link.fail(cause, drive))
                    .unwrap_or(false);
            }
        };
        let wanted = &link.control.rank(peer).inbox_wanted;
        // SAFETY: the caller's promise is the same.
        let push = || unsafe { link.control.inbox(peer).push(label, payload) };
        let sent = wanted.push_or_ask(push);
        link.wake(peer, Topic::Mail, false, drive);
        if wanted.is_set() || peer == link.rank {
            drive.help(peer, Topic::Mail);
        }
        sent
    }

    /// Sends it with no payload, or with a note of `error`.
    pub(super) fn signal(
        &self,
        what: What,
        error: Option<&Error>,
        link: &Link,
        drive: &mut Drive,
    ) -> bool {
        let note = error.map(note::encode).unwrap_or_default();
        // SAFETY: the payload is this function's own.
        unsafe { self.send(what, Span::of(&note), link, drive) }
    }
}

/// After cells of this rank's inbox have been freed, wakes any sender that had found it full.
pub(super) fn announce_room(link: &Link, drive: &mut Drive) {
    if link.words().inbox_wanted.answer() {
        (link.peers()).for_each(|peer| link.wake(peer, Topic::Mail, false, drive));
    }
}

/// Whether a message of `len` bytes to `peer` travels whole.
pub(super) fn is_eager(len: usize, peer: usize, link: &Link) -> bool {
    len <= link.control.inbox(link.rank).capacity() && !is_crowded(peer, link)
}

/// The most bytes of a message of `len` that go to `peer` in one packet.
pub(super) fn piece_bytes(len: usize, peer: usize, link: &Link) -> usize {
    if let Err(hosts) = link.locate(peer) {
        return hosts.piece_bytes();
    }
    // A short message goes in halves, so that the receiver's copying overlaps the sender's, and its
    // reply has come by the time that the first is sent.
    let most = link.control.inbox(link.rank).capacity();
    ((len / 2).next_multiple_of(Slot::LINE)).clamp(Inbox::PAYLOAD_BYTES, most)
}

/// Whether `peer` holds too much unmatched data to be sent more unasked.
pub(super) fn is_crowded(peer: usize, link: &Link) -> bool {
    match link.locate(peer) {
        Ok(peer) => link.control.rank(peer).crowded.load(Relaxed) != 0,
        Err(hosts) => hosts.is_crowded(peer),
    }
}
