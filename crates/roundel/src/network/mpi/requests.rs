//! MPI's requests on Roundel's communicator, each with the memory that MPI may use until it ends.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::mem::ManuallyDrop;

use super::abi::{Calls, Handle, Status};
use super::guard;
use crate::Result;
use crate::network::{Packet, Port, Room};

#[derive(Clone, Copy)]
pub(super) struct Comm<H: Handle> {
    calls: &'static Calls<H>,
    handle: H,
}

/// If it is dropped before it has ended, its packet is leaked.
pub(super) struct Sending<H>(H, ManuallyDrop<Packet>);

/// If they are dropped, their memory is leaked.
#[derive(Default)]
pub(super) struct Receives<H> {
    handles: Vec<H>,
    rooms: ManuallyDrop<Vec<Room>>,
}

impl<H: Handle> Comm<H> {
    /// # Safety
    /// MPI must be running for any thread until [`guard::close`], and `handle` must be Roundel's alone.
    pub(super) unsafe fn new(calls: &'static Calls<H>, handle: H) -> Self {
        Self { calls, handle }
    }

    /// Any call may advance the program's own collectives, which must be free to connect.
    fn call(&self, name: &str, call: impl FnOnce() -> c_int) -> Result<()> {
        guard::call(self.calls, name, usize::MAX, call)
    }

    /// It fails, with nothing sent, rather than begin more than so many `connects`.
    pub(super) fn send(
        &self,
        to: usize,
        tag: c_int,
        packet: Packet,
        connects: usize,
    ) -> Result<Sending<H>> {
        let (start, len, to) = (packet.as_ptr(), packet.len() as c_int, to as c_int);
        let (send, mut handle) = (self.calls.start_send, H::default());
        // SAFETY: the request keeps the packet.
        let send = || unsafe { send(start, len, H::BYTE, to, tag, self.handle, &mut handle) };
        guard::call(self.calls, "MPI_Isend", connects, send)?;
        guard::check_not_refused()?;
        Ok(Sending(handle, ManuallyDrop::new(packet)))
    }

    /// Takes the first send if it has ended. An error that leaves it there may be that of another.
    pub(super) fn reap(&self, sends: &mut VecDeque<Sending<H>>) -> Result<bool> {
        let Some(Sending(handle, _)) = sends.front_mut() else {
            return Ok(false);
        };
        let (before, mut status) = (*handle, Status::default());
        // SAFETY: a request is taken as soon as it has ended, which changes its handle.
        let outcome = self.call("MPI_Test", || unsafe {
            (self.calls.test)(handle, &mut 0, &mut status)
        });
        let ended = (*handle != before).then(|| sends.pop_front()).flatten();
        outcome.map(|()| ended.map(|it| ManuallyDrop::into_inner(it.1)).is_some())
    }

    /// Posts receives for any source until there are `count`.
    ///
    /// With MPICH over UCX, such a receive never ends if its packet has already come. So there each
    /// packet is looked for, and received by name. The first look shows whether UCX is in use.
    pub(super) fn post(&self, receives: &mut Receives<H>, count: usize) -> Result<()> {
        let (posted, any) = (receives.handles.len(), (H::ANY_SOURCE, H::ANY_TAG));
        let looks = posted == 0 || guard::uses_ucx();
        let found = if looks { self.unmatched()? } else { None };
        let (count, (source, tag)) = match guard::uses_ucx() {
            true => (posted + usize::from(found.is_some()), found.unwrap_or(any)),
            false => (count, any),
        };
        for _ in posted..count {
            let (mut room, mut handle) = (Room::new(Port::MAX_PACKET), H::default());
            let (start, len) = (room.as_mut_ptr(), room.len() as c_int);
            let receive = self.calls.start_receive;
            // SAFETY: the room is kept until the request has ended.
            let receive =
                || unsafe { receive(start, len, H::BYTE, source, tag, self.handle, &mut handle) };
            self.call("MPI_Irecv", receive)?;
            receives.handles.push(handle);
            receives.rooms.push(room);
        }
        Ok(())
    }

    /// The source, tag and memory of a receive that has ended.
    pub(super) fn take(&self, receives: &mut Receives<H>) -> Result<Option<(usize, c_int, Room)>> {
        let (mut index, mut status) = (-1, Status::default());
        let (count, handles) = (receives.handles.len(), receives.handles.as_mut_ptr());
        // SAFETY: a request is removed as soon as it has ended.
        let test = || unsafe {
            (self.calls.test_any)(count as c_int, handles, &mut index, &mut 0, &mut status)
        };
        let outcome = self.call("MPI_Testany", test);
        let room = ((index as usize) < count).then(|| {
            receives.handles.remove(index as usize);
            receives.rooms.remove(index as usize)
        });
        outcome.map(|()| room.map(|room| (status[H::SOURCE] as usize, status[H::SOURCE + 1], room)))
    }

    /// The source and tag of a packet that no receive has matched.
    ///
    /// Over libfabric this is not for a running job: MPICH leaves a request on its stack, to be completed
    /// later, if it meets another's error meanwhile.
    fn unmatched(&self) -> Result<Option<(c_int, c_int)>> {
        let (probe, mut found, mut status) = (self.calls.probe, 0, Status::default());
        // SAFETY: it only writes its last two arguments.
        let probe = || unsafe {
            probe(
                H::ANY_SOURCE,
                H::ANY_TAG,
                self.handle,
                &mut found,
                &mut status,
            )
        };
        self.call("MPI_Iprobe", probe)?;
        Ok((found != 0).then_some((status[H::SOURCE], status[H::SOURCE + 1])))
    }

    /// Takes the receives back, as MPI asks before it is finalised.
    pub(super) fn cancel(&self, mut receives: Receives<H>) {
        for handle in &mut receives.handles {
            // SAFETY: the request has not been seen to end.
            let _ = self.call("MPI_Cancel", || unsafe { (self.calls.cancel)(handle) });
        }
        // One that is still there after so many looks is stuck, and keeps its room.
        (0..1000).for_each(|_| _ = self.take(&mut receives));
    }
}
