//! Calls in flight, and the queue that tells Python's threads of their ends.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, Weak};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use roundel::__private::prelude::*;
use roundel::collective::{Received, Route};
use roundel::task::{AsyncCell, Token};
use roundel::{Communicator, Error, ErrorKind};

use super::operands::Operands;
use super::raise;
use crate::lifecycle::Local;
use crate::lock;
use crate::posted::Posted;
use crate::wait::{blocking, deadline_or_forever};

/// What a group's tasks share with it.
pub(super) struct Context {
    pub(super) comm: Weak<Communicator>,
    /// The number by which messages name each rank.
    pub(super) members: Vec<usize>,
    /// Follows each message, if those numbers are not torch's global ranks.
    pub(super) note: String,
    /// The collectives and sends in flight, which other ranks may be waiting for.
    owed: AtomicUsize,
    /// The end of the last collective that has copies to store. The group is done with a call
    /// before that, so later calls have to wait for it here.
    storing: Local<Mutex<Option<Token>>>,
}

impl Context {
    pub(super) fn new(comm: &Arc<Communicator>, note: String) -> Arc<Self> {
        Arc::new(Self {
            comm: Arc::downgrade(comm),
            members: comm.members(),
            note,
            owed: AtomicUsize::new(0),
            storing: Local::new(Mutex::default()),
        })
    }

    /// How a message names `rank` of the group.
    pub(super) fn name(&self, rank: usize) -> String {
        format!("rank {}", self.members.get(rank).unwrap_or(&rank))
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
    /// Each is withdrawn when the last task that has it is dropped.
    receives: Vec<Arc<Posted>>,
}

impl Task {
    /// Keeps `operands` until `token` resolves, and stores the results after a success.
    pub(super) fn new(
        context: &Arc<Context>,
        purpose: Purpose,
        token: &Token,
        mut operands: Operands,
    ) -> Self {
        let (resolver, outcome) = AsyncCell::pending();
        let debtor = (!matches!(purpose, Purpose::Receive(_))).then(|| context.clone());
        if let Some(context) = &debtor {
            context.owed.fetch_add(1, Relaxed);
        }
        outcome.token().follow(token);
        token.on_ready(move |result| {
            let result = result.map(|()| None).inspect(|_| operands.store());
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
            receives: Vec::new(),
        }
    }

    /// Starts a receive from `source` that must fill the prepared `operands` with `expected` elements.
    pub(super) fn receive(
        context: &Arc<Context>,
        comm: &Communicator,
        (source, route): (Option<usize>, Route),
        mut operands: Operands,
        expected: usize,
    ) -> Self {
        let (resolver, outcome) = AsyncCell::pending();
        let group = context.clone();
        let check = move |Received { source, count, .. }| {
            if count == expected {
                return Ok(Some(source));
            }
            let sender = group.name(source);
            let message = format!("{sender} sent {count} elements to a tensor of {expected}");
            Err(Error::new(ErrorKind::Mismatch, message).with_ranks([source]))
        };
        let receive = comm.post_receive(route, operands.outputs.region(), move |_, result| {
            let result = result
                .and_then(check)
                .map_err(Error::of_call)
                .inspect(|_| operands.store());
            drop(operands);
            resolver.complete(result);
        });
        Self {
            receives: vec![Arc::new(Posted::new(receive, outcome.token().clone()))],
            outcome,
            purpose: Purpose::Receive(source),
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
            both.follow(&token);
            token.on_ready(move |outcome| earlier.watch(|_| resolver.complete(outcome)));
            token = both;
        }
        let storing = context.storing.here().filter(|_| operands.has_to_store());
        let task = Self::new(context, Purpose::Collective(name), &token, operands);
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
        let names: Vec<_> = ranks.iter().map(|&rank| self.context.name(rank)).collect();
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
        let receives = tasks.iter().flat_map(|task| task.receives.clone());
        Ok(Self {
            receives: receives.collect(),
            ..Self::new(&last.context, last.purpose, &all, Operands::default())
        })
    }

    /// Returns the source of a receive. After a timeout or an interrupt the call goes on. Unless it
    /// `reads`, a failure is still reported if nobody else does.
    #[pyo3(signature = (timeout=None, reads=true))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>, reads: bool) -> PyResult<Option<usize>> {
        let token = self.outcome.token();
        if !token.is_resolved() {
            // A forked child has no thread that would end the call.
            self.context.storing.get(py)?;
            let deadline = deadline_or_forever(py, timeout)?;
            blocking(py, || {
                self.receives.iter().for_each(|it| it.drive(deadline));
                let _waiting: Vec<_> = self.receives.iter().filter_map(|it| it.waiting()).collect();
                _ = token.wait_until(deadline).inspect_err(Error::leave_unread);
            })?;
        }
        let outcome = self.outcome.try_get();
        let late = || Err(py.detach(|| self.late(timeout.unwrap_or(f64::INFINITY))));
        let outcome = outcome.unwrap_or_else(late);
        if let (false, Err(error)) = (reads, &outcome) {
            error.leave_unread();
        }
        (outcome.copied()).map_err(|error| raise(py, &error, &self.context.note))
    }

    /// For a caller that has a future, whose reading cannot be seen.
    fn count_as_read(&self) {
        self.outcome.token().on_ready(drop);
    }

    fn is_done(&self) -> bool {
        self.outcome.token().is_resolved()
    }

    /// Puts `key` in `queue` when the call ends.
    fn announce(&self, queue: &Finished, key: usize) {
        let sender = queue.sender.clone();
        // If the queue has gone, nobody wants to know.
        (self.outcome.token()).watch(move |_| _ = sender.send(key));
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
