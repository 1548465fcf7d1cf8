//! Calls in flight, and the queue that tells Python's threads of their ends.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use roundel::__private::prelude::*;
use roundel::task::{AsyncCell, Token};
use roundel::{Communicator, Error, ErrorKind, Result};

use super::operands::Operands;
use super::raise;
use crate::lifecycle::Local;
use crate::lock;
use crate::wait::{blocking, deadline_or_forever};

/// How long a waiter drives its own call. Waking the progress thread is a small share of any more.
const BEFORE_SLEEPING: Duration = Duration::from_micros(200);

/// What a group's tasks share with it.
pub(super) struct Context {
    pub(super) comm: Weak<Communicator>,
    /// Follows each message, to say how the group numbers its ranks.
    pub(super) note: String,
    /// The collectives and sends in flight, which other ranks may be waiting for.
    owed: AtomicUsize,
    /// The end of the last collective that has copies to store. The group is done with a call
    /// before that, so later calls have to wait for it here.
    storing: Local<Mutex<Option<Token>>>,
}

impl Context {
    pub(super) fn new(comm: &Arc<Communicator>, note: String) -> Arc<Self> {
        let (comm, owed) = (Arc::downgrade(comm), AtomicUsize::new(0));
        let storing = Local::new(Mutex::default());
        Arc::new(Self {
            comm,
            note,
            owed,
            storing,
        })
    }

    /// What a collective that is issued next must not end before.
    pub(super) fn unstored(&self) -> Option<Token> {
        let mut storing = lock(self.storing.here()?);
        storing.take_if(|end| end.is_resolved());
        storing.clone()
    }

    pub(super) fn owes_nothing(&self) -> bool {
        self.owed.load(Acquire) == 0
    }
}

#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Collective(&'static str),
    Send(usize),
    Receive(Option<usize>),
}

/// A call in flight.
#[pyclass(frozen, module = "roundel._native", name = "TorchTask")]
pub(super) struct Task {
    /// Resolves once the tensors hold the results. For a receive, to the rank that sent.
    outcome: AsyncCell<Option<usize>>,
    purpose: Purpose,
    context: Arc<Context>,
}

impl Task {
    /// Keeps `operands` until `token` resolves, and stores the results if `check` then passes.
    pub(super) fn new(
        context: &Arc<Context>,
        purpose: Purpose,
        token: &Token,
        mut operands: Operands,
        check: impl FnOnce() -> Result<Option<usize>> + Send + 'static,
    ) -> Self {
        let (resolver, outcome) = AsyncCell::pending();
        let debtor = (!matches!(purpose, Purpose::Receive(_))).then(|| context.clone());
        if let Some(context) = &debtor {
            context.owed.fetch_add(1, Relaxed);
        }
        token.on_ready(move |result| {
            let result = result.and_then(|()| check()).inspect(|_| operands.store());
            drop(operands);
            if let Some(context) = debtor {
                context.owed.fetch_sub(1, Release);
            }
            resolver.complete(result);
        });
        Self {
            outcome,
            purpose,
            context: context.clone(),
        }
    }

    /// The task of a collective, which ends after `earlier` however that does.
    pub(super) fn in_order(
        context: &Arc<Context>,
        name: &'static str,
        mut token: Token,
        operands: Operands,
        earlier: Option<Token>,
    ) -> Self {
        if let Some(earlier) = earlier {
            let (resolver, both) = Token::pending();
            token.on_ready(move |outcome| earlier.on_ready(|_| resolver.complete(outcome)));
            token = both;
        }
        let storing = context.storing.here().filter(|_| operands.has_to_store());
        let task = Self::new(context, Purpose::Collective(name), &token, operands, || {
            Ok(None)
        });
        if let Some(storing) = storing {
            *lock(storing) = Some(task.outcome.token().clone());
        }
        task
    }

    fn late(&self, seconds: f64) -> Error {
        let comm = self.context.comm.upgrade();
        let (call, ranks) = match self.purpose {
            Purpose::Collective(name) => (name, comm.map(|it| it.missing_ranks())),
            Purpose::Send(to) => ("send", Some(vec![to])),
            Purpose::Receive(from) => ("receive", from.map(|from| vec![from])),
        };
        let ranks = ranks.unwrap_or_default();
        let names: Vec<_> = ranks.iter().map(|rank| format!("rank {rank}")).collect();
        let whom = match &names[..] {
            [] => "the other ranks".to_owned(),
            names => names.join(", "),
        };
        let message = format!("timed out after {seconds} s: {call} is still waiting for {whom}");
        Error::new(ErrorKind::Timeout, message).with_ranks(ranks)
    }
}

#[pymethods]
impl Task {
    /// Ends when all of `tasks` have, which are of one group.
    #[staticmethod]
    fn of_all(tasks: Vec<PyRef<'_, Self>>) -> PyResult<Self> {
        let last = (tasks.last()).ok_or_else(|| PyValueError::new_err("expected a task"))?;
        let all = Token::all(tasks.iter().map(|task| task.outcome.token()));
        Ok(Self::new(
            &last.context,
            last.purpose,
            &all,
            Operands::default(),
            || Ok(None),
        ))
    }

    /// Returns the source of a receive. After a timeout or an interrupt the call goes on.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<usize>> {
        let token = self.outcome.token();
        if !token.is_resolved() {
            // A forked child has no thread that would end the call.
            self.context.storing.get(py)?;
            let (deadline, comm) = (
                deadline_or_forever(py, timeout)?,
                self.context.comm.upgrade(),
            );
            blocking(py, || {
                comm.inspect(|comm| comm.hasten(token, BEFORE_SLEEPING));
                token.wait_until(deadline).is_ok()
            })?;
        }
        let outcome = self.outcome.try_get();
        let late = || Err(py.detach(|| self.late(timeout.unwrap_or(f64::INFINITY))));
        let outcome = outcome.unwrap_or_else(late);
        (outcome.copied()).map_err(|error| raise(py, &error, &self.context.note))
    }

    fn is_done(&self) -> bool {
        self.outcome.token().is_resolved()
    }

    /// Puts `key` in `queue` when the call ends.
    fn announce(&self, queue: &Finished, key: usize) {
        let sender = queue.sender.clone();
        // If the queue has gone, nobody wants to know.
        (self.outcome.token()).on_ready(move |_| _ = sender.send(key));
    }
}

/// A queue of numbers that can be added to without the GIL.
#[pyclass(frozen, module = "roundel._native", name = "TorchQueue")]
pub(super) struct Finished {
    sender: Sender<usize>,
    receiver: Mutex<Receiver<usize>>,
}

#[pymethods]
impl Finished {
    #[new]
    fn new() -> Self {
        let (sender, receiver) = channel();
        let receiver = Mutex::new(receiver);
        Self { sender, receiver }
    }

    fn put(&self, key: usize) {
        _ = self.sender.send(key);
    }

    /// Waits for a number. It cannot be interrupted, so it is not for the main thread.
    fn get(&self, py: Python<'_>) -> Option<usize> {
        py.detach(|| lock(&self.receiver).recv().ok())
    }
}
