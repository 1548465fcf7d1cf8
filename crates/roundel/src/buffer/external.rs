//! References that pin a buffer's memory for code that the runtime cannot schedule.

use std::fmt;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;

use super::{Buffer, Input, Usage, access};
use crate::error::Result;
use crate::task::Token;
use crate::tensor::Element;

/// Keeps a buffer's memory at a fixed address, even after the buffer is deleted.
///
/// A [`Usage`] makes a donation wait. Nobody can tell when an external reference will end, so while
/// one lives, donation and release are refused instead.
#[derive(Debug)]
pub struct ExternalRef(pub(super) Usage);

impl Buffer {
    /// Pins the memory, without waiting for the data.
    #[inline]
    pub fn external_ref(&self) -> Result<ExternalRef> {
        self.with_storage(|storage| {
            storage.pins.fetch_add(1, Relaxed);
            ExternalRef(Usage(storage.clone(), None))
        })
    }
}

impl Usage {
    /// Pins the memory, for a reader that turns out not to know when it will end.
    ///
    /// A donation or a release that is already waiting for this usage fails.
    pub(crate) fn pin(&self) -> ExternalRef {
        self.0.pin_late();
        ExternalRef(Usage(self.0.clone(), None))
    }
}

impl ExternalRef {
    /// Resolves when the data may be read, or with the writer's error.
    pub fn token(&self) -> &Token {
        self.0.token()
    }

    /// The data, or the writer's error. Blocks until [`token`](Self::token) has resolved.
    pub fn input(&self) -> Result<Input<'_>> {
        self.0.input()
    }
}

impl Drop for ExternalRef {
    #[inline]
    fn drop(&mut self) {
        self.0.0.pins.fetch_sub(1, Relaxed);
    }
}

/// The elements of an array, read in place. It is an [`ExternalRef`] that dereferences to a slice.
pub struct View<T> {
    elements: NonNull<[T]>,
    _pin: ExternalRef,
}

// SAFETY: a view is a shared slice, together with the thread-safe reference that keeps it valid.
unsafe impl<T: Sync> Send for View<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Sync> Sync for View<T> {}

impl<T: Element> View<T> {
    /// Blocks until leaf `index`, which must exist, is defined.
    #[inline]
    pub(super) fn new(buffer: &Buffer, index: usize) -> Result<Self> {
        let array = &buffer.shape().leaves()[index];
        access::check_in_place(array, T::DTYPE)?;
        let pin = buffer.external_ref()?;
        let stored = pin.0.0.wait_for_leaf(index)?;
        let elements = bytemuck::cast_slice(&stored[..access::real_bytes(array, stored)?]);
        Ok(Self {
            elements: NonNull::from(elements),
            _pin: pin,
        })
    }
}

impl<T> Deref for View<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the slice was borrowed from the storage, which does not move, and which neither frees
        // nor writes a defined leaf until its last holder has let go. The pin is one.
        unsafe { self.elements.as_ref() }
    }
}

impl<T> AsRef<[T]> for View<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: fmt::Debug> fmt::Debug for View<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}
