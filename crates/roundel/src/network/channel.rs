//! The credit that keeps the queues of packets short.
//!
//! A network delivers whatever comes, so that no packet is ever behind one that nobody wants yet. The
//! bound is on the sender: for each peer it stays within a window of what that peer has reported as
//! consumed.

use foldhash::HashMap;

use super::MAX_PAYLOAD;

/// A pipelined collective has up to six packets on their way to a peer before it consumes one. With
/// less than those and a report's worth, two ranks could wait for each other.
const WINDOW_BYTES: u64 = 3 * Channel::REPORT_BYTES;

/// Totals since the channel began.
#[derive(Default)]
struct Flow {
    sent: u64,
    credited: u64,
    consumed: u64,
    reported: u64,
}

/// One rank's end of a stream of packets to and from each of its peers.
#[derive(Default)]
pub(crate) struct Channel(HashMap<usize, Flow>);

impl Channel {
    /// A rank reports each time that it has consumed this much.
    pub(crate) const REPORT_BYTES: u64 = 4 * MAX_PAYLOAD as u64;

    /// What a packet counts for.
    pub(crate) fn cost(payload: usize) -> u64 {
        payload as u64 + 256
    }

    /// Takes credit for a packet, if there is any.
    pub(crate) fn spend(&mut self, peer: usize, payload: usize) -> bool {
        let flow = self.0.entry(peer).or_default();
        let allowed = flow.sent < flow.credited.saturating_add(WINDOW_BYTES);
        flow.sent += u64::from(allowed) * Self::cost(payload);
        allowed
    }

    /// Returns the total to report, if that is due.
    pub(crate) fn consume(&mut self, peer: usize, payload: usize) -> Option<u64> {
        let flow = self.0.entry(peer).or_default();
        flow.consumed += Self::cost(payload);
        (flow.consumed - flow.reported >= Self::REPORT_BYTES).then(|| {
            flow.reported = flow.consumed;
            flow.consumed
        })
    }

    pub(crate) fn credit(&mut self, peer: usize, consumed: u64) {
        let flow = self.0.entry(peer).or_default();
        flow.credited = flow.credited.max(consumed);
    }

    /// The peers whose packets have been consumed, each with its total.
    pub(crate) fn senders(&self) -> impl Iterator<Item = (usize, u64)> {
        (self.0.iter().map(|(&peer, flow)| (peer, flow.consumed))).filter(|sender| sender.1 != 0)
    }
}
