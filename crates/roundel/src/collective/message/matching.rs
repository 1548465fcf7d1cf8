//! Finds the oldest receive for a message, and the oldest message for a receive.

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;

use foldhash::HashMap;

use crate::collective::op::GroupRank;

/// A tag, and a source or any.
pub(super) type Key = (u32, Option<GroupRank>);

/// Numbers that are filed under keys. A lookup does not depend on how many are under other keys.
/// Each key has its lowest number apart, so that a single one allocates nothing.
#[derive(Default)]
pub(super) struct Index(HashMap<Key, (u64, BTreeSet<u64>)>);

impl Index {
    pub(super) fn insert(&mut self, key: Key, number: u64) {
        let (lowest, rest) = self.0.entry(key).or_insert((number, BTreeSet::new()));
        if number != *lowest {
            rest.insert(number.max(*lowest));
            *lowest = number.min(*lowest);
        }
    }

    pub(super) fn remove(&mut self, key: Key, number: u64) {
        let Entry::Occupied(mut entry) = self.0.entry(key) else {
            return;
        };
        let (lowest, rest) = entry.get_mut();
        if number != *lowest {
            rest.remove(&number);
        } else if let Some(next) = rest.pop_first() {
            *lowest = next;
        } else {
            entry.remove();
        }
    }

    pub(super) fn lowest(&self, key: Key) -> Option<u64> {
        Some(self.0.get(&key)?.0)
    }
}

/// The two kinds of receive that a message matches.
pub(super) fn keys_of(tag: u32, source: GroupRank) -> [Key; 2] {
    [(tag, Some(source)), (tag, None)]
}
