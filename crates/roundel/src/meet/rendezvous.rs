//! The keyed table of rounds, and the standing handle that skips it.

use std::fmt;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::{Arc, Weak};
use std::time::Instant;

use super::room::Room;
use super::round::{Label, Round};
use crate::wait::sync::Mutex;
use crate::{Error, ErrorKind, Result, WaitPolicy};

/// Keys are spread over this many rooms, so that unrelated rounds seldom share a lock or a wake-up.
const ROOMS: usize = if cfg!(roundel_loom) { 1 } else { 32 };

/// A table in which groups of threads meet on keys. Clones share the table.
///
/// A key is free again as soon as its round is complete or has failed, and nothing is kept of it.
/// A participant that comes after a timeout opens a new round, so put a step number in keys that are
/// retried. A key's `eq` runs under the table's lock and must not use the table.
pub struct Rendezvous<K>(Arc<Table<K>>);

struct Table<K> {
    name: String,
    policy: WaitPolicy,
    hasher: RandomState,
    rooms: Box<[Room<K>]>,
    groups: Mutex<Groups>,
}

/// The standing groups, which an abort must reach too.
#[derive(Default)]
struct Groups {
    live: Vec<Weak<Group>>,
    aborted: Option<Error>,
}

struct Group {
    room: Room<()>,
    name: String,
    key: KeyText,
    policy: WaitPolicy,
    size: usize,
}

/// A key as its `Debug` printed it.
struct KeyText(String);

impl fmt::Debug for KeyText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl<K> Rendezvous<K> {
    /// An empty table with the default [`WaitPolicy`]. The name appears only in messages.
    pub fn new(name: impl Into<String>) -> Self {
        Self::with_wait_policy(name, WaitPolicy::default())
    }

    /// An empty table whose rounds warn and fail as `policy` says.
    pub fn with_wait_policy(name: impl Into<String>, policy: WaitPolicy) -> Self {
        Self(Arc::new(Table {
            name: name.into(),
            policy,
            hasher: RandomState::new(),
            rooms: (0..ROOMS).map(|_| Room::default()).collect(),
            groups: Mutex::default(),
        }))
    }

    /// Fails every waiting round and every later one with `cause`, in standing groups too.
    ///
    /// A round whose leader has started ends normally. If this is called again, the first cause stands.
    pub fn abort(&self, cause: Error) {
        let mut groups = self.0.groups.lock();
        let cause = groups.aborted.get_or_insert_with(|| cause.clone()).clone();
        let live = groups.live.clone();
        drop(groups);
        for room in &self.0.rooms {
            room.close(&cause);
        }
        for group in live.iter().filter_map(Weak::upgrade) {
            group.room.close(&cause);
        }
    }

    fn found_group(&self, key: KeyText, size: usize) -> Result<Arc<Group>> {
        let group = Arc::new(Group {
            room: Room::standing(),
            name: self.0.name.clone(),
            key,
            policy: self.0.policy.clone(),
            size,
        });
        let mut groups = self.0.groups.lock();
        if let Some(cause) = &groups.aborted {
            return Err(cause.clone());
        }
        groups.live.retain(|group| group.strong_count() > 0);
        groups.live.push(Arc::downgrade(&group));
        Ok(group)
    }
}

impl<K: Hash + Eq + fmt::Debug + Sync> Rendezvous<K> {
    /// The round on `key`, to be joined as `rank` of `size` participants.
    #[inline]
    pub fn round<'a>(&'a self, key: &'a K, rank: usize, size: usize) -> Round<'a, K> {
        let table = &*self.0;
        let hash = table.hasher.hash_one(key);
        let name = &table.name;
        Round {
            room: &table.rooms[(hash >> 32) as usize % ROOMS],
            key,
            hash: hash as u32,
            rank,
            size,
            label: Label { name, key },
            policy: &table.policy,
            deadline: None,
        }
    }

    /// Meets once on `key`, and gives each participant a handle for meeting the same group again.
    pub fn standing(&self, key: &K, rank: usize, size: usize) -> Result<Standing> {
        self.stand(self.round(key, rank, size))
    }

    /// Like [`standing`](Self::standing), with a deadline for that first meeting.
    pub fn standing_until(
        &self,
        key: &K,
        rank: usize,
        size: usize,
        deadline: Instant,
    ) -> Result<Standing> {
        self.stand(self.round(key, rank, size).deadline(deadline))
    }

    fn stand(&self, round: Round<'_, K>) -> Result<Standing> {
        let Round {
            key, rank, size, ..
        } = round;
        let group = round.run(|| self.found_group(KeyText(format!("{key:?}")), size))?;
        let group = Arc::clone(&*group);
        Ok(Standing { group, rank })
    }
}

impl<K> Clone for Rendezvous<K> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<K> fmt::Debug for Rendezvous<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Rendezvous").field("name", &self.0.name)).finish_non_exhaustive()
    }
}

/// One rank's place in a group that meets again and again, with no key to hash or look up.
///
/// Every rank's nth call is for the group's nth round: if that has already failed, so does the call.
/// Its rounds have the results and errors of keyed rounds. Dropping it fails the group's waiting and
/// later rounds with [`ErrorKind::Abandoned`], since they could never be complete.
pub struct Standing {
    group: Arc<Group>,
    rank: usize,
}

impl Standing {
    /// The group's next round.
    pub fn round(&self) -> Round<'_, ()> {
        let group = &*self.group;
        Round {
            room: &group.room,
            key: &(),
            hash: 0,
            rank: self.rank,
            size: group.size,
            label: self.label(),
            policy: &group.policy,
            deadline: None,
        }
    }

    /// This participant's rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of participants.
    pub fn size(&self) -> usize {
        self.group.size
    }

    fn label(&self) -> Label<'_> {
        let Group { name, key, .. } = &*self.group;
        Label { name, key }
    }
}

impl Drop for Standing {
    fn drop(&mut self) {
        let message = format!("{}: rank {} has left the group", self.label(), self.rank);
        let cause = Error::new(ErrorKind::Abandoned, message).with_ranks([self.rank]);
        self.group.room.close(&cause);
    }
}

impl fmt::Debug for Standing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Standing({}, rank {} of {})",
            self.label(),
            self.rank,
            self.size()
        )
    }
}
