//! Works out which coroutine will resolve a token or a value.
//!
//! The C interface never says. But the code for `async.execute` always creates the token, then the
//! values, and then launches the coroutine that resolves them as its last act, with no other call in
//! between. So each thread remembers what it has just created.
//!
//! A wrong guess lets a waiter run a task that it is not waiting for, which holds it up until that
//! task ends or awaits. With no guess, a waiter only parks and a spare thread takes its place. So a
//! doubtful guess is made only when the pool already has many threads blocked, and is heading for its
//! cap.

use std::cell::RefCell;

use super::coroutine::Coroutine;
use crate::task::node::{Node, NodeOf};
use crate::task::pool::Shared;

/// How many objects a thread remembers. Waits for older ones park.
const MEMORY: usize = 16;

/// With this many threads blocked, doubtful guesses are made too.
const CROWDED: usize = 16;

enum Created {
    Token(NodeOf<Coroutine>),
    Value(Node),
}

impl Created {
    #[inline]
    fn is_pending_token(&self) -> bool {
        matches!(self, Self::Token(token) if !token.node().is_resolved())
    }
}

struct Lineage {
    created: Vec<Created>,
    /// How many of those were there at the last launch, and so are no part of the next.
    older: usize,
}

thread_local! {
    static LINEAGE: RefCell<Lineage> = const { RefCell::new(Lineage { created: Vec::new(), older: 0 }) };
}

/// `None` while the thread's locals are being destroyed.
#[inline(always)]
fn with<T>(change: impl FnOnce(&mut Lineage) -> T) -> Option<T> {
    LINEAGE.try_with(|it| change(&mut it.borrow_mut())).ok()
}

#[inline(always)]
fn note(created: Created) {
    with(|lineage| {
        if lineage.created.len() == MEMORY {
            lineage.created.remove(0);
            lineage.older = lineage.older.saturating_sub(1);
        }
        lineage.created.push(created);
    });
}

#[inline]
pub(super) fn note_token(token: NodeOf<Coroutine>) {
    note(Created::Token(token));
}

#[inline]
pub(super) fn note_value(value: Node) {
    note(Created::Value(value));
}

/// The thread has moved on, so nothing that it created so far belongs to a later coroutine.
#[inline]
pub(super) fn forget() {
    with(|lineage| {
        lineage.created.clear();
        lineage.older = 0;
    });
}

/// Why a coroutine needs a task.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Evidence {
    /// It is being launched, as by `async.execute`.
    Launch,
    /// It started on its caller's thread, as an `async.func` does, and is suspending.
    Suspension,
}

/// The node to run a coroutine as: its token if that is known, with its values pointing to it.
#[inline]
pub(super) fn task_for(evidence: Evidence, pool: &Shared) -> NodeOf<Coroutine> {
    with(|lineage| lineage.take_task(evidence, pool)).unwrap_or_else(anonymous)
}

fn anonymous() -> NodeOf<Coroutine> {
    let [task] = Coroutine::node();
    task
}

impl Lineage {
    #[inline]
    fn take_task(&mut self, evidence: Evidence, pool: &Shared) -> NodeOf<Coroutine> {
        let usual = evidence == Evidence::Launch && self.created.len() == self.older + 1;
        match self
            .created
            .pop_if(|last| usual && matches!(last, Created::Token(_)))
        {
            Some(Created::Token(token)) => token,
            _ => self.guess_task(evidence, pool),
        }
    }

    fn guess_task(&mut self, evidence: Evidence, pool: &Shared) -> NodeOf<Coroutine> {
        let floor = if evidence == Evidence::Launch {
            self.older
        } else {
            0
        };
        let recent = &self.created[floor..];
        // The coroutine's own objects start at the last token, or are the last value alone.
        let token = recent.iter().rposition(Created::is_pending_token);
        let first = token.unwrap_or(recent.len().saturating_sub(1));
        let certain = evidence == Evidence::Launch
            && match token {
                Some(token) => !recent[..token].iter().any(Created::is_pending_token),
                None => recent.len() == 1,
            };
        self.older = floor + first;
        let mut own = self.created.drain(self.older..).peekable();
        if !certain && pool.blocked() < CROWDED {
            return anonymous();
        }
        let task = match own.next_if(|it| matches!(it, Created::Token(_))) {
            Some(Created::Token(token)) => token,
            _ => anonymous(),
        };
        for created in own {
            if let Created::Value(value) = created {
                value.set_source(task.node().clone());
            }
        }
        task
    }
}
