//! Infeed and outfeed, of arrays and of trees of them.

mod channel;
mod layout;
mod receive;
mod send;
mod tree;

use std::collections::BTreeMap;
use std::sync::Arc;

use pyo3::exceptions::PyBaseException;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};
use roundel::feed::FeedBuilder;
use roundel::task::{Executor, Job, Spawner};
use roundel::{Device, Error, ErrorKind};

use crate::cause::Cause;
use crate::error::{OrRaise, invalid};
use crate::lifecycle::Local;
use crate::wait::deadline;
pub(crate) use channel::{Channel, Item, Patience};
pub(crate) use layout::Layout;

/// A first-in, first-out queue of arrays, or of nested tuples, lists and dicts of them.
///
/// It is the base of `Infeed` and `Outfeed`. It is bounded in bytes, and any number of threads may push
/// and pop. Iterating pops until it is closed and empty. Leaving a `with` block closes it, with the
/// exception if there is one.
#[pyclass(frozen, weakref, subclass, module = "roundel")]
pub(crate) struct Feed {
    channel: Local<Arc<Channel>>,
    /// Where the items go, for a GPU's infeed.
    gpu: Option<Py<crate::device::Device>>,
    cause: Cause,
}

/// A feed from the host to a program. `budget` bounds its bytes, and is 64 MiB by default.
#[pyclass(frozen, extends = Feed, module = "roundel")]
pub(crate) struct Infeed;

/// A feed from a program to the host. `budget` bounds its bytes, and is 64 MiB by default.
///
/// Its receiver may wait for hours without a warning.
#[pyclass(frozen, extends = Feed, module = "roundel")]
pub(crate) struct Outfeed;

/// For a feed's own device, which never has work to run.
struct NoThreads;

impl Executor for NoThreads {
    fn execute(&self, job: Job) {
        job.run();
    }
}

impl Feed {
    /// The Python object for `feed`, which must be used by nothing else. If its items go to a GPU, that is `gpu`.
    pub(crate) fn over(
        feed: roundel::Feed,
        gpu: Option<Py<crate::device::Device>>,
    ) -> PyClassInitializer<Self> {
        let (channel, cause) = (Local::new(Arc::new(Channel::new(feed))), Cause::default());
        Self {
            channel,
            gpu,
            cause,
        }
        .into()
    }

    /// The next item, or `None` at the end of the stream.
    #[inline]
    fn next<'py>(
        &self,
        py: Python<'py>,
        patience: Patience,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        match &self.gpu {
            Some(gpu) => receive::pop_buffers(gpu.bind(py), self.channel(py)?, patience),
            None => receive::pop(py, self.channel(py)?, patience),
        }
    }

    fn alone(
        py: Python<'_>,
        start: fn(&Device) -> FeedBuilder,
        budget: Option<usize>,
    ) -> PyResult<PyClassInitializer<Self>> {
        let feed = start(&Device::cpu(&Spawner::new(NoThreads)).build());
        let feed = budget.into_iter().fold(feed, FeedBuilder::budget);
        feed.build().map(|feed| Self::over(feed, None)).or_raise(py)
    }

    /// The handle that works without the GIL.
    #[inline]
    pub(crate) fn channel(&self, py: Python<'_>) -> PyResult<&Arc<Channel>> {
        self.channel.get(py)
    }
}

fn or_closed<T>(py: Python<'_>, item: Option<T>) -> PyResult<T> {
    let closed = || Error::new(ErrorKind::Closed, "the feed is closed and empty");
    item.ok_or_else(closed).or_raise(py)
}

#[pymethods]
impl Feed {
    /// Waits for room, and queues a copy of `item`. It does not wait for the data of a `Buffer`.
    #[pyo3(signature = (item, /, *, timeout=None))]
    fn push(&self, item: &Bound<'_, PyAny>, timeout: Option<f64>) -> PyResult<()> {
        let py = item.py();
        send::push(self.channel(py)?, item, deadline(py, timeout)?.into())
    }

    /// Pushes one item for each index along the first dimension of the arrays in `items`.
    ///
    /// A list is one tree of such arrays, as for `push`. It is not a list of items.
    #[pyo3(signature = (items, /, *, timeout=None))]
    fn push_stacked(&self, items: &Bound<'_, PyAny>, timeout: Option<f64>) -> PyResult<()> {
        let py = items.py();
        send::push_stacked(self.channel(py)?, items, deadline(py, timeout)?.into())
    }

    /// Waits for the next item, whose leaves are NumPy arrays. At the end it raises `ClosedError`.
    ///
    /// The leaves from a GPU's infeed are `Buffer`s, which keep their room for as long as they are in use.
    #[pyo3(signature = (*, timeout=None))]
    fn pop<'py>(&self, py: Python<'py>, timeout: Option<f64>) -> PyResult<Bound<'py, PyAny>> {
        let patience = deadline(py, timeout)?.into();
        or_closed(py, self.next(py, patience)?)
    }

    /// Waits for `count` items, and stacks them along a new first dimension.
    ///
    /// It gives fewer at the timeout, at the end of the stream, and before an item of another shape.
    /// With none to give, it raises as `pop` does.
    #[pyo3(signature = (count, *, timeout=None))]
    fn pop_stacked<'py>(
        &self,
        py: Python<'py>,
        count: isize,
        timeout: Option<f64>,
    ) -> PyResult<Bound<'py, PyAny>> {
        if count < 1 {
            return Err(invalid(format!(
                "expected a count of 1 or more, found {count}"
            )))
            .or_raise(py);
        }
        let (channel, patience) = (self.channel(py)?, deadline(py, timeout)?.into());
        or_closed(
            py,
            receive::pop_stacked(py, channel, count as usize, patience)?,
        )
    }

    /// Ends the stream. Receivers get what is queued, and then the end, or an error for `exception`.
    #[pyo3(signature = (exception=None, /))]
    fn close(&self, exception: Option<&Bound<'_, PyBaseException>>) {
        match (self.channel.here(), exception) {
            (Some(channel), Some(exception)) => {
                channel.feed().close_with(self.cause.error(exception))
            }
            (Some(channel), None) => channel.feed().close(),
            (None, _) => {}
        }
    }

    /// Whether the feed has been closed. Items may still be queued.
    #[getter]
    fn closed(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(self.channel(py)?.feed().is_closed())
    }

    /// Where the budget has gone, in bytes, and how many senders are waiting for room.
    fn stats(&self, py: Python<'_>) -> PyResult<BTreeMap<&'static str, usize>> {
        Ok(stats_dict(&self.channel(py)?.feed().stats()))
    }

    fn __iter__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __next__<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        self.next(py, Patience::Forever)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (_class, exception, _traceback, /))]
    fn __exit__(
        &self,
        _class: &Bound<'_, PyAny>,
        exception: Option<&Bound<'_, PyBaseException>>,
        _traceback: &Bound<'_, PyAny>,
    ) {
        self.close(exception);
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.cause.traverse(visit)
    }

    fn __clear__(&self) {
        self.cause.clear();
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        let class = this.get_type().name()?.to_string();
        Ok(this.get().channel.describe(&class, |channel| {
            let (feed, budget) = (channel.feed(), channel.budget);
            let state = if feed.is_closed() { "closed" } else { "open" };
            format!("{state}, {} of {budget} bytes queued", feed.stats().queued)
        }))
    }
}

#[pymethods]
impl Infeed {
    #[new]
    #[pyo3(signature = (*, budget=None))]
    fn new(py: Python<'_>, budget: Option<usize>) -> PyResult<PyClassInitializer<Self>> {
        Ok(Feed::alone(py, roundel::Feed::infeed, budget)?.add_subclass(Self))
    }
}

#[pymethods]
impl Outfeed {
    #[new]
    #[pyo3(signature = (*, budget=None))]
    fn new(py: Python<'_>, budget: Option<usize>) -> PyResult<PyClassInitializer<Self>> {
        Ok(Feed::alone(py, roundel::Feed::outfeed, budget)?.add_subclass(Self))
    }
}

pub(crate) fn stats_dict(stats: &roundel::feed::FeedStats) -> BTreeMap<&'static str, usize> {
    BTreeMap::from([
        ("budget", stats.budget),
        ("filling", stats.filling),
        ("queued", stats.queued),
        ("held", stats.held),
        ("idle", stats.idle),
        ("blocked_senders", stats.blocked_senders),
    ])
}
