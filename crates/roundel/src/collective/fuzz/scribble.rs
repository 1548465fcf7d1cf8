//! Stray writes to a control block.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::collective::link::{Link, Topic};
use crate::fuzz::Input;

/// Damages a word of the rank of `link`: most often one that it has posted or been sent for `topic`.
///
/// It spares those on which a rank's threads sleep and its count of started calls, and never takes a
/// failure back. No check could make up for a wake-up that is lost in those ways.
pub(super) fn scribble(input: &mut Input, link: &Link, topic: Topic) {
    let (control, rank, size) = (link.control, link.rank, link.size());
    let (group, words) = (control.group(), control.rank(rank));
    let latest = control
        .slot(rank, 0)
        .round()
        .max(control.slot(rank, 1).round());
    let slot = control.slot(rank, latest ^ u64::from(input.one_in(8)));
    let (own, inbox) = (&words.own, control.inbox(rank));
    let word: &AtomicU64 = match input.below(16) {
        ..14 if topic == Topic::Mail => {
            let words = inbox.all_words(input.pick(&[0, 0, 0, 1]));
            input.pick(&words)
        }
        ..5 => input.pick(&slot.header_words()),
        5..9 => &slot.pairs(1)[0][input.below(2)],
        9..14 => &slot.pairs(size)[(rank + input.pick(&[0, 0, 1, 2, 3])) % size][input.below(2)],
        14 => input.pick(&[
            &own.blocked_in,
            &own.entered,
            &own.header[0],
            &own.header[1],
        ]),
        _ => {
            // A false loan costs half a second of waiting, so it is rare.
            let word: &AtomicU32 = match input.one_in(32) {
                true => own.borrower.word(),
                false => input.pick(&[
                    group.failure.word(),
                    &group.departures,
                    &words.gone,
                    words.stand_in.word(),
                    words.inbox_wanted.word(),
                    &words.crowded,
                    &own.transferring,
                ]),
            };
            let spoilt = input.spoil(word.load(SeqCst).into()) as u32;
            return word.store(spoilt.max(1), SeqCst);
        }
    };
    word.store(input.spoil(word.load(SeqCst)), SeqCst);
}
