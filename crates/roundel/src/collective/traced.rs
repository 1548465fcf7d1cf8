//! A call as the trace shows it: one span, and inside it a span for each wait for another rank.

use std::fmt;
use std::iter::successors;

use smallvec::SmallVec;

use super::engine::Drive;
use super::link::{Link, Seat};
use super::op::Op;
use super::span::Operands;
use crate::error::name_ranks;
use crate::trace::{self, Event, Span, Time};
use crate::{DType, Result};

/// Whom a call is waiting for.
#[derive(PartialEq, Eq)]
pub(super) enum Awaited {
    /// All that were missing at the last look. A parked rank does not see them arrive one by one.
    Ranks(SmallVec<[usize; 8]>),
    AnyRank,
    OtherHosts,
}

impl fmt::Display for Awaited {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ranks(ranks) => f.write_str(&name_ranks(ranks)),
            Self::AnyRank => f.write_str("any rank"),
            Self::OtherHosts => f.write_str("other hosts"),
        }
    }
}

pub(super) struct Traced {
    /// Before `call`, so that it is dropped first.
    wait: Option<(Span, Awaited, Time)>,
    call: Span,
    seat: Seat,
    waited_ns: usize,
}

impl Traced {
    pub(super) fn new(call: Span, link: &Link) -> Self {
        Self {
            wait: None,
            call,
            seat: link.seat,
            waited_ns: 0,
        }
    }

    /// Begins the span of a call that was made with none, on its rank's track. `issued` is when the
    /// call joined a queue, if it has been in one.
    pub(super) fn begin(&mut self, event: Event, issued: Option<Time>) {
        let Seat { rank, size } = self.seat;
        let queued = issued.map(|issued| Time::now().nanoseconds_since(issued));
        self.call = trace::background(format_args!("rank {rank} of {size}"), || {
            event.number("queued_ns", queued)
        });
    }

    /// Records the size and the type of the call's memory, which a queued call learns late.
    pub(super) fn note_memory(&mut self, operands: &Operands, stated: Option<DType>) {
        self.call.note(|event| {
            let event = (event.number("input_bytes", operands.input.len))
                .number("output_bytes", operands.output.len);
            match operands.dtype(stated) {
                Ok(dtype) => event.text("dtype", dtype),
                Err(_) => event,
            }
        });
    }

    /// Says whom the call has been waiting for from `time` on, if anyone.
    pub(super) fn wait_for(&mut self, awaited: Option<Awaited>, time: Time) {
        if let Some((span, _, since)) = self.wait.take_if(|wait| Some(&wait.1) != awaited.as_ref())
        {
            span.end_at(time);
            self.waited_ns = self.waited_ns.saturating_add(time.nanoseconds_since(since));
        }
        if let (None, Some(awaited)) = (&self.wait, awaited) {
            let since = Time::now();
            let mut span = self.call.part(format_args!("wait for {awaited}"), since);
            span.note(|event| event.number("rank", self.seat.rank));
            self.wait = Some((span, awaited, since));
        }
    }

    /// Polls a collective. A poll that gets anywhere is work, so a wait ends where that poll began.
    #[inline(never)]
    pub(super) fn poll(
        &mut self,
        link: &Link,
        drive: &mut Drive,
        poll: impl FnOnce(&mut Drive) -> Option<Result<()>>,
    ) -> Option<Result<()>> {
        let (began, round) = (Time::now(), link.round());
        let result = poll(drive);
        if result.is_some() || link.round() != round {
            self.wait_for(None, began);
        }
        if result.is_none() {
            let missing = successors(link.first_missing(0), |rank| link.first_missing(rank + 1));
            let late: SmallVec<_> = missing.map(|rank| link.global(rank)).collect();
            let awaited = match late.is_empty() {
                true => link.hosts.as_ref().map(|_| Awaited::OtherHosts),
                false => Some(Awaited::Ranks(late)),
            };
            self.wait_for(awaited, began);
        }
        result
    }

    /// Ends the call. After an error the launcher may soon kill the process, so the trace is written.
    pub(super) fn finish<T>(mut self, outcome: &Result<T>) {
        self.wait_for(None, Time::now());
        let (mut call, waited) = (self.call, Some(self.waited_ns).filter(|&ns| ns > 0));
        call.note(|event| event.number("waited_ns", waited));
        call.note_outcome(outcome);
        drop(call);
        if outcome.is_err() {
            trace::flush();
        }
    }
}

/// An event about a call of the rank that has `link`.
pub(super) fn event(category: &'static str, name: impl fmt::Display, link: &Link) -> Event {
    (Event::new(category, name).number("rank", link.seat.rank)).number("ranks", link.seat.size)
}

impl Op {
    pub(super) fn event(&self, link: &Link) -> Event {
        let event = event("collective", self.kind, link).number("root", self.root);
        match self.reduce {
            Some(reduce) => event.text("reduce", reduce),
            None => event,
        }
    }
}
