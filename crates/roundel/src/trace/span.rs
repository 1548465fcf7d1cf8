//! Stretches of time. The beginning is an event of its own, so that a span that never ends is seen.

use std::fmt::Display;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::{Event, Recorder, switch};
use crate::Result;

/// Where an event is drawn.
#[derive(Clone, Copy)]
pub(super) enum Track {
    Thread,
    Background(usize),
    Counters(usize),
}

/// Ends when it is dropped. While tracing is off it is nothing, and calls none of its closures.
#[must_use]
pub(crate) struct Span(Option<Box<Open>>);

struct Open {
    recorder: &'static Recorder,
    track: Track,
    /// With the arguments that have been learnt since the beginning.
    end: Event,
    /// The span around it that names its track, and ends just after it.
    label: Span,
}

impl Span {
    pub(crate) const NONE: Self = Self(None);

    #[cold]
    #[inline(never)]
    pub(super) fn on_this_thread(describe: impl FnOnce() -> Event) -> Self {
        switch::recorder().map_or(Self::NONE, |it| {
            Self::begin(it, Track::Thread, describe(), Time::now())
        })
    }

    /// The format has no named tracks. Perfetto groups such spans by the name of the outermost, so
    /// this one goes inside another that has the track's name.
    #[cold]
    #[inline(never)]
    pub(super) fn on_its_own(name: &dyn Display, describe: impl FnOnce() -> Event) -> Self {
        static BEGUN: AtomicUsize = AtomicUsize::new(0);
        let Some(recorder) = switch::recorder() else {
            return Self::NONE;
        };
        // The address tells apart two copies of this crate in one process.
        let id = (&raw const BEGUN).addr().rotate_left(24) ^ BEGUN.fetch_add(1, Relaxed);
        let begin = |event| Self::begin(recorder, Track::Background(id), event, Time::now());
        let event = describe();
        let label = begin(Event::new(event.category, name));
        let mut span = begin(event);
        if let Some(open) = &mut span.0 {
            open.label = label;
        }
        span
    }

    fn begin(recorder: &'static Recorder, track: Track, event: Event, time: Time) -> Self {
        let phase = match track {
            Track::Thread => 'B',
            _ => 'b',
        };
        recorder.record_at(time, phase, track, &event);
        Self(Some(Box::new(Open {
            recorder,
            track,
            end: event.without_arguments(),
            label: Self::NONE,
        })))
    }

    /// Begins a span inside this one, which must end first.
    #[inline(always)]
    pub(crate) fn inner(&self, name: &'static str) -> Self {
        (self.0.as_ref()).map_or(Self::NONE, |open| open.part(&name, None))
    }

    /// Adds arguments.
    #[inline]
    pub(crate) fn note(&mut self, add: impl FnOnce(Event) -> Event) {
        if let Some(mut open) = self.0.take() {
            open.end = add(open.end);
            self.0 = Some(open);
        }
    }

    /// Adds the error, if there is one.
    #[inline]
    pub(crate) fn note_outcome<T>(&mut self, outcome: &Result<T>) {
        if let Err(error) = outcome {
            self.note(|end| end.text("error", error));
        }
    }
}

#[cfg(not(roundel_loom))]
impl Span {
    /// As [`Self::inner`], as of `time`.
    pub(crate) fn part(&self, name: impl Display, time: Time) -> Self {
        (self.0.as_ref()).map_or(Self::NONE, |open| open.part(&name, Some(time)))
    }

    /// Ends it as of `time`, which is later than any other event of its track.
    pub(crate) fn end_at(mut self, time: Time) {
        if let Some(open) = self.0.take() {
            open.end_at(time);
        }
    }
}

/// Nanoseconds on the clock that all the processes of a host share.
#[derive(Clone, Copy)]
pub(crate) struct Time(pub(super) u64);

impl Time {
    pub(crate) fn now() -> Self {
        Self(crate::wait::record::now().as_nanos() as u64)
    }

    #[cfg(not(roundel_loom))]
    pub(crate) fn nanoseconds_since(self, earlier: Self) -> usize {
        usize::try_from(self.0.saturating_sub(earlier.0)).unwrap_or(usize::MAX)
    }
}

impl Open {
    /// A forked child has copies of its parent's spans.
    fn is_ours(&self) -> bool {
        switch::started().is_some_and(|recorder| std::ptr::eq(recorder, self.recorder))
    }

    #[cold]
    #[inline(never)]
    fn part(&self, name: &dyn Display, time: Option<Time>) -> Span {
        if !self.is_ours() {
            return Span::NONE;
        }
        let event = Event::new(self.end.category, name);
        Span::begin(
            self.recorder,
            self.track,
            event,
            time.unwrap_or_else(Time::now),
        )
    }

    fn end_at(&self, time: Time) {
        let phase = match self.track {
            Track::Thread => 'E',
            _ => 'e',
        };
        if self.is_ours() {
            self.recorder.record_at(time, phase, self.track, &self.end);
        }
    }

    #[cold]
    #[inline(never)]
    #[expect(clippy::boxed_local, reason = "it keeps the freeing out of line too")]
    fn end_now(self: Box<Self>) {
        self.end_at(Time::now());
    }
}

impl Drop for Span {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(open) = self.0.take() {
            open.end_now();
        }
    }
}
