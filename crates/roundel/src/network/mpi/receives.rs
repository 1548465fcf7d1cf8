//! The receives that MPI always has ready.
//!
//! A packet that no receive is ready for costs MPI an allocation and a copy. So a few are kept posted,
//! for any source. They may end in any order, and one that a cut link leaves half filled never does.
//! The order of each peer's packets is therefore restored from their tags, which count them.
//! And more are posted if all seem stuck, so that a lost host does not shut out the others.

use std::collections::HashMap;
use std::ffi::c_int;
use std::time::{Duration, Instant};

use super::abi::{Calls, Handle, Status};
use crate::Result;
use crate::network::{Port, Room};

const POSTED: usize = 8;
/// Their number doubles, up to this many times, when none has ended for [`STUCK_AFTER`] and a packet
/// is waiting for one.
const MAX_DOUBLINGS: u32 = 7;
const STUCK_AFTER: Duration = Duration::from_millis(50);

/// The tag after `tag`, within the range that every MPI has.
pub(super) fn next_tag(tag: c_int) -> c_int {
    (tag + 1) % (1 << 15)
}

/// It must never be dropped while a receive is posted.
#[derive(Default)]
pub(super) struct Receives<H> {
    requests: Vec<H>,
    /// The memory of each request.
    rooms: Vec<Room>,
    /// The tag that is due from each peer.
    due: HashMap<c_int, c_int>,
    /// By peer and tag, the packets that have overtaken another.
    early: HashMap<(c_int, c_int), Room>,
    doublings: u32,
    /// Since when no receive has ended, and MPI has not been probed.
    quiet_since: Option<Instant>,
}

impl<H: Handle> Receives<H> {
    /// Delivers what has come, if anything has.
    ///
    /// # Safety
    /// MPI must be running, and `comm` must always be the same.
    pub(super) unsafe fn step(&mut self, calls: &Calls<H>, comm: H, port: &Port) -> Result<bool> {
        while self.requests.len() < POSTED << self.doublings {
            let (mut room, mut request) = (port.room(Port::MAX_PACKET), H::default());
            let (start, len) = (room.as_mut_ptr(), room.len() as c_int);
            // SAFETY: the room is kept until the request has ended.
            let code = unsafe {
                (calls.start_receive)(
                    start,
                    len,
                    H::BYTE,
                    H::ANY_SOURCE,
                    H::ANY_TAG,
                    comm,
                    &mut request,
                )
            };
            calls.check("MPI_Irecv", code)?;
            self.requests.push(request);
            self.rooms.push(room);
        }
        // SAFETY: the caller's promise is the same.
        let Some((mut room, status)) = (unsafe { self.take_ended(calls) })? else {
            // SAFETY: the caller's promise is the same.
            return unsafe { self.grow_if_stuck(calls, comm) };
        };
        self.quiet_since = None;
        let (from, tag) = (status[H::SOURCE], status[H::SOURCE + 1]);
        let due = self.due.entry(from).or_default();
        if tag != *due {
            self.early.insert((from, tag), room);
            return Ok(true);
        }
        loop {
            port.deliver(room);
            *due = next_tag(*due);
            match self.early.remove(&(from, *due)) {
                Some(next) => room = next,
                None => return Ok(true),
            }
        }
    }

    /// Returns whether more receives are to be posted.
    ///
    /// # Safety
    /// MPI must be running.
    unsafe fn grow_if_stuck(&mut self, calls: &Calls<H>, comm: H) -> Result<bool> {
        let now = Instant::now();
        if now - *self.quiet_since.get_or_insert(now) < STUCK_AFTER
            || self.doublings == MAX_DOUBLINGS
        {
            return Ok(false);
        }
        self.quiet_since = Some(now);
        // A probe sees only a packet that no receive has matched.
        let (mut waiting, mut status) = (0, Status::default());
        // SAFETY: the caller's promise is the same.
        let code =
            unsafe { (calls.probe)(H::ANY_SOURCE, H::ANY_TAG, comm, &mut waiting, &mut status) };
        calls.check("MPI_Iprobe", code)?;
        self.doublings += u32::from(waiting != 0);
        Ok(waiting != 0)
    }

    /// # Safety
    /// MPI must be running.
    unsafe fn take_ended(&mut self, calls: &Calls<H>) -> Result<Option<(Room, Status)>> {
        let (mut index, mut ended, mut status) = (-1, 0, Status::default());
        let (count, requests) = (self.requests.len() as c_int, self.requests.as_mut_ptr());
        // SAFETY: a request is removed as soon as it has ended.
        let code =
            unsafe { (calls.test_any)(count, requests, &mut index, &mut ended, &mut status) };
        let index = usize::try_from(index)
            .ok()
            .filter(|&index| ended != 0 && index < self.rooms.len());
        let room = index.map(|index| {
            self.requests.remove(index);
            self.rooms.remove(index)
        });
        calls.check("a receive", code)?;
        Ok(room.map(|room| (room, status)))
    }

    /// Takes the receives back, as MPI asks before it is finalised.
    ///
    /// # Safety
    /// MPI must be running.
    pub(super) unsafe fn cancel(&mut self, calls: &Calls<H>) {
        // SAFETY: the caller's promise is the same, and the rooms stay until their requests end.
        unsafe {
            for request in &mut self.requests {
                (calls.cancel)(request);
            }
            // One that is still there after so many looks is stuck, and keeps its room.
            for _ in 0..1000 {
                let _ = self.take_ended(calls);
            }
        }
    }
}
