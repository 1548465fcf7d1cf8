//! Memory that the other ranks can reach where it lies.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use super::host::{Host, Space};
use super::operands::Span;
use super::threads::Zeros;
use crate::tensor::Element;
use crate::{Error, Result};

/// A slice from [`Communicator::allocate`](crate::Communicator::allocate), which collectives and sends use without staging it.
///
/// It serves every group that descends from the same join, and may outlive them all. Between processes
/// a forked child shares it with its parent: each sees what the other writes, and either may drop it first.
pub struct SharedSlice<T> {
    memory: Span,
    /// It keeps the memory aligned, initialised and this slice's alone.
    _allocation: Box<dyn Send + Sync>,
    elements: PhantomData<T>,
}

impl Host {
    /// `len` zeros that the other ranks can reach.
    pub(crate) fn allocate<T: Element>(&self, len: usize) -> Result<SharedSlice<T>> {
        let bytes = std::alloc::Layout::array::<T>(len).map(|layout| layout.size());
        let bytes = bytes.map_err(|_| Error::invalid(format!("{len} elements overflow a size")))?;
        let allocated = match &self.space {
            Space::Threads(_) => {
                Zeros::new(bytes).map(|it| (it.span, Box::new(it) as Box<dyn Send + Sync>))
            }
            #[cfg(target_os = "linux")]
            Space::Processes(processes) => super::children::SlicePages::allocate(
                &processes.heap,
                &processes.children,
                bytes.max(1),
            )
            .map(|(span, it)| (span, Box::new(it) as _)),
        };
        let (memory, _allocation) = allocated
            .map_err(|cause| cause.context(format_args!("cannot allocate {bytes} bytes")))?;
        Ok(SharedSlice {
            memory: memory.cut(0..bytes),
            _allocation,
            elements: PhantomData,
        })
    }
}

impl<T: Element> Deref for SharedSlice<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        let Span { start, len } = self.memory;
        // SAFETY: the allocation is aligned and initialised, and any bits are an element.
        unsafe { std::slice::from_raw_parts(start.cast(), len / size_of::<T>()) }
    }
}

impl<T: Element> DerefMut for SharedSlice<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`, and other ranks use it only during a call that has borrowed it.
        unsafe { std::slice::from_raw_parts_mut(self.memory.start.cast(), self.len()) }
    }
}

impl<T: Element> AsRef<[T]> for SharedSlice<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Element> AsMut<[T]> for SharedSlice<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T: Element> fmt::Debug for SharedSlice<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SharedSlice({}[{}])", T::DTYPE, self.len())
    }
}
