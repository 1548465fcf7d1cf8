//! Waiting for many tokens as one.

use std::fmt;

use super::node::{Body, Node, NodeOf};
use super::token::Token;
use crate::wait::sync::atomic::AtomicUsize;
use crate::wait::sync::atomic::Ordering::{AcqRel, Relaxed};
use crate::{Error, ErrorKind, Result};

/// The body of a node that resolves when `size` members have been added and have all resolved.
pub(super) struct Members {
    size: usize,
    added: AtomicUsize,
    /// Members that are pending or not yet added.
    remaining: AtomicUsize,
}

impl Members {
    /// A node for `size` members, with its first `N` references.
    pub(super) fn node<const N: usize>(size: usize) -> [NodeOf<Self>; N] {
        let references = NodeOf::new(|| Self {
            size,
            added: AtomicUsize::new(0),
            remaining: AtomicUsize::new(size),
        });
        if size == 0 {
            references[0].node().finish();
        }
        references
    }

    /// Adds `member`, where `None` has already succeeded, and returns its place.
    #[inline]
    pub(super) fn add(&self, this: &Node, member: Option<&Node>) -> Result<usize> {
        let next = |added| (added < self.size).then(|| added + 1);
        let place = (self.added.fetch_update(Relaxed, Relaxed, next)).map_err(|size| {
            let message = format!("the group already has all its {size} tokens");
            Error::new(ErrorKind::InvalidState, message)
        })?;
        match member {
            Some(member) if !member.is_resolved() => member.feed(this.clone()),
            _ => _ = self.input_resolved(this, member.and_then(|member| member.error())),
        }
        Ok(place)
    }

    #[inline]
    fn count_down(&self, this: &Node, members: usize) {
        if self.remaining.fetch_sub(members, AcqRel) == members {
            this.finish();
        }
    }
}

impl Body for Members {
    fn input_resolved(&self, this: &Node, error: Option<&Error>) -> bool {
        if let Some(error) = error {
            this.record(error.clone());
        }
        self.count_down(this, 1);
        false
    }
}

/// A node that resolves when all of `inputs` have.
pub(super) fn join(inputs: &[&Node]) -> Node {
    let [joined] = Members::node(inputs.len());
    inputs
        .iter()
        .for_each(|input| input.feed(joined.node().clone()));
    joined.erase()
}

/// A fixed number of tokens, added one at a time, that are waited for as one.
///
/// It completes when all have been added and all have resolved, with the first error among them.
/// Dropping a group that is not yet full fails it with [`Abandoned`](ErrorKind::Abandoned), after
/// the members that it has.
///
/// ```
/// use roundel::task::{Group, Pool};
///
/// let pool = Pool::builder().workers(2).build()?;
/// let group = Group::new(3)?;
/// for n in 0..3 {
///     group.add(pool.spawner().spawn(move || Ok(n * n)).token())?;
/// }
/// group.token().wait()?;
/// # Ok::<(), roundel::Error>(())
/// ```
pub struct Group {
    members: NodeOf<Members>,
    token: Token,
}

impl Group {
    /// A group for `size` tokens. One for none is complete from the start; a negative size is an error.
    pub fn new(size: impl TryInto<usize> + fmt::Display + Copy) -> Result<Self> {
        let size = (size.try_into())
            .map_err(|_| Error::invalid(format!("a group cannot have {size} tokens")))?;
        let [members, token] = Members::node(size);
        let token = Token::over(token.erase());
        Ok(Self { members, token })
    }

    /// Adds `token`, resolved or not, and returns its place: 0, 1, 2 and so on.
    /// One too many is an error, and changes nothing.
    #[inline]
    pub fn add(&self, token: &Token) -> Result<usize> {
        self.members.body().add(self.members.node(), token.node())
    }

    /// The error of the first member to fail. It is there at once, while others are still pending.
    pub fn error(&self) -> Option<Error> {
        self.members.node().error().map(Error::hand_out)
    }

    /// Resolves when the group completes.
    #[inline]
    pub fn token(&self) -> &Token {
        &self.token
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let (members, node) = (self.members.body(), self.members.node());
        let (size, added) = (members.size, members.added.load(Relaxed));
        if added < size {
            let message = format!("abandoned: the group was dropped with {added} of {size} tokens");
            node.record(Error::new(ErrorKind::Abandoned, message));
            members.count_down(node, size - added);
        }
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let members = self.members.body();
        f.debug_struct("Group")
            .field("size", &members.size)
            .field("added", &members.added.load(Relaxed))
            .field("token", &self.token)
            .finish()
    }
}
