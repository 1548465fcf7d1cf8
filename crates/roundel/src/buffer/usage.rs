//! Reading a buffer.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use super::holder::Holder;
use super::storage::Storage;
use super::{Buffer, Input};
use crate::error::{Error, Result};
use crate::task::Token;
use crate::tensor::Shape;

/// A reader's hold on a buffer: until it ends, the memory is neither freed nor overwritten.
///
/// Any number may overlap, and they outlast the handle. Dropping one ends it as a success.
pub struct Usage(pub(super) Arc<Storage>, pub(super) Option<Arc<Holder>>);

impl Buffer {
    /// Starts a usage, without waiting for the data.
    pub fn usage(&self) -> Result<Usage> {
        let holder = Holder::here();
        self.with_storage(|storage| {
            storage.note_holder(&holder);
            Usage(storage.clone(), Some(holder))
        })
    }

    /// A usage for work of Roundel's own, which ends it whatever this thread goes on to do.
    #[inline]
    pub(crate) fn own_usage(&self) -> Result<Usage> {
        self.with_storage(|storage| Usage(storage.clone(), None))
    }
}

impl Usage {
    /// The buffer's shape.
    pub fn shape(&self) -> &Shape {
        &self.0.shape
    }

    /// Resolves when the data may be read, or with the writer's error.
    pub fn token(&self) -> &Token {
        self.touch();
        self.0.ready()
    }

    /// As [`token`](Self::token), but on a GPU it resolves as soon as a stream can wait for the data.
    #[inline]
    pub(crate) fn defined(&self) -> &Token {
        &self.0.defined
    }

    /// As [`wait_until`](Self::wait_until), but on a GPU only until a stream can wait for the data.
    pub(crate) fn wait_until_enqueued(&self, deadline: Instant) -> Result<()> {
        self.0.check_can_be_defined()?;
        self.defined().wait_until(deadline)
    }

    /// The data, or the writer's error. Blocks until [`token`](Self::token) has resolved.
    pub fn input(&self) -> Result<Input<'_>> {
        self.touch();
        self.0.wait()?;
        Ok(Input::new(&self.0.shape, &self.0.slots))
    }

    /// Blocks until the data may be read, or fails with the writer's error or at `deadline`.
    pub fn wait_until(&self, deadline: Instant) -> Result<()> {
        self.0.check_can_be_defined()?;
        self.token().wait_until(deadline)
    }

    /// Ends the usage with an error, which [`Buffer::release`] reports. The data stays valid.
    pub fn fail(self, error: Error) {
        self.0.record_usage_error(error);
    }

    #[inline]
    fn touch(&self) {
        self.1.iter().for_each(|holder| holder.touch());
    }
}

impl fmt::Debug for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Usage({})", self.shape())
    }
}
