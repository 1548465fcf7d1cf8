//! Stray writes to shared memory.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::collective::memory::Team;
use crate::fuzz::Input;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Topic {
    Collectives,
    Messages,
}

/// Damages a word of the rank of `team`: most often one that it has posted or been sent for `topic`.
///
/// It spares those on which a rank's threads sleep and its counts of started calls, and never takes a
/// failure back. No check could make up for a wake-up that is lost in those ways.
pub(super) fn scribble(input: &mut Input, team: &Team, topic: Topic) {
    let (block, host, rank, size) = (&team.block, &team.host, team.rank.index(), team.size());
    let slot = block.slot(
        team.rank,
        team.latest(team.rank).round() ^ u64::from(input.one_in(8)),
    );
    let own = &team.words().own;
    let word: &AtomicU64 = match input.below(16) {
        ..14 if topic == Topic::Messages => input.pick(&host.cells(host.rank).newest_words()),
        ..5 => input.pick(&slot.head_words()),
        5..9 => &slot.words(4)[input.below(4)],
        9..14 => {
            &slot.words(2 * size)[(rank + input.pick(&[0, 0, 1, 2, 3])) % size * 2 + input.below(2)]
        }
        14 => input.pick(&[&own.blocked_in, &own.entered, &own.awaits]),
        _ => {
            // A false loan costs half a second of waiting, so it is rare.
            let word: &AtomicU32 = match input.one_in(32) {
                true => own.borrower.word(),
                false => input.pick(&[
                    block.group().failure.word(),
                    &block.group().departures,
                    &team.words().gone,
                    host.words().inbox_wanted.word(),
                    &host.words().crowded,
                    &host.words().left,
                    &own.transferring,
                ]),
            };
            let spoilt = input.spoil(word.load(SeqCst).into()) as u32;
            return word.store(spoilt.max(1), SeqCst);
        }
    };
    word.store(input.spoil(word.load(SeqCst)), SeqCst);
}
