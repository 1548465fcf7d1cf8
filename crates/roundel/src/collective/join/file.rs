//! The anonymous files that the processes of a job share.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Resource, getrlimit};

use super::limits;
use crate::{Error, ErrorKind, Result};

/// The error for a system call that failed while `doing` something.
pub(crate) fn cannot(doing: &'static str) -> impl Fn(Errno) -> Error {
    move |errno| {
        let cause = std::io::Error::from(errno);
        let error = match errno {
            Errno::NOMEM | Errno::NOSPC => Error::new(ErrorKind::OutOfMemory, cause.to_string()),
            _ => cause.into(),
        };
        error.context(format_args!("cannot {doing}"))
    }
}

pub(crate) fn whole_pages(bytes: usize) -> usize {
    bytes.next_multiple_of(rustix::param::page_size())
}

/// A sparse file in memory. It has no name, and cannot shrink under those who map it.
pub(crate) struct File(OwnedFd);

impl File {
    pub(crate) fn new(label: &str) -> Result<Arc<Self>> {
        let failed = cannot("create shared memory");
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = fs::memfd_create(label, flags).map_err(&failed)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL).map_err(&failed)?;
        Ok(Arc::new(Self(file)))
    }

    /// Takes a file that another process made.
    pub(crate) fn adopt(file: OwnedFd) -> Result<Arc<Self>> {
        match fs::fcntl_get_seals(&file) {
            Ok(seals) if seals.contains(SealFlags::SHRINK) => Ok(Arc::new(Self(file))),
            _ => Err(Error::new(
                ErrorKind::InvalidState,
                "the job's shared memory is damaged: it is not sealed",
            )),
        }
    }

    pub(crate) fn len(&self) -> Result<u64> {
        let status = fs::fstat(&self.0).map_err(cannot("inspect shared memory"))?;
        Ok(status.st_size as u64)
    }

    /// Makes the file at least `len` long. That takes no memory.
    pub(crate) fn extend_to(&self, len: u64) -> Result<()> {
        // The kernel would answer with a signal.
        if let Some(limit) = getrlimit(Resource::Fsize)
            .current
            .filter(|&limit| len > limit)
        {
            let message = format!(
                "shared memory must span {len} bytes, but files are limited to {limit} (ulimit -f)"
            );
            return Err(Error::new(ErrorKind::OutOfMemory, message));
        }
        match retry_on_intr(|| fs::ftruncate(&self.0, len)) {
            // The seal refuses if it is longer already.
            Ok(()) | Err(Errno::PERM) => Ok(()),
            Err(errno) => Err(cannot("extend shared memory")(errno)),
        }
    }

    /// Gives `range` its pages now, near this thread, so that using them cannot raise a signal.
    pub(crate) fn reserve(&self, range: Range<u64>) -> Result<()> {
        // A signal undoes the call that it interrupts, so a long one might never end.
        const STEP: u64 = 2 << 20;
        limits::check_memory(range.end - range.start)?;
        for start in range.clone().step_by(STEP as usize) {
            let len = STEP.min(range.end - start);
            retry_on_intr(|| fs::fallocate(&self.0, FallocateFlags::empty(), start, len))
                .map_err(cannot("reserve shared memory"))?;
        }
        Ok(())
    }

    /// Frees the pages of `range`, which reads as zeros from now on. Returns whether it does.
    ///
    /// gVisor frees none, so there those that were `used` are cleared for reuse, the first last.
    pub(crate) fn release(&self, range: Range<u64>, used: bool) -> bool {
        static ZEROS: [u8; 4096] = [0; _];
        let (flags, len) = (
            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            range.end - range.start,
        );
        let clear =
            |page| rustix::io::pwrite(&self.0, &ZEROS, range.start + page * 4096) == Ok(4096);
        match retry_on_intr(|| fs::fallocate(&self.0, flags, range.start, len)) {
            Err(Errno::OPNOTSUPP) => !used || (0..len / 4096).rev().all(clear),
            outcome => outcome.is_ok(),
        }
    }

    /// Reading pages that have been released does not bring them back.
    pub(crate) fn read<const N: usize>(&self, offset: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        (retry_on_intr(|| rustix::io::pread(&self.0, &mut bytes, offset)) == Ok(N)).then_some(bytes)
    }
}

impl AsFd for File {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
