//! The loom switch: code that takes its primitives from here is model-checked exactly as it ships.

use std::sync::PoisonError;

#[cfg(roundel_loom)]
use loom::sync as chosen;
#[cfg(roundel_loom)]
pub(crate) use loom::{cell::UnsafeCell, thread};
#[cfg(not(roundel_loom))]
use std::sync as chosen;
#[cfg(not(roundel_loom))]
pub(crate) use std::thread;

pub(crate) use chosen::{MutexGuard, atomic};

/// A mutex without poisoning. No code of the user's runs under our locks, so a panic cannot leave
/// their data half changed.
#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(chosen::Mutex<T>);

impl<T> Mutex<T> {
    #[inline]
    pub(crate) fn new(value: T) -> Self {
        Self(chosen::Mutex::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub(crate) fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

/// An `UnsafeCell` with loom's interface, in which each access is a closure.
#[cfg(not(roundel_loom))]
#[derive(Debug, Default)]
#[repr(transparent)]
pub(crate) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

#[cfg(not(roundel_loom))]
impl<T> UnsafeCell<T> {
    #[inline]
    pub(crate) fn new(value: T) -> Self {
        Self(std::cell::UnsafeCell::new(value))
    }

    #[inline]
    pub(crate) fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
        read(self.0.get())
    }

    #[inline]
    pub(crate) fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
        write(self.0.get())
    }
}

/// A value whose every access loom checks against the others.
#[cfg(all(test, roundel_loom))]
#[derive(Default)]
pub(crate) struct Checked(UnsafeCell<u32>);

// SAFETY: loom fails the model on any access that races.
#[cfg(all(test, roundel_loom))]
unsafe impl Sync for Checked {}

#[cfg(all(test, roundel_loom))]
impl Checked {
    pub(crate) fn new(value: u32) -> Self {
        Self(UnsafeCell::new(value))
    }

    pub(crate) fn get(&self) -> u32 {
        // SAFETY: as above.
        self.0.with(|value| unsafe { *value })
    }

    pub(crate) fn set(&self, new: u32) {
        // SAFETY: as above.
        self.0.with_mut(|value| unsafe { *value = new });
    }
}

/// Declares a thread-local with a constant initial value, one for each of loom's threads too.
macro_rules! per_thread {
    ($(#[$doc:meta])* static $name:ident: $type:ty = $initial:expr;) => {
        #[cfg(not(roundel_loom))]
        std::thread_local!($(#[$doc])* static $name: $type = const { $initial });
        #[cfg(roundel_loom)]
        loom::thread_local!(static $name: $type = $initial);
    };
}
pub(crate) use per_thread;
