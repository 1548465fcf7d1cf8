//! Moves packets with MPI's sends and receives, on a communicator of its own.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex as TryMutex, OnceLock, RwLock, RwLockReadGuard};
use std::time::{Duration, Instant};

use super::abi::{Calls, Handle};
use super::receives::{Receives, next_tag};
use crate::network::{Activity, Network, Packet, Port};
use crate::wait::sync::Mutex;
use crate::{Error, ErrorKind, Result};

/// The most sends to one peer that MPI has at a time. With too many, starting one more would block.
const MAX_STARTED: usize = 16;
/// After this long with no send to a peer, the next is [dialled](Wire::dial). That costs a thousandth of it.
const STALE_AFTER: Duration = Duration::from_millis(100);
/// The most dials at a time, apart from those that have taken [`STALE_AFTER`] and may never end.
const MAX_DIALS: usize = 32;

#[derive(Clone, Copy, Default)]
struct Contact {
    /// That of the next packet.
    tag: c_int,
    last_send: Option<Instant>,
}

#[derive(Default)]
struct Outbox<H> {
    started: VecDeque<(H, Packet)>,
    waiting: VecDeque<Packet>,
}

struct Sends<H> {
    contacts: Vec<Contact>,
    /// Of the peers that have unfinished sends.
    outboxes: BTreeMap<usize, Outbox<H>>,
    dials: Dials,
}

/// The peers that are being dialled, and since when.
type Dials = BTreeMap<usize, Instant>;

pub(super) struct Wire<H: Handle> {
    pub(super) calls: &'static Calls<H>,
    pub(super) comm: H,
    pub(super) port: OnceLock<Port>,
    /// Read by whoever calls MPI. False once it is being finalised.
    open: RwLock<bool>,
    sends: Mutex<Sends<H>>,
    /// The lock is held while packets are delivered, to keep their order.
    receives: TryMutex<Receives<H>>,
    closing: AtomicBool,
}

impl<H: Handle> Wire<H> {
    /// # Safety
    /// MPI must be running for any thread, until [`Self::close`], and `comm` must be this wire's alone.
    pub(super) unsafe fn new(calls: &'static Calls<H>, comm: H, size: usize) -> Self {
        Self {
            calls,
            comm,
            port: OnceLock::new(),
            open: RwLock::new(true),
            sends: Mutex::new(Sends {
                contacts: vec![Contact::default(); size],
                outboxes: BTreeMap::new(),
                dials: BTreeMap::new(),
            }),
            receives: TryMutex::default(),
            closing: false.into(),
        }
    }

    /// MPI may be called while the result lives.
    pub(super) fn enter(&self) -> Result<RwLockReadGuard<'_, bool>> {
        let open = self
            .open
            .try_read()
            .ok()
            .filter(|open| **open && !self.closing.load(Relaxed));
        open.ok_or_else(|| Error::new(ErrorKind::Closed, "MPI has been finalised"))
    }

    /// Makes no more calls. Returns false while some thread is still in one.
    pub(super) fn close(&self) -> bool {
        self.closing.store(true, Relaxed);
        let Ok(mut open) = self.open.try_write() else {
            return false;
        };
        if let (true, Ok(mut receives)) = (std::mem::take(&mut *open), self.receives.try_lock()) {
            // SAFETY: MPI was open until now, and is finalised only after this.
            unsafe { receives.cancel(self.calls) };
        }
        true
    }

    pub(super) fn has_sent_all(&self) -> bool {
        let sends = self.sends.lock();
        sends.outboxes.is_empty() && sends.dials.is_empty()
    }

    fn lose(&self, peer: usize, cause: Error) {
        if let Some(port) = self.port.get() {
            port.lost(peer, cause);
        }
    }

    /// The packet must outlive the request.
    fn start_send(
        &self,
        _open: &RwLockReadGuard<bool>,
        to: usize,
        tag: c_int,
        packet: &Packet,
    ) -> Result<H> {
        let (mut request, len) = (H::default(), packet.len() as c_int);
        // SAFETY: MPI is open, and every caller keeps the packet until the request has ended.
        let code = unsafe {
            (self.calls.start_send)(
                packet.as_ptr(),
                len,
                H::BYTE,
                to as c_int,
                tag,
                self.comm,
                &mut request,
            )
        };
        self.calls.check("MPI_Isend", code).map(|()| request)
    }

    /// Starts and reaps what it can. Returns whether a send has ended.
    fn step_outbox(
        &'static self,
        open: &RwLockReadGuard<bool>,
        to: usize,
        outbox: &mut Outbox<H>,
        contact: &mut Contact,
        dials: &mut Dials,
    ) -> Result<bool> {
        let mut moved = false;
        loop {
            while !outbox.waiting.is_empty()
                && outbox.started.len() < MAX_STARTED
                && !dials.contains_key(&to)
            {
                let now = Instant::now();
                let is_recent = |at: &Instant| now - *at < STALE_AFTER;
                let is_stale = !contact.last_send.as_ref().is_some_and(is_recent);
                if is_stale && dials.values().filter(|at| is_recent(at)).count() >= MAX_DIALS {
                    break;
                }
                let packet = outbox.waiting.pop_front().expect("there is one");
                if is_stale {
                    self.dial(to, contact.tag, packet)?;
                    dials.insert(to, now);
                } else {
                    let request = self.start_send(open, to, contact.tag, &packet)?;
                    outbox.started.push_back((request, packet));
                }
                (contact.tag, contact.last_send) = (next_tag(contact.tag), Some(now));
            }
            let Some((request, _)) = outbox.started.front_mut() else {
                return Ok(moved);
            };
            // SAFETY: MPI is open, and a request is removed as soon as it has ended.
            if !unsafe { self.calls.has_ended("a send", request) }? {
                return Ok(moved);
            }
            outbox.started.pop_front();
            moved = true;
        }
    }

    /// A library may connect inside a send, if it never has or the connection broke, and try for ever.
    /// So a send that is likely to is made by a thread that nothing else waits for.
    fn dial(&'static self, to: usize, tag: c_int, packet: Packet) -> Result<()> {
        let call = move || {
            let request = (self.enter()).and_then(|open| self.start_send(&open, to, tag, &packet));
            let mut sends = self.sends.lock();
            sends.dials.remove(&to);
            let started = request.map(|request| {
                (sends.outboxes.entry(to).or_default().started).push_back((request, packet));
                sends.contacts[to].last_send = Some(Instant::now());
            });
            drop(sends);
            started.unwrap_or_else(|cause| self.lose(to, cause));
        };
        let thread = std::thread::Builder::new().name("roundel-dial".to_owned());
        (thread.spawn(call).map(drop))
            .map_err(|cause| Error::from(cause).context("cannot start a thread"))
    }

    /// Steps the outbox of one peer, or of all.
    fn step_sends(
        &'static self,
        open: &RwLockReadGuard<bool>,
        peers: impl std::ops::RangeBounds<usize>,
    ) -> Activity {
        let (mut guard, mut moved, mut lost) = (self.sends.lock(), false, Vec::new());
        let Sends {
            contacts,
            outboxes,
            dials,
        } = &mut *guard;
        let is_done = |&to: &usize, outbox: &mut Outbox<H>| {
            match self.step_outbox(open, to, outbox, &mut contacts[to], dials) {
                Ok(ended) => moved |= ended,
                Err(cause) => {
                    std::mem::forget(std::mem::take(outbox));
                    lost.push((to, cause));
                }
            }
            outbox.started.is_empty() && outbox.waiting.is_empty()
        };
        outboxes.extract_if(peers, is_done).for_each(drop);
        let busy = !outboxes.is_empty() || !dials.is_empty();
        drop(guard);
        lost.into_iter()
            .for_each(|(to, cause)| self.lose(to, cause));
        match (moved, busy) {
            (true, _) => Activity::Moved,
            (false, true) => Activity::Busy,
            (false, false) => Activity::Idle,
        }
    }

    fn step_receives(&self, _open: &RwLockReadGuard<bool>) -> bool {
        let (Some(port), Ok(mut receives)) = (self.port.get(), self.receives.try_lock()) else {
            return false;
        };
        // SAFETY: MPI is open.
        let stepped = unsafe { receives.step(self.calls, self.comm, port) };
        stepped.map_err(|cause| port.fail(&cause)).unwrap_or(false)
    }
}

impl<H: Handle> Network for &'static Wire<H> {
    fn send(&self, to: usize, packet: Packet) -> Result<()> {
        let open = self.enter()?;
        let mut sends = self.sends.lock();
        (sends.outboxes.entry(to).or_default().waiting).push_back(packet);
        drop(sends);
        self.step_sends(&open, to..=to);
        Ok(())
    }

    fn best_packet(&self) -> usize {
        256 << 10
    }

    fn poll(&self) -> Activity {
        let Ok(open) = self.enter() else {
            return Activity::Idle;
        };
        match (self.step_receives(&open), self.step_sends(&open, ..)) {
            (true, _) => Activity::Moved,
            (false, sends) => sends,
        }
    }
}
