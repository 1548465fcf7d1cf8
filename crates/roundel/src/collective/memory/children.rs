//! Keeps the pages of a dropped slice for as long as a forked child may read them.
//!
//! Time is cut into epochs, and the process maps a *witness* for the current one. A fork copies that
//! mapping, and only the child's exit or `exec` removes it, whatever descriptors it closes. The kernel
//! refuses to seal a file that is mapped, so that tells whether any child of an epoch is left.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::{self, MemfdFlags, SealFlags};

use super::heap::{Heap, Lease};
use super::mapping::Mapping;
use super::operands::Span;
use crate::Result;
use crate::collective::join::file::cannot;
use crate::wait::fork::{Home, Moment};
use crate::wait::sync::Mutex;

struct Witness {
    file: OwnedFd,
    _mapping: Mapping,
    began: Moment,
}

impl Witness {
    fn new() -> Result<Self> {
        let (began, flags) = (
            Moment::now(),
            MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
        );
        let file =
            fs::memfd_create("roundel-children", flags).map_err(cannot("create shared memory"))?;
        let _mapping = Mapping::anywhere_in(&file, 0, 1)?;
        Ok(Self {
            file,
            _mapping,
            began,
        })
    }
}

#[derive(Default)]
pub(super) struct Children {
    epoch: u64,
    current: Option<Witness>,
    /// The witnesses of earlier epochs that may have children left.
    earlier: BTreeMap<u64, OwnedFd>,
    /// The pages of dropped slices, each with the epochs of its life.
    kept: Vec<(Lease, Range<u64>)>,
}

impl Children {
    /// Ends the epoch if there has been a fork in it. Returns the current one.
    fn advance(&mut self) -> Result<u64> {
        if self
            .current
            .as_ref()
            .is_none_or(|it| it.began.has_forked_since())
        {
            let ended = self.current.replace(Witness::new()?);
            self.earlier.extend(ended.map(|it| (self.epoch, it.file)));
            self.epoch += 1;
        }
        Ok(self.epoch)
    }

    /// Releases the pages that no child has any more.
    fn sweep(&mut self) {
        let (before, current) = (self.earlier.len(), self.epoch);
        self.earlier
            .retain(|_, file| fs::fcntl_add_seals(file, SealFlags::WRITE).is_err());
        if self.earlier.len() != before {
            self.kept
                .retain(|(_, life)| is_inherited(&self.earlier, current, life));
        }
    }
}

fn is_inherited(earlier: &BTreeMap<u64, OwnedFd>, current: u64, life: &Range<u64>) -> bool {
    life.contains(&current) || earlier.range(life.clone()).next().is_some()
}

impl Drop for Children {
    /// What a child still has is freed with the job's file.
    fn drop(&mut self) {
        self.sweep();
        self.kept.iter_mut().for_each(|(lease, _)| lease.disown());
    }
}

/// The pages of a slice.
pub(super) struct SlicePages {
    /// Taken when it is dropped.
    lease: Option<Lease>,
    epoch: u64,
    children: Arc<Mutex<Children>>,
    home: Home,
}

impl SlicePages {
    pub(super) fn allocate(
        heap: &Arc<Heap>,
        children: &Arc<Mutex<Children>>,
        bytes: usize,
    ) -> Result<(Span, Self)> {
        let mut known = children.lock();
        let epoch = known.advance()?;
        known.sweep();
        drop(known);
        let lease = heap.allocate(bytes)?;
        let (span, lease, children) = (lease.span(), Some(lease), children.clone());
        Ok((
            span,
            Self {
                lease,
                epoch,
                children,
                home: Home::here(),
            },
        ))
    }
}

impl Drop for SlicePages {
    fn drop(&mut self) {
        let Some(lease) = self.lease.take().filter(|_| !self.home.is_elsewhere()) else {
            return;
        };
        let mut children = self.children.lock();
        // With no new witness to be had, the current epoch may have children too.
        let life = self.epoch..children.advance().unwrap_or(children.epoch + 1);
        children.sweep();
        if is_inherited(&children.earlier, children.epoch, &life) {
            children.kept.push((lease, life));
        }
    }
}
