//! What the runtime needs to end a run well in every process.

use std::time::Instant;

use super::Communicator;
use crate::wait::Wait;
use crate::{Error, ErrorKind};

impl Communicator {
    /// Leaves the group and the sub-groups split from it, and waits for the calls already issued.
    /// Ranks that then wait for this one fail at once with [`ErrorKind::Abandoned`]. Its own later
    /// calls fail with [`ErrorKind::Closed`], unless the group has ended.
    pub fn close(&self) {
        if self.engine.link.home.is_elsewhere() {
            return;
        }
        self.leave(Error::new(
            ErrorKind::Abandoned,
            "its communicator was closed",
        ));
        self.drain();
    }

    /// Ends this group alone, with `cause` as it is, unless it has ended.
    pub(crate) fn fail(&self, cause: Error) {
        self.engine.fail(cause);
    }

    /// Sleeps until the group ends, and returns why, or until this rank leaves it or `deadline` passes.
    pub(crate) fn watch(&self, deadline: Option<Instant>) -> Option<Error> {
        let link = &self.engine.link;
        Wait::new(deadline).until(&link.words().signal, || link.check_open().err());
        link.failure()
    }

    /// After [`leave`](Self::leave), waits until the calls issued on the group and its sub-groups
    /// have ended. The process can then exit without failing them on other ranks.
    pub(crate) fn drain(&self) {
        for engine in self.family.engines() {
            engine.drain();
        }
    }
}
