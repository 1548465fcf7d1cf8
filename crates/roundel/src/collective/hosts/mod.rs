//! Groups that span hosts.
//!
//! The ranks of each host form a group of processes, whose control block is the one that a [`Link`]
//! has. This module adds the rest: the [`Roster`] of all ranks, and packets to those on other hosts,
//! which a [`Network`] carries. The collectives that use both are in [`call`](super::call).
//!
//! What a control block tells every rank at once has to be sent here: [`news`] of failures and
//! departures, and the [`survey`] of who is late. Whichever thread delivers a packet only queues it
//! and wakes its rank, so the engine's threads never run a call.

mod channel;
#[cfg(all(any(test, fuzzing), target_os = "linux"))]
pub(super) mod fuzz;
#[cfg(target_os = "linux")]
mod join;
#[cfg(target_os = "linux")]
pub(super) mod mpi;
mod network;
mod news;
mod packet;
mod roster;
mod station;
mod survey;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use channel::Channels;
pub use network::{Activity, Network, Port};
use news::News;
pub(super) use packet::MAX_PAYLOAD;
use packet::{Head, What};
pub use packet::{Packet, Room};
pub(super) use roster::Roster;
use station::{Counted, Station};
use survey::Survey;

use super::JobId;
use super::engine::{Drive, Engine};
use super::link::{Link, Topic};
use crate::wait::sync::Mutex;
use crate::wait::{Wait, Waited};
use crate::{Error, ErrorKind, Result};

/// One rank's connection to the ranks of its group that are on other hosts.
pub(super) struct Hosts {
    /// The same on all ranks, and different for every other group.
    id: u64,
    pub(super) rank: usize,
    pub(super) host: usize,
    pub(super) roster: Roster,
    station: Arc<Station>,
    channels: Mutex<Channels>,
    news: News,
    survey: Survey,
    /// Whether its collective uses the network. That of a leader always does.
    talking: AtomicBool,
}

impl Hosts {
    fn new(id: JobId, rank: usize, roster: Roster, station: Arc<Station>) -> Arc<Self> {
        let [high, low]: [u64; 2] = bytemuck::cast(id.to_bytes());
        Arc::new(Self {
            id: high ^ low,
            rank,
            host: roster.host_of(rank),
            station,
            channels: Mutex::default(),
            news: News::new(roster.size()),
            survey: Survey::default(),
            talking: (roster.index_of(rank) == 0).into(),
            roster,
        })
    }

    /// For `rank` of a new group whose ranks lie where `members` of this one do, unless that is on
    /// one host. `name` must differ for each such group.
    pub(super) fn subgroup(
        &self,
        name: [u64; 2],
        members: &[usize],
        rank: usize,
    ) -> Option<Arc<Self>> {
        let roster = self.roster.of(members);
        let id = JobId::digest(bytemuck::bytes_of(&[self.id, name[0], name[1]]));
        (roster.hosts() > 1).then(|| Self::new(id, rank, roster, self.station.clone()))
    }

    /// Has packets delivered to `engine`. No rank may use the group until all have done this.
    pub(super) fn attach(&self, engine: &Arc<Engine>) {
        self.station.add(self.id, self.rank as u32, engine);
        if self.leads() {
            self.station.add(self.id, Head::LEADER, engine);
        }
    }

    /// The ranks of this host, in order.
    pub(super) fn neighbours(&self) -> &[usize] {
        self.roster.members(self.host)
    }

    pub(super) fn leads(&self) -> bool {
        self.neighbours()[0] == self.rank
    }

    /// The number of `rank` on this host, if it is here.
    pub(super) fn local(&self, rank: usize) -> Option<usize> {
        (self.roster.host_of(rank) == self.host).then(|| self.roster.index_of(rank))
    }

    /// The hosts after this one, and then those before it, so that not all begin with the same.
    pub(super) fn others(&self) -> impl Iterator<Item = usize> + use<> {
        (self.host + 1..self.roster.hosts()).chain(0..self.host)
    }

    /// The most bytes of a long message that go in one packet.
    pub(super) fn piece_bytes(&self) -> usize {
        (self.station.network().best_packet()).clamp(MAX_PAYLOAD / 16, MAX_PAYLOAD)
    }

    /// `to` is a rank, or none for the leader of any host.
    fn seal(&self, what: What, to: Option<usize>, words: &[u64], room: Room) -> Packet {
        let mut head = Head {
            group: self.id,
            to: to.map_or(Head::LEADER, |rank| rank as u32),
            from: self.rank as u32,
            what: what as u32,
            len: 0,
            words: [0; 5],
        };
        head.words[..words.len()].copy_from_slice(words);
        room.seal(head)
    }

    fn send(&self, to: usize, packet: Packet) -> Result<()> {
        let sent = self
            .station
            .network()
            .send(self.roster.process_of(to), packet);
        sent.map_err(|cause| self.unreachable(vec![to], &cause))
    }

    /// Sends a packet that needs no credit. If `to` cannot be reached, it has no use for it.
    fn tell(&self, to: usize, what: What, words: &[u64], payload: &[u8]) {
        let packet = self.seal(what, Some(to), words, Room::holding(payload));
        let _ = self
            .station
            .network()
            .send(self.roster.process_of(to), packet);
    }

    fn take(&self, room: Room, link: &Link) {
        let head = room.head();
        let from = head.from as usize;
        let is_remote = from < self.roster.size() && self.local(from).is_none();
        Drive::ringing(link, |drive| match head.what().filter(|_| is_remote) {
            Some(What::Data) => self.take_data(from, room, link, drive),
            Some(What::Mail) => self.take_mail(room, link, drive),
            Some(What::Credit) => self.take_credit(from, head.words, link, drive),
            Some(What::Gone) => self.take_departure(from, &room, link, drive),
            Some(What::Failure) => self.take_failure(&room, link, drive),
            Some(What::Question) => self.answer(from, head.words[0], link),
            Some(What::Answer) => self.take_answer(from, &room),
            Some(What::Haste) | None => drop(link.fail(garbled(format_args!("{head:?}")), drive)),
        });
    }

    /// Says that this rank's collective begins or ceases to use the network, though it does not lead.
    pub(super) fn set_talking(&self, talking: bool, link: &Link) {
        if !self.leads() {
            self.talking.store(talking, SeqCst);
            Drive::ringing(link, |drive| {
                link.wake(link.rank, Topic::Collectives, true, drive)
            });
        }
    }

    pub(super) fn needs_polling(&self, topic: Topic) -> bool {
        self.station.is_polled() && (topic == Topic::Mail || self.talking.load(Relaxed))
    }

    /// As [`Wait::until`] on the rank's signal, for a call that may need the network polled. The
    /// result is `Ready(None)` when the wait should begin again.
    pub(super) fn wait<T>(
        &self,
        wait: &mut Wait,
        topic: Topic,
        link: &Link,
        poll: &mut dyn FnMut() -> Option<Option<T>>,
    ) -> Waited<Option<T>> {
        let signal = &link.words().signal;
        if !self.needs_polling(topic) {
            let changed = || self.needs_polling(topic).then_some(None);
            return wait.until(signal, || poll().or_else(changed));
        }
        if let Some(value) = self.station.attend(poll) {
            if value.is_some() {
                self.station.hand_over();
            }
            return Waited::Ready(value);
        }
        let _expecting = self.station.expect();
        wait.until(signal, poll)
    }

    /// For the progress thread, before it sleeps: polls until it is `rung`, if a background call
    /// needs that. It must keep the result while it sleeps.
    pub(super) fn attend(
        &self,
        link: &Link,
        rung: &mut dyn FnMut() -> Option<()>,
    ) -> Option<Counted<'_>> {
        let waits = |topic| link.words().background[topic as usize].load(Relaxed) != 0;
        if !(Topic::ALL.into_iter()).any(|topic| waits(topic) && self.needs_polling(topic)) {
            self.station.hand_over();
            return None;
        }
        (self.station.attend(rung).is_none()).then(|| self.station.expect())
    }
}

/// The error for a packet that no rank would have sent.
#[cold]
pub(super) fn garbled(found: impl std::fmt::Display) -> Error {
    let message = format!("the network delivered a damaged or misplaced packet: {found}");
    Error::new(ErrorKind::InvalidState, message)
}
