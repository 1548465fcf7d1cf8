//! The background calls of a rank whose cells are still pending.
//!
//! A group is done with a call before the result has been copied to a strided array, so closing the
//! group does not wait long enough by itself.

use std::sync::{Arc, Mutex};

use roundel::__private::prelude::*;
use roundel::task::Token;

use crate::lifecycle::Local;
use crate::lock;

pub(super) struct Backlog {
    ends: Local<Mutex<Vec<Token>>>,
    /// That of the group which this one was made from, and is closed with.
    parent: Option<Arc<Backlog>>,
}

impl Backlog {
    pub(super) fn new(parent: Option<Arc<Self>>) -> Arc<Self> {
        let ends = Local::new(Mutex::default());
        Arc::new(Self { ends, parent })
    }

    pub(super) fn add(&self, cell: &Token) {
        if cell.is_resolved() {
            return;
        }
        // The cell's own token would keep its result alive.
        let (resolver, end) = Token::pending();
        cell.watch(|_| resolver.resolve(()));
        let family = std::iter::successors(Some(self), |backlog| backlog.parent.as_deref());
        for mut ends in family.filter_map(|backlog| backlog.ends.here().map(lock)) {
            if ends.len() == ends.capacity() {
                ends.retain(|end| !end.is_resolved());
                let pending = ends.len();
                ends.reserve(pending);
            }
            ends.push(end.clone());
        }
    }

    /// Resolves when the calls so far have ended, however they do.
    pub(super) fn end(&self) -> Token {
        let ends = self.ends.here().map(|ends| lock(ends).clone());
        Token::all(&ends.unwrap_or_default())
    }
}
