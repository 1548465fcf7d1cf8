//! The one error type, cheap to clone so that it can travel to everyone who waits.

pub(crate) mod unread;

use std::any::Any;
use std::error::Error as StdError;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

/// A result whose error is, by default, Roundel's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for a program to match on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument is wrong in itself, or past a stated limit.
    InvalidArgument,
    /// The object cannot do that now: a deleted buffer, a key in use.
    InvalidState,
    /// The request is well formed, but there is no such operation: the minimum of complex numbers.
    Unsupported,
    /// Parties that must agree did not.
    Mismatch,
    /// A deadline passed.
    Timeout,
    /// A non-blocking call would have had to wait.
    WouldBlock,
    /// The caller called the operation off.
    Cancelled,
    /// The feed, table or pool has been closed.
    Closed,
    /// Whoever was to produce the result went away without doing so.
    Abandoned,
    /// A closure panicked.
    Panicked,
    /// Memory ran out, or a device's limit was reached.
    OutOfMemory,
    /// The operating system refused a request.
    System,
    /// A GPU, or its driver, reported an error.
    Device,
    /// An error of the caller's own.
    Other,
}

/// A failure: its kind, a message, the ranks at fault and its cause.
///
/// The message is complete, with the messages of its causes in it. Clones share one allocation.
///
/// ```
/// use roundel::{Error, ErrorKind};
///
/// let error = Error::new(ErrorKind::Timeout, "rank 2 is missing").with_ranks([2]).context("step 7");
/// assert_eq!(error.to_string(), "step 7: rank 2 is missing");
/// assert_eq!((error.kind(), error.ranks()), (ErrorKind::Timeout, &[2][..]));
/// ```
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    ranks: Vec<usize>,
    cause: Option<Arc<dyn StdError + Send + Sync>>,
    /// The failure that this is a [consequence](Error::consequence) of.
    origin: Option<Error>,
    /// If it is the failure of background work.
    watch: Option<unread::Watch>,
    /// Nobody need read it.
    is_excused: bool,
}

impl Error {
    /// An error with no cause and no rank at fault.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Details {
            kind,
            message: message.into(),
            ranks: Vec::new(),
            cause: None,
            origin: None,
            watch: None,
            is_excused: false,
        }))
    }

    /// Wraps a message or an error of your own, as [`ErrorKind::Other`].
    pub fn other(cause: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        Self::caused_by(ErrorKind::Other, cause.into().into())
    }

    fn caused_by(kind: ErrorKind, cause: Arc<dyn StdError + Send + Sync>) -> Self {
        let mut error = Self::new(kind, cause.to_string());
        Arc::make_mut(&mut error.0).cause = Some(cause);
        error
    }

    #[cold]
    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    /// The error for `what` having panicked with `payload`.
    #[cold]
    pub(crate) fn panicked(what: &str, payload: Box<dyn Any + Send>) -> Self {
        let text = (payload.downcast_ref::<&str>().copied())
            .or_else(|| payload.downcast_ref::<String>().map(String::as_str))
            .unwrap_or("no message");
        let error = Self::new(ErrorKind::Panicked, format!("{what} panicked: {text}"));
        discard(payload);
        error
    }

    /// Names the ranks at fault.
    #[must_use]
    pub fn with_ranks(mut self, ranks: impl IntoIterator<Item = usize>) -> Self {
        let mut ranks: Vec<usize> = ranks.into_iter().collect();
        ranks.sort_unstable();
        ranks.dedup();
        Arc::make_mut(&mut self.0).ranks = ranks;
        self
    }

    /// Puts `context` in front of the message. The kind and the ranks stay, and
    /// [`source`](StdError::source) gives the error that began it all.
    #[must_use]
    pub fn context(self, context: impl fmt::Display) -> Self {
        Self(Arc::new(Details {
            kind: self.0.kind,
            message: format!("{context}: {self}"),
            ranks: self.0.ranks.clone(),
            origin: self.0.origin.clone(),
            watch: self.0.watch.clone(),
            is_excused: self.0.is_excused,
            cause: Some(self.0.cause.clone().unwrap_or_else(|| Arc::new(self))),
        }))
    }

    /// As [`Self::context`], but in place of all that was added since the first such call, so that a
    /// message does not grow as a failure spreads down a long chain.
    pub(crate) fn consequence(self, context: impl fmt::Display) -> Self {
        let origin = self.0.origin.clone().unwrap_or_else(|| self.clone());
        let mut error = origin.clone().context(context);
        let details = Arc::make_mut(&mut error.0);
        details.ranks.clone_from(&self.0.ranks);
        details.watch.clone_from(&self.0.watch);
        details.origin = Some(origin);
        error
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The ranks that were missing, failed or disagreed, in ascending order.
    pub fn ranks(&self) -> &[usize] {
        &self.0.ranks
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.0.cause.as_deref().map(|cause| cause as _)
    }
}

impl From<std::io::Error> for Error {
    fn from(cause: std::io::Error) -> Self {
        Self::caused_by(ErrorKind::System, Arc::new(cause))
    }
}

/// An [`Error`] together with the value that the failed call had taken, so that nothing is lost.
///
/// `?` turns it into a plain [`Error`], dropping the value.
#[non_exhaustive]
pub struct Returned<T> {
    /// Why the call failed.
    pub error: Error,
    /// What the caller had passed in.
    pub value: T,
}

impl<T> Returned<T> {
    pub(crate) fn new(error: Error, value: T) -> Self {
        Self { error, value }
    }
}

impl<T> fmt::Display for Returned<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<T> fmt::Debug for Returned<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<T> StdError for Returned<T> {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.error.source()
    }
}

impl<T> From<Returned<T>> for Error {
    fn from(returned: Returned<T>) -> Self {
        returned.error
    }
}

/// Runs the caller's closure, called `what` in messages, and turns a panic into an error.
#[inline]
pub(crate) fn catch<T>(what: &str, run: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(run))
        .unwrap_or_else(|payload| Err(Error::panicked(what, payload)))
}

/// Runs the caller's callback or destructor where there is nobody to give an error to. The panic
/// hook has already reported a panic, which goes no further.
#[inline]
pub(crate) fn contain(run: impl FnOnce()) {
    catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(discard);
}

/// Drops a panic's payload, whose destructor may panic too.
#[cold]
fn discard(payload: Box<dyn Any + Send>) {
    std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(payload))));
}

/// Names ascending `ranks` for a message: "rank 3", or "ranks 0, 2, 5-9".
pub(crate) fn name_ranks(ranks: &[usize]) -> String {
    let runs: Vec<String> = ranks
        .chunk_by(|a, b| a.checked_add(1) == Some(*b))
        .flat_map(|run| match run {
            [first, _, .., last] => vec![format!("{first}-{last}")],
            short => short.iter().map(usize::to_string).collect(),
        })
        .collect();
    match ranks.len() {
        0 => "no rank".to_owned(),
        1 => format!("rank {}", runs[0]),
        _ => format!("ranks {}", runs.join(", ")),
    }
}

#[cfg(all(test, not(roundel_loom)))]
mod tests {
    use super::*;

    #[test]
    fn runs_of_ranks_are_shortened() {
        assert_eq!(name_ranks(&[3]), "rank 3");
        assert_eq!(name_ranks(&[0, 1, 3, 5, 6, 7]), "ranks 0, 1, 3, 5-7");
    }

    #[test]
    fn context_keeps_the_first_cause() {
        let error = Error::from(std::io::Error::other("disk"))
            .context("a")
            .context("b");
        assert_eq!(error.to_string(), "b: a: disk");
        assert!(error.source().unwrap().is::<std::io::Error>());
    }

    #[test]
    fn a_panic_becomes_an_error_with_its_message() {
        let error = catch::<()>("the step", || panic!("bad {}", 7)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Panicked);
        assert_eq!(error.to_string(), "the step panicked: bad 7");
    }
}
