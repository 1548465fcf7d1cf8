//! When a background call warns, fails, and goes on the record.

use std::time::{Duration, Instant};

use crate::WaitPolicy;
use crate::wait::record::{self, Entry, Kind, Record};

/// Each has how long the call has waited.
pub(crate) enum Due {
    Warning(Duration),
    Deadline(Duration),
}

pub(crate) struct Clock {
    /// The caller's deadline, or the caller's limit, which replace that of the policy.
    pub(crate) own_deadline: Option<Instant>,
    own_limit: Option<Duration>,
    /// When it was first looked at.
    first_seen: Option<Instant>,
    /// From when the policy's limits count, if they do.
    pub(crate) since: Option<Instant>,
    deadline: Option<Instant>,
    warn_at: Option<Instant>,
    /// The state in which it was last seen waiting, and when that goes on the record.
    record_at: Option<(u64, Instant)>,
    entry: Option<Entry>,
}

impl Clock {
    pub(crate) fn new(own_deadline: Option<Instant>, own_limit: Option<Duration>) -> Self {
        Self {
            own_deadline,
            own_limit,
            first_seen: None,
            since: None,
            deadline: own_deadline,
            warn_at: None,
            record_at: None,
            entry: None,
        }
    }

    /// Has the policy's limits count from `now`, unless they already count.
    pub(crate) fn start(&mut self, now: Instant, policy: &WaitPolicy) {
        if self.since.is_none() {
            let own =
                (self.own_deadline).or(self.own_limit.and_then(|limit| now.checked_add(limit)));
            (self.deadline, self.warn_at) = policy.alarms(now, own);
            self.since = Some(now);
        }
    }

    pub(crate) fn stop(&mut self) {
        (self.since, self.deadline, self.warn_at) = (None, self.own_deadline, None);
    }

    /// A warning is due once.
    pub(crate) fn check(&mut self, now: Instant) -> Option<Due> {
        let first_seen = *self.first_seen.get_or_insert(now);
        let waited = now.saturating_duration_since(self.since.unwrap_or(first_seen));
        match self.warn_at.take_if(|at| *at <= now) {
            Some(_) => Some(Due::Warning(waited)),
            None => self
                .deadline
                .filter(|&at| at <= now)
                .map(|_| Due::Deadline(waited)),
        }
    }

    /// When it next needs a look.
    pub(crate) fn next(&self) -> Option<Instant> {
        let record_at = self
            .record_at
            .filter(|_| self.entry.is_none())
            .map(|it| it.1);
        self.warn_at
            .or(self.deadline)
            .into_iter()
            .chain(record_at)
            .min()
    }

    /// Puts the call on the record once it has been waiting in one `state` for long enough. No thread may
    /// be parked for it, so whoever keeps its time does this.
    pub(crate) fn record(
        &mut self,
        now: Instant,
        state: u64,
        thread: u32,
        describe: impl FnOnce() -> Record,
    ) {
        if self.record_at.take_if(|(last, _)| *last != state).is_some() {
            self.entry = None;
        }
        let (_, due) = self.record_at.get_or_insert((state, now + record::DELAY));
        if *due <= now && self.entry.is_none() {
            let record = Record {
                background: true,
                thread,
                ..describe()
            };
            let lasted = now.saturating_duration_since(self.first_seen.unwrap_or(now));
            self.entry = (record.kind != Kind::Cell)
                .then(|| Entry::new(record, lasted))
                .flatten();
            // If that came to nothing, there is no hurry to try again.
            *due = now + Duration::from_secs(1);
        }
    }

    /// Has the next look write the record again, if it has been written.
    pub(crate) fn renew_record(&mut self) {
        if let (Some(_), Some((_, due))) = (self.entry.take(), &mut self.record_at) {
            *due = Instant::now() - record::DELAY;
        }
    }

    #[inline]
    pub(crate) fn forget_record(&mut self) {
        (self.entry, self.record_at) = (None, None);
    }
}
