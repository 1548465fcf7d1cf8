//! The inputs that a thread's sends let other threads copy.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;

use super::operands::Span;
use crate::wait::sync::Mutex;

/// A rank's further sends go through their receivers' inboxes.
const PLACES: usize = u32::BITS as usize;

/// A name is never used again, so a receiver that comes late cannot get a later offer.
#[derive(Default)]
struct Place {
    name: u64,
    input: Option<Span>,
}

#[derive(Default)]
pub(super) struct Offers {
    /// A bit for each place. It guards no memory.
    taken: CachePadded<AtomicU32>,
    places: [CachePadded<Mutex<Place>>; PLACES],
}

impl Offers {
    /// Returns the offer's name, if there is room for it.
    pub(super) fn make(&self, input: Span) -> Option<u64> {
        let take = |taken: u32| Some(taken | 1u32.checked_shl(taken.trailing_ones())?);
        let index = self
            .taken
            .fetch_update(Relaxed, Relaxed, take)
            .ok()?
            .trailing_ones();
        let mut place = self.places[index as usize].lock();
        place.name = (place.name + 1).next_multiple_of(PLACES as u64) + u64::from(index);
        place.input = Some(input);
        Some(place.name)
    }

    /// Waits if the receiver is still copying.
    pub(super) fn take_back(&self, name: u64) {
        let index = name as usize % PLACES;
        self.places[index].lock().input = None;
        self.taken.fetch_and(!(1 << index), Relaxed);
    }

    /// The offer cannot be taken back during `read`.
    pub(super) fn with<T>(&self, name: u64, read: impl FnOnce(Span) -> T) -> Option<T> {
        let place = self.places[name as usize % PLACES].lock();
        place.input.filter(|_| place.name == name).map(read)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_place_is_used_again_under_another_name() {
        let (offers, input) = (Offers::default(), Span::of(&[0u8; 3]));
        let names: Vec<_> = std::iter::from_fn(|| offers.make(input)).collect();
        assert_eq!(names.len(), PLACES);
        offers.take_back(names[5]);
        let later = offers.make(input).unwrap();
        let found = [names[5], later, names[6]].map(|name| offers.with(name, |it| it.len));
        assert_eq!(found, [None, Some(3), Some(3)]);
    }
}
