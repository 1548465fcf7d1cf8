//! Blocking on a node: help with the awaited work, then wait without starving anyone.

use std::cell::Cell;
use std::time::Instant;

use super::node::Node;
use super::{pool, stall, trampoline};
use crate::wait::record::{Kind, Record};
use crate::wait::{self, Wait, Waited};
use crate::{Error, ErrorKind, Result};

/// Runs `wait`, a call that blocks on something that Roundel cannot see: a channel, a lock, a file.
///
/// Inside a task, a spare worker takes this one's place meanwhile. Inside a waiter, those queued
/// behind it move to another thread. Roundel's own blocking calls do this themselves.
pub fn blocking<T>(wait: impl FnOnce() -> T) -> T {
    #[cfg(not(roundel_loom))]
    let wait = || super::relief::while_blocked(wait);
    trampoline::step_aside(|| pool::while_blocked(wait))
}

/// Makes every wait in the crate park inside [`blocking`].
#[inline]
pub(super) fn install_hook() {
    wait::install_park_hook(|sleep| blocking(sleep));
}

impl Node {
    /// Blocks until the node resolves, and returns its outcome.
    #[inline]
    pub(super) fn wait(&self, deadline: Option<Instant>) -> Result<()> {
        if !self.is_resolved() {
            self.block(deadline)?;
        }
        self.outcome()
    }

    fn block(&self, deadline: Option<Instant>) -> Result<()> {
        // A task that has started cannot be put down when a deadline passes.
        if deadline.is_none() {
            trampoline::step_aside(|| pool::help(self));
        }
        match self.is_resolved() {
            true => Ok(()),
            false => self.spin_then_park(deadline, || false),
        }
    }

    /// Also returns once `give_up` holds. Whoever makes it so must then notify the node's signal.
    #[inline(never)]
    pub(super) fn spin_then_park(
        &self,
        deadline: Option<Instant>,
        give_up: impl Fn() -> bool,
    ) -> Result<()> {
        let mut poll = || (self.is_resolved() || give_up()).then_some(());
        let has_warned = Cell::new(false);
        let look = |stall| stall::look(stall, &has_warned);
        let mut wait = Wait::new(deadline)
            .about(&|| Record::new(Kind::Cell, "a cell"))
            .suspecting(&look);
        if wait.spin(poll).is_some() {
            return Ok(());
        }
        self.state.park();
        self.body().waited_for(true);
        let mut rest = || wait.yield_then_park(&self.signal, &mut poll);
        // A worker with tasks queued behind it gives up its place now, not when it comes to park.
        let waited = match pool::is_needed() {
            true => blocking(rest),
            false => rest(),
        };
        self.body().waited_for(false);
        match waited {
            Waited::Ready(()) => Ok(()),
            _ => Err(Error::new(
                ErrorKind::Timeout,
                "the deadline passed while the cell was still pending",
            )),
        }
    }
}
