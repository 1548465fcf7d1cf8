//! Finds the oldest receive for a message, and the oldest message for a receive.

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;

use foldhash::HashMap;

use crate::collective::op::GroupRank;

/// A tag, and a source or any.
pub(super) type Key = (u32, Option<GroupRank>);

/// Numbers that are filed under keys. A lookup does not depend on how many are under other keys.
#[derive(Default)]
pub(super) struct Index(HashMap<Key, BTreeSet<u64>>);

impl Index {
    pub(super) fn insert(&mut self, key: Key, number: u64) {
        self.0.entry(key).or_default().insert(number);
    }

    pub(super) fn remove(&mut self, key: Key, number: u64) {
        if let Entry::Occupied(mut entry) = self.0.entry(key) {
            entry.get_mut().remove(&number);
            if entry.get().is_empty() {
                entry.remove();
            }
        }
    }

    pub(super) fn lowest(&self, key: Key) -> Option<u64> {
        self.0.get(&key)?.first().copied()
    }
}

/// The two kinds of receive that a message matches.
pub(super) fn keys_of(tag: u32, source: GroupRank) -> [Key; 2] {
    [(tag, Some(source)), (tag, None)]
}
