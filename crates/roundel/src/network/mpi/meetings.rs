//! The only collectives that MPI is asked for: those of a join, and those of the processes' end.
//!
//! One process may exit while another joins, and MPI must be asked for the same by both. So each is
//! an all-gather of one size, in which a process also says whether it is exiting.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use bytemuck::{Pod, Zeroable};

use super::abi::Handle;
use super::wire::Wire;
use crate::{Error, ErrorKind, Result};

/// What one process brings.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Word {
    pub(super) exiting: u8,
    pub(super) bytes: [u8; 31],
}

impl Word {
    pub(super) const EXITING: Self = Self {
        exiting: 1,
        bytes: [0; 31],
    };

    pub(super) fn holding(bytes: &[u8]) -> Self {
        let mut word = Self::zeroed();
        word.bytes[..bytes.len()].copy_from_slice(bytes);
        word
    }
}

pub(super) struct Meetings {
    size: usize,
    /// It stays set if one is given up, as the next would then pair with the wrong one elsewhere.
    under_way: AtomicBool,
}

impl Meetings {
    /// # Safety
    /// Every meeting must be on one wire, of `size` processes.
    pub(super) unsafe fn new(size: usize) -> Self {
        let under_way = false.into();
        Self { size, under_way }
    }

    pub(super) fn is_under_way(&self) -> bool {
        self.under_way.load(SeqCst)
    }

    /// Returns the word of each process. `wait` must call its argument until that gives true or fails.
    pub(super) fn hold<H: Handle>(
        &self,
        wire: &Wire<H>,
        own: Word,
        wait: impl FnOnce(&mut dyn FnMut() -> Result<bool>) -> Result<()>,
    ) -> Result<Vec<Word>> {
        let open = wire.enter()?;
        if self.under_way.swap(true, SeqCst) {
            let message = "an earlier join was given up, and MPI cannot call it off";
            return Err(Error::new(ErrorKind::InvalidState, message));
        }
        // MPI may use these for ever if the wait is given up.
        let mut memory = ManuallyDrop::new((vec![own], vec![Word::zeroed(); self.size]));
        let (from, to) = (memory.0.as_ptr().cast(), memory.1.as_mut_ptr().cast());
        let (calls, len, mut request) = (wire.calls, size_of::<Word>() as c_int, H::default());
        // SAFETY: MPI is open, there is room for every process, and the memory outlives the request.
        let code = unsafe {
            (calls.start_all_gather)(
                from,
                len,
                H::BYTE,
                to,
                len,
                H::BYTE,
                wire.comm,
                &mut request,
            )
        };
        calls.check("MPI_Iallgather", code)?;
        drop(open);
        let mut ended = false;
        wait(&mut || {
            let _open = wire.enter()?;
            // SAFETY: MPI is open, and the request has not been seen to end.
            ended = ended || unsafe { calls.has_ended("MPI_Iallgather", &mut request) }?;
            Ok(ended)
        })?;
        assert!(ended, "the wait lasts until the meeting has ended");
        self.under_way.store(false, SeqCst);
        Ok(ManuallyDrop::into_inner(memory).1)
    }
}
