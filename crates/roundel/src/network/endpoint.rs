//! One process's end of a network, shared by all the groups that descend from a join.
//!
//! It routes packets to their ranks, and sees that an engine with no thread of its own is polled:
//! by a thread that is waiting for it if there is one, and otherwise by `roundel-network`.

use std::collections::HashMap;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use bytemuck::Zeroable;

use super::{Activity, Head, Network, Port, Room, What, garbled};
use crate::wait::Signal;
use crate::wait::fork::Home;
use crate::wait::sync::Mutex;
use crate::{Error, Result};

/// How long a waiting thread polls with nothing happening, before it parks.
const ATTENTION: Duration = Duration::from_millis(2);

/// While something is expected, the endpoint's thread sleeps for an eighth of the time since a packet
/// last moved, within these bounds. Below the first it only yields.
const SHORTEST_NAP: Duration = Duration::from_micros(50);
const LONGEST_NAP: Duration = Duration::from_millis(1);
/// How often it looks for news and questions while nothing is expected.
const IDLE_NAP: Duration = Duration::from_millis(10);

/// A rank in this process. No method may block, or run the user's code.
pub(crate) trait Recipient: Send + Sync {
    fn take(&self, packet: Room);
    /// The engine cannot reach `process`, or with none, has failed altogether.
    fn lose(&self, process: Option<usize>, cause: &Error);
    /// This process is exiting.
    fn exit(&self);
}

pub(crate) struct Endpoint {
    network: OnceLock<Box<dyn Network>>,
    polled: AtomicBool,
    /// By job and rank.
    ranks: Mutex<HashMap<(u64, u32), Weak<dyn Recipient>>>,
    /// Threads that are polling.
    attending: AtomicUsize,
    /// Threads that have parked until a packet comes.
    expecting: AtomicUsize,
    /// Those of them that may have stopped in the middle of polling.
    insisting: AtomicUsize,
    bell: Signal,
    /// Some process may be out of reach.
    pub(crate) troubled: AtomicBool,
    /// Every process has been told that.
    has_warned: AtomicBool,
    meetings: Mutex<Vec<Room>>,
    home: Home,
}

/// Counts a thread for as long as it lives.
pub(crate) struct Counted<'a>(&'a AtomicUsize);

impl<'a> Counted<'a> {
    pub(super) fn new(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, SeqCst);
        Self(count)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

impl Endpoint {
    pub(crate) fn open(
        connect: impl FnOnce(Port) -> Result<Box<dyn Network>>,
    ) -> Result<Arc<Self>> {
        let endpoint = Arc::new(Self {
            network: OnceLock::new(),
            polled: false.into(),
            ranks: Mutex::default(),
            attending: 0.into(),
            expecting: 0.into(),
            insisting: 0.into(),
            bell: Signal::default(),
            troubled: false.into(),
            has_warned: false.into(),
            meetings: Mutex::default(),
            home: Home::here(),
        });
        let network = connect(Port(Arc::downgrade(&endpoint)))?;
        if endpoint.network.get_or_init(|| network).poll() != Activity::Automatic {
            endpoint.polled.store(true, Relaxed);
            let served = Arc::downgrade(&endpoint);
            std::thread::Builder::new()
                .name("roundel-network".to_owned())
                .spawn(move || Self::serve(&served))
                .map_err(|cause| Error::from(cause).context("cannot start a thread"))?;
        }
        Ok(endpoint)
    }

    pub(crate) fn add(&self, job: u64, rank: u32, recipient: Weak<dyn Recipient>) {
        let mut ranks = self.ranks.lock();
        ranks.retain(|_, recipient| recipient.strong_count() != 0);
        ranks.insert((job, rank), recipient);
    }

    fn recipients(&self) -> Vec<Arc<dyn Recipient>> {
        self.ranks
            .lock()
            .values()
            .filter_map(Weak::upgrade)
            .collect()
    }

    pub(crate) fn network(&self) -> &dyn Network {
        &**self
            .network
            .get()
            .expect("groups are added once it is open")
    }

    /// A packet for a job that this process has left is dropped.
    pub(crate) fn deliver(&self, room: Room) {
        let Some(room) = room.trim() else {
            return self.fail(&garbled("one that was cut short"));
        };
        let head @ Head { job, to, .. } = room.head();
        if head.what() == Some(What::Exit) {
            self.has_warned.store(true, Relaxed);
            return self.troubled.store(true, Relaxed);
        }
        if head.what() == Some(What::Meeting) {
            return self.meetings.lock().push(room);
        }
        let recipient = self.ranks.lock().get(&(job, to)).and_then(Weak::upgrade);
        if let Some(recipient) = recipient {
            recipient.take(room);
        }
    }

    pub(crate) fn fail(&self, cause: &Error) {
        self.troubled.store(true, Relaxed);
        self.recipients().iter().for_each(|it| it.lose(None, cause));
    }

    pub(crate) fn lost(&self, process: usize, cause: &Error) {
        self.troubled.store(true, Relaxed);
        (self.recipients().iter()).for_each(|it| it.lose(Some(process), cause));
    }

    pub(crate) fn exit(&self) {
        if !self.home.is_elsewhere() {
            self.recipients().iter().for_each(|it| it.exit());
        }
    }

    /// Sends a packet that is for no job, from one process to another.
    pub(super) fn tell(&self, from: usize, to: usize, what: What, payload: &[u8]) -> Result<()> {
        let mut head = Head::zeroed();
        (head.from, head.what) = (from as u32, what as u32);
        self.network().send(to, Room::holding(payload).seal(head))
    }

    pub(super) fn take_meeting(&self, from: usize) -> Option<Room> {
        let is_theirs = |room: &mut Room| room.head().from as usize == from;
        self.meetings.lock().extract_if(.., is_theirs).next()
    }

    /// After trouble, tells the other processes not to wait for this one as they exit. They may be in
    /// none of the groups that had it.
    pub(super) fn warn_of_exit(&self, (own, size): (usize, usize)) {
        if self.troubled.load(Relaxed) && !self.has_warned.swap(true, Relaxed) {
            let others = (0..size).filter(|&to| to != own);
            others.for_each(|to| _ = self.tell(own, to, What::Exit, &[]));
        }
    }

    pub(crate) fn is_polled(&self) -> bool {
        self.polled.load(Relaxed)
    }

    fn poll(&self) -> Activity {
        (self.network.get()).map_or(Activity::Idle, |network| network.poll())
    }

    /// Polls the network and `ready` in turn, for a short while.
    pub(crate) fn attend<T>(&self, ready: &mut dyn FnMut() -> Option<T>) -> Option<T> {
        let _attending = Counted::new(&self.attending);
        let mut until = None;
        loop {
            if let Some(value) = ready() {
                return Some(value);
            }
            let now = Instant::now();
            if now > *until.get_or_insert(now + ATTENTION) {
                return None;
            }
            if self.poll() != Activity::Moved {
                std::thread::yield_now();
            }
        }
    }

    /// Has the endpoint's thread poll often, for one that is about to park.
    pub(crate) fn expect(&self) -> Counted<'_> {
        let expecting = Counted::new(&self.expecting);
        self.bell.notify();
        expecting
    }

    /// As [`Self::expect`], for one that may be inside [`Self::attend`] and so seem to be polling.
    pub(crate) fn insist(&self) -> [Counted<'_>; 2] {
        [Counted::new(&self.insisting), self.expect()]
    }

    /// For a thread that stops attending, while its last packets may be on their way out.
    pub(crate) fn hand_over(&self) {
        if self.is_polled() && self.poll() != Activity::Idle && self.poll() != Activity::Idle {
            self.bell.notify();
        }
    }

    fn serve(endpoint: &Weak<Self>) {
        let mut moved_at = Instant::now();
        while let Some(endpoint) = endpoint.upgrade() {
            let ticket = endpoint.bell.mark();
            let unattended = endpoint.attending.load(SeqCst) <= endpoint.insisting.load(SeqCst);
            let activity = unattended.then(|| endpoint.network().poll_patiently());
            let expected = match activity {
                Some(Activity::Moved) => {
                    moved_at = Instant::now();
                    continue;
                }
                Some(Activity::Busy) => true,
                _ => endpoint.expecting.load(SeqCst) != 0,
            };
            let nap = (moved_at.elapsed() / 8).min(LONGEST_NAP);
            if !expected {
                endpoint.bell.sleep(ticket, Some(IDLE_NAP));
                moved_at = Instant::now();
            } else if !unattended {
                endpoint.bell.sleep(ticket, Some(LONGEST_NAP));
            } else if nap < SHORTEST_NAP {
                std::thread::yield_now();
            } else {
                endpoint.bell.sleep(ticket, Some(nap));
            }
        }
    }
}

impl Drop for Endpoint {
    /// A forked child has none of the engine's threads, and shares its sockets with its parent.
    fn drop(&mut self) {
        if self.home.is_elsewhere() {
            std::mem::forget(self.network.take());
        }
    }
}
