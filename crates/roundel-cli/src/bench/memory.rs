//! The memory that a rank's buffers lie in.

use super::options::{MemoryKind, Options};
use roundel::collective::Communicator;
use roundel::{Error, ErrorKind, Result};
use std::ops::{DerefMut, Range};

const ALIGNMENT: usize = 128;

/// It gives a run of its bytes, which begins on a cache line.
pub(super) struct Memory {
    bytes: Box<dyn DerefMut<Target = [u8]> + Send>,
    run: Range<usize>,
}

impl Memory {
    /// Room for `bytes`, of the kind that `options` ask for.
    pub(super) fn new(group: &Communicator, options: &Options, bytes: usize) -> Result<Self> {
        let padded = bytes.saturating_add(2 * ALIGNMENT);
        if options.memory() == Some(MemoryKind::Shared) {
            return group.allocate::<u8>(padded).map(Self::within);
        }
        let refused = |()| {
            let message = format!("cannot allocate {bytes} bytes");
            Error::new(ErrorKind::OutOfMemory, message)
        };
        let bytes: Vec<u8> = bytemuck::try_zeroed_vec(padded).map_err(refused)?;
        Ok(Self::within(bytes))
    }

    pub(super) fn within(bytes: impl DerefMut<Target = [u8]> + Send + 'static) -> Self {
        Self {
            bytes: Box::new(bytes),
            run: 0..0,
        }
    }

    /// Has it give its first `bytes`.
    pub(super) fn limit(&mut self, bytes: usize) {
        let start = self.bytes.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        self.run = start..start + bytes;
    }
}

impl AsRef<[u8]> for Memory {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        &self.bytes[self.run.clone()]
    }
}

impl AsMut<[u8]> for Memory {
    #[inline]
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[self.run.clone()]
    }
}
