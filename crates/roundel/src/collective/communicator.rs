//! The handle of one rank: how it is made and ended, and its blocking calls.

use std::fmt;
use std::sync::Arc;

use super::engine::Engine;
use super::family::Family;
use super::mail::{Received, Route, Transfer};
use super::op::Op;
use super::presence::Origin;
use super::span::{Operands, Span};
use super::transport::threads;
use crate::tensor::{Element, Reduce};
use crate::{Error, ErrorKind, Result, WaitPolicy};

/// One rank of a group.
///
/// Every rank must issue the same collectives in the same order, in any mix of the blocking,
/// asynchronous and buffer forms. Several threads may share a rank, and their calls take effect in
/// the order in which they are issued.
///
/// Dropping it leaves the group, once the asynchronous calls that it has issued are done. Ranks that
/// then wait for it fail at once.
pub struct Communicator {
    pub(super) engine: Arc<Engine>,
    pub(super) family: Arc<Family>,
}

/// Options for a new group. Sub-groups inherit them.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CommunicatorBuilder {
    pub(super) policy: WaitPolicy,
    pub(super) staging_limit: Option<usize>,
    pub(super) host_label: u64,
}

impl CommunicatorBuilder {
    /// Sets when a wait for other ranks warns, and when it fails.
    pub fn wait_policy(self, policy: WaitPolicy) -> Self {
        Self { policy, ..self }
    }

    /// Has inputs of up to `bytes` copied through the group's staging area. Larger ones are used in
    /// place, which saves the copy and costs one more meeting of the ranks. Results are the same.
    /// The default depends on whether each rank has a core.
    pub(crate) fn staging_limit(mut self, bytes: usize) -> Self {
        self.staging_limit = Some(bytes);
        self
    }

    /// Has [`join_hosts`](Self::join_hosts) treat ranks with different labels as if they were on
    /// different hosts. This is for trying a program, or an engine, on one machine.
    pub(crate) fn host_label(mut self, label: u64) -> Self {
        self.host_label = label;
        self
    }

    /// Makes a group for `size` threads of this process, and returns its ranks in order.
    pub fn threads(&self, size: usize) -> Result<Vec<Communicator>> {
        let most = Communicator::MAX_THREADS;
        if !(1..=most).contains(&size) {
            return Err(Error::invalid(format!(
                "expected 1 to {most} ranks, found {size}"
            )));
        }
        let engines = threads::connect(size, &self.policy, self.staging_limit)?;
        let origin = Origin::new_threads();
        let founder = |engine| Communicator::new(engine, None, origin);
        Ok(engines.into_iter().map(founder).collect())
    }
}

impl Communicator {
    /// The most ranks that a group of threads can have.
    pub const MAX_THREADS: usize = 4096;

    pub(super) fn new(
        engine: Arc<Engine>,
        parent: Option<&Arc<Family>>,
        origin: Origin<'_>,
    ) -> Self {
        engine.link.appear(origin);
        let family = Family::new(&engine, parent);
        Self { engine, family }
    }

    /// Starts on a group with options.
    pub fn builder() -> CommunicatorBuilder {
        CommunicatorBuilder::default()
    }

    /// Makes a group for `size` threads of this process, and returns its ranks in order.
    pub fn threads(size: usize) -> Result<Vec<Self>> {
        Self::builder().threads(size)
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.engine.link.seat.rank
    }

    /// The number of ranks in the group.
    pub fn size(&self) -> usize {
        self.engine.link.seat.size
    }

    /// The number of hosts that the group's ranks are on.
    pub fn host_count(&self) -> usize {
        (self.engine.link.hosts.as_ref()).map_or(1, |hosts| hosts.roster.hosts())
    }

    /// The host that `rank` is on, or `None` if the group has no such rank. Hosts are numbered from
    /// 0, in the order of their first ranks.
    pub fn host_of(&self, rank: usize) -> Option<usize> {
        (rank < self.size()).then(|| self.host_of_member(rank))
    }

    pub(super) fn host_of_member(&self, rank: usize) -> usize {
        (self.engine.link.hosts.as_ref()).map_or(0, |hosts| hosts.roster.host_of(rank))
    }

    pub(super) fn policy(&self) -> &WaitPolicy {
        &self.engine.link.policy
    }

    /// Runs any collective from `input` to `output`.
    #[inline]
    pub fn run<T: Element>(&self, op: &Op, input: &[T], output: &mut [T]) -> Result<()> {
        // SAFETY: both are borrowed until this returns.
        unsafe { self.engine.run(op, Operands::apart(input, output)) }
    }

    /// Runs an all-reduce, a reduce or a broadcast with `data` as both its input and its output.
    #[inline]
    pub fn run_in_place<T: Element>(&self, op: &Op, data: &mut [T]) -> Result<()> {
        let operands = Operands::in_place(Span::of_mut(data), T::DTYPE);
        // SAFETY: the data is borrowed until this returns.
        unsafe { self.engine.run(op, operands) }
    }

    /// Waits until every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.run::<u8>(&Op::barrier(), &[], &mut [])
    }

    /// Replaces `data` on every rank with the element-wise reduction of all ranks' data.
    #[inline]
    pub fn all_reduce<T: Element>(&self, data: &mut [T], reduce: Reduce) -> Result<()> {
        self.run_in_place(&Op::all_reduce(reduce), data)
    }

    /// Replaces `data` on every rank with that of `root`.
    pub fn broadcast<T: Element>(&self, data: &mut [T], root: usize) -> Result<()> {
        self.run_in_place(&Op::broadcast(root), data)
    }

    /// Runs [`Op::all_gather`].
    pub fn all_gather<T: Element>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        self.run(&Op::all_gather(), input, output)
    }

    /// Runs [`Op::reduce_scatter`].
    pub fn reduce_scatter<T: Element>(
        &self,
        input: &[T],
        output: &mut [T],
        reduce: Reduce,
    ) -> Result<()> {
        self.run(&Op::reduce_scatter(reduce), input, output)
    }

    /// Runs [`Op::all_to_all`].
    pub fn all_to_all<T: Element>(&self, input: &[T], output: &mut [T]) -> Result<()> {
        self.run(&Op::all_to_all(), input, output)
    }

    /// Sends `data`. A message of up to 8 KiB is copied at once; a longer one may wait for its receive.
    pub fn send<T: Element>(&self, to: impl Into<Route>, data: &[T]) -> Result<()> {
        let (transfer, operands) = (Transfer::send(to.into()), Operands::apart(data, &mut []));
        // SAFETY: the data is borrowed until this returns.
        unsafe { self.engine.transfer(transfer, operands) }.map(drop)
    }

    /// Receives the oldest matching message into the start of `data`.
    ///
    /// A message that is too long, or of another type, is an error and is discarded.
    pub fn receive<T: Element>(&self, from: impl Into<Route>, data: &mut [T]) -> Result<Received> {
        let (transfer, operands) = (Transfer::receive(from.into()), Operands::apart(&[], data));
        // SAFETY: the data is borrowed until this returns.
        unsafe { self.engine.transfer(transfer, operands) }
    }

    /// Ends the group, and the sub-groups that this rank has split from it. On every rank, calls
    /// that are waiting and all later ones fail with `cause`, unless the group had ended before.
    pub fn abort(&self, cause: Error) {
        for engine in self.family.engines() {
            let rank = engine.link.seat.rank;
            let cause = cause.clone().context(format_args!("rank {rank} aborted"));
            engine.fail(cause.with_ranks([rank]));
        }
    }

    /// Leaves the group and the sub-groups split from it, once the calls already issued are done.
    /// Ranks that then wait for this one get `cause`, unless it had left before.
    ///
    /// [`ErrorKind::Abandoned`] marks an orderly end, which a receive from any rank outlasts.
    pub(crate) fn leave(&self, cause: Error) {
        for engine in self.family.engines() {
            engine.leave(&cause);
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.engine.leave(&match std::thread::panicking() {
            true => Error::new(ErrorKind::Panicked, "its thread panicked"),
            false => Error::new(ErrorKind::Abandoned, "its communicator was dropped"),
        });
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicator")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .field("ended", &self.engine.link.check_open().err())
            .finish()
    }
}
