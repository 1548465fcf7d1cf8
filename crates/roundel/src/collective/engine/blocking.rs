//! The calls that borrow their memory, and so hold their caller until they end.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::drive::{Drive, Effort};
use super::job::{Borrowed, Job};
use super::{Engine, Request};
use crate::Result;
use crate::collective::blame::Blame;
use crate::collective::call::Call;
use crate::collective::hosts::Hosts;
use crate::collective::link::{Link, Topic};
use crate::collective::mail::{Received, Transfer};
use crate::collective::op::Op;
use crate::collective::span::Operands;
use crate::trace;
use crate::wait::{Wait, Waited};

impl Engine {
    /// Runs a collective to its end.
    ///
    /// # Safety
    /// The operands must be borrowed for the length of this call.
    pub(in crate::collective) unsafe fn run(&self, op: &Op, operands: Operands) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe {
            match trace::may_be_on() {
                true => self.run_traced(op, operands),
                false => self.run_with(op, operands, Call::poll),
            }
        }
    }

    /// # Safety
    /// As for [`Self::run`]. `poll` must poll the call and give its result.
    #[inline(always)]
    pub(super) unsafe fn run_with(
        &self,
        op: &Op,
        operands: Operands,
        mut poll: impl FnMut(&mut Call, &Link, &mut Drive) -> Option<Result<()>>,
    ) -> Result<()> {
        let link = &self.link;
        link.check_open()?;
        if link.hosts.is_some() || !self.collectives.take_idle() {
            let request = Request::Collective(op.clone());
            // SAFETY: the caller's promise is the same.
            return unsafe { self.run_queued(request, operands) }.map(drop);
        }
        let mut call = Call::new();
        // SAFETY: `block_on` polls the call to its end, and the baton keeps other calls out.
        unsafe { call.prepare(link, op, Ok(&operands)) };
        let mut drive = Drive::new(Effort::Full);
        let result = self.block_on(op.deadline, None, None, || {
            let result = poll(&mut call, link, &mut drive);
            if !drive.errands.is_empty() {
                self.run_errands(&mut drive);
            }
            (result, false)
        });
        if self.collectives.release(0) {
            self.advance(Topic::Collectives, Effort::Light);
        }
        result
    }

    /// Runs a send or a receive to its end.
    ///
    /// # Safety
    /// As for [`Self::run`].
    #[inline]
    pub(in crate::collective) unsafe fn transfer(
        &self,
        transfer: Transfer,
        memory: Operands,
    ) -> Result<Received> {
        // SAFETY: the caller's promise is the same.
        unsafe {
            match trace::may_be_on() {
                true => self.transfer_traced(transfer, memory),
                false => self.transfer_untraced(transfer, memory),
            }
        }
    }

    /// # Safety
    /// As for [`Self::run`].
    #[inline(never)]
    pub(super) unsafe fn transfer_untraced(
        &self,
        transfer: Transfer,
        memory: Operands,
    ) -> Result<Received> {
        let link = &self.link;
        link.check_open()?;
        if link.hosts.is_none() && self.mail.take_idle() {
            let mut drive = Drive::new(Effort::Light);
            let done = self.mail.with_work(|mailbox| {
                // SAFETY: the caller's promise covers the memory, and the baton the inbox.
                unsafe { mailbox.shortcut(&transfer, &memory, link, &mut drive) }
            });
            if self.mail.release(0) {
                drive.help(link.rank, Topic::Mail);
            }
            self.run_errands(&mut drive);
            if let Some(received) = done {
                return Ok(received);
            }
        }
        Transfer::record_blocking(Some(&transfer), link);
        // SAFETY: the caller's promise is the same.
        let result = unsafe { self.run_queued(Request::Transfer(transfer), memory) };
        Transfer::record_blocking(None, link);
        result
    }

    /// # Safety
    /// As for [`Self::run`].
    #[inline(never)]
    unsafe fn run_queued(&self, request: Request, operands: Operands) -> Result<Received> {
        let (topic, deadline) = (request.topic(), request.deadline());
        let transfer = match request {
            Request::Transfer(transfer) => Some(transfer),
            Request::Collective(_) => None,
        };
        let outcome = Arc::new(OnceLock::new());
        let memory = Box::new(Borrowed {
            operands,
            outcome: outcome.clone(),
        });
        let watch = None;
        self.push(request, Job { memory, watch });
        let across = self.link.hosts.as_deref().map(|hosts| (hosts, topic));
        self.block_on(deadline, across, transfer.as_ref(), || {
            let streamed = outcome.get().is_none() && self.advance(topic, Effort::Full);
            (outcome.get().cloned(), streamed)
        })
    }

    /// Polls until there is a result. Past the deadline it ends the group, and goes on polling
    /// until the call has its memory back. `poll` also says whether data is streaming.
    /// A call `across` hosts may have to poll their network. It is a collective, if not a `transfer`.
    #[inline(always)]
    fn block_on<T>(
        &self,
        deadline: Option<Instant>,
        across: Option<(&Hosts, Topic)>,
        transfer: Option<&Transfer>,
        mut poll: impl FnMut() -> (Option<T>, bool),
    ) -> T {
        let (link, words) = (&self.link, self.link.words());
        let no_unwinding = AbortOnUnwind;
        let blame = || transfer.map_or_else(|| Blame::round(link), |it| it.blame(link));
        let describe = || link.describe(transfer);
        let mut wait = (Wait::with_policy(&link.policy).deadline(deadline))
            .crowded(link.shares_cores)
            .about(&describe);
        loop {
            let round = link.round();
            let mut look = || {
                let (result, streamed) = poll();
                if result.is_none() && words.inbox_wanted.is_set() {
                    self.advance(Topic::Mail, Effort::Light);
                }
                // After any progress the wait begins again, by spinning.
                (result.is_some() || streamed || link.round() != round).then_some(result)
            };
            let waited = match across {
                None => wait.until(&words.signal, look),
                Some((hosts, topic)) => hosts.wait(&mut wait, topic, link, &mut || {
                    // Its senders get credit only for the mail that this rank has taken.
                    if topic == Topic::Collectives && hosts.has_mail() {
                        self.advance(Topic::Mail, Effort::Light);
                    }
                    look()
                }),
            };
            match waited {
                Waited::Ready(Some(result)) => {
                    std::mem::forget(no_unwinding);
                    return result;
                }
                Waited::Ready(None) => wait.forget_record(),
                Waited::Slow => {
                    let blame = blame();
                    wait.warn(blame.message(link, wait.elapsed()), blame.ranks);
                }
                Waited::TimedOut => {
                    self.fail(match wait.was_interrupted() {
                        true => blame().interrupt(link, wait.elapsed()),
                        false => blame().timeout(link, wait.elapsed()),
                    });
                    wait = Wait::new(None).crowded(link.shares_cores);
                }
            }
        }
    }

    /// Waits until a rank that is leaving has no background job.
    pub(in crate::collective) fn drain(&self) {
        let link = &self.link;
        let idle = || (link.words().background.iter()).all(|jobs| jobs.load(SeqCst) == 0);
        self.block_on(None, None, None, || (idle().then_some(()), false));
    }
}

/// Nothing in a blocked call can panic, short of a bug. If it did, unwinding would free memory that
/// other threads are using.
struct AbortOnUnwind;

impl Drop for AbortOnUnwind {
    fn drop(&mut self) {
        std::process::abort();
    }
}
