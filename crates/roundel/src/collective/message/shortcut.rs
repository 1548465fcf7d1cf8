//! Small blocking sends and receives that succeed at once, or nearly, without becoming entries.
//!
//! Whatever is unusual is left untouched for the ordinary way, errors included.

use super::envelope::{Envelope, What};
use super::send::is_eager;
use super::{Mailbox, announce_room, mark_transferring};
use crate::collective::group::Group;
use crate::collective::memory::{Gone, Operands, Pass, unload};
use crate::collective::op::{Direction, GroupRank, Received, Transfer};
use crate::wait::Wait;

impl Mailbox {
    /// Does the transfer if it can. The mailbox must have no unfinished call, and the group must be on one host.
    #[inline]
    pub(crate) fn shortcut(
        &mut self,
        group: &Group,
        Transfer { direction, route }: &Transfer,
        operands: &mut Operands,
        pass: &mut Pass,
    ) -> Option<Received> {
        let memory = operands.extents();
        let dtype = memory.dtype(route.dtype).ok()?;
        if *direction == Direction::Send {
            let peer = GroupRank::new(route.peer.filter(|&peer| peer < group.size())?);
            let (to, envelope) = (
                group.in_job(peer),
                Envelope {
                    dtype,
                    ..Envelope::new(group, route, 0)
                },
            );
            let usual = is_eager(group, to, memory.input) && !group.is_gone(peer, Gone::Receives);
            mark_transferring(true, group);
            let sent = usual
                && matches!(
                    envelope.post(
                        What::Eager,
                        operands.input(0..memory.input),
                        &group.job,
                        to,
                        pass
                    ),
                    Ok(true)
                );
            mark_transferring(false, group);
            return sent.then_some(Received::NOTHING);
        }
        if self.backlog != 0
            && self
                .folders
                .get(&group.id)
                .is_some_and(|folder| !folder.early.is_empty())
        {
            return None;
        }
        // A long message takes the ordinary way, which is best begun while the sender is beginning too.
        if memory.output > group.team.host.cell_bytes {
            return None;
        }
        // It only spins, as other threads' sends and receives on this rank wait meanwhile.
        let inbox = self.inbox.as_mut()?;
        (Wait::new(None).crowded(group.team.host.shares_cores))
            .spin(|| (!inbox.is_empty()).then_some(()))?;
        let mut cell = inbox.peek()?;
        let (message, len) = Envelope::read(cell.words)?;
        let source = message.source.index();
        let matches = (message.what, message.group, message.tag)
            == (What::Eager, group.id, route.tag)
            && route.peer.unwrap_or(source) == source;
        let fits = (message.dtype, message.label) == (dtype, route.label)
            && len <= memory.output
            && source < group.size();
        let payload = cell.payload(len).filter(|_| matches && fits)?;
        unload(operands.output(0..len), payload, len);
        cell.free();
        announce_room(&group.job, pass);
        Some(message.received(0))
    }
}
