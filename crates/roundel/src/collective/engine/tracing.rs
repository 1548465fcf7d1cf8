//! The engine's calls while the trace is on. They take the same paths as when it is off.

use super::{Engine, Job, Memory, Request};
use crate::collective::mail::{Received, Transfer};
use crate::collective::op::Op;
use crate::collective::span::Operands;
use crate::collective::traced::Traced;
use crate::task::Token;
use crate::trace::{self, Event, Span, Time};
use crate::{DType, Result};

impl Engine {
    /// # Safety
    /// As for [`Self::run`].
    #[cold]
    #[inline(never)]
    pub(super) unsafe fn run_traced(&self, op: &Op, operands: Operands) -> Result<()> {
        let link = &self.link;
        let mut traced = Traced::new(trace::span(|| op.event(link)), link);
        traced.note_memory(&operands, op.dtype);
        // SAFETY: the caller's promise is the same.
        let result = unsafe {
            self.run_with(op, operands, |call, link, drive| {
                traced.poll(link, drive, |drive| call.poll(link, drive))
            })
        };
        traced.finish(&result);
        result
    }

    /// # Safety
    /// As for [`Self::run`].
    #[cold]
    #[inline(never)]
    pub(super) unsafe fn transfer_traced(
        &self,
        transfer: Transfer,
        memory: Operands,
    ) -> Result<Received> {
        let mut traced = Traced::new(trace::span(|| transfer.event(&self.link)), &self.link);
        traced.note_memory(&memory, transfer.route.dtype);
        // SAFETY: the caller's promise is the same.
        let result = unsafe { self.transfer_untraced(transfer, memory) };
        traced.finish(&result);
        result
    }

    /// Any thread may advance a job, so its span belongs to none.
    #[cold]
    #[inline(never)]
    pub(super) fn trace_memory(
        &self,
        request: &Request,
        memory: Box<dyn Memory>,
    ) -> Box<dyn Memory> {
        let link = &self.link;
        let mut traced = Traced::new(Span::NONE, link);
        let (queued, stated) = match request {
            Request::Collective(op) => (Some((op.event(link), Time::now())), op.dtype),
            Request::Transfer(transfer) => {
                traced.begin(transfer.event(link), None);
                (None, transfer.route.dtype)
            }
        };
        Box::new(TracedMemory {
            memory,
            traced,
            queued,
            stated,
        })
    }
}

/// Carries a job's record, so that a job is no larger while the trace is off.
struct TracedMemory {
    memory: Box<dyn Memory>,
    traced: Traced,
    /// A collective that waits for its turn or its input, and since when. It has no span yet, or a
    /// program that runs ahead would have a pile of them on top of each other.
    queued: Option<(Event, Time)>,
    stated: Option<DType>,
}

impl TracedMemory {
    fn leave_queue(&mut self) {
        if let Some((event, issued)) = self.queued.take() {
            self.traced.begin(event, Some(issued));
        }
    }
}

// SAFETY: the operands are those of the memory inside, which is kept until `finish`.
unsafe impl Memory for TracedMemory {
    fn gate(&self) -> Option<&Token> {
        self.memory.gate()
    }

    fn open(&mut self) -> Result<Operands> {
        self.leave_queue();
        // A receive opens its memory when its message has come.
        self.traced.wait_for(None, Time::now());
        (self.memory.open()).inspect(|operands| self.traced.note_memory(operands, self.stated))
    }

    fn finish(mut self: Box<Self>, outcome: Result<Received>) {
        self.leave_queue();
        self.traced.finish(&outcome);
        self.memory.finish(outcome);
    }

    fn traced(&mut self) -> Option<&mut Traced> {
        Some(&mut self.traced)
    }
}

impl Job {
    #[inline(always)]
    pub(in crate::collective) fn traced(&mut self) -> Option<&mut Traced> {
        trace::may_be_on().then(|| self.memory.traced())?
    }
}
