//! Memory that each process allocates alone, and that the others can reach by its address.
//!
//! Every process has addresses of its own, cut into segments that double in size: that of order k
//! runs from 2^k to 2^(k+1). A segment is mapped when it is first needed and stays mapped, so a small
//! heap takes little address space, and resolving an address is a shift and a load. In the file, the
//! segments of one order lie side by side. Only allocated pages take memory.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};

use super::corrupt;
use super::mapping::{Mapping, unshare};
use super::operands::Span;
use crate::collective::join::file::{File, whole_pages};
use crate::wait::fork::Home;
use crate::wait::sync::Mutex;
use crate::{Error, ErrorKind, Result};

/// From 1 MiB to 1 TiB.
const ORDERS: Range<u32> = 20..41;
/// The smallest segment of the user's slices has 16 MiB.
const LEAST_FOR_SLICES: u32 = 24;
const SEGMENTS: usize = (ORDERS.end - ORDERS.start) as usize;

pub(crate) struct Heap {
    file: Arc<File>,
    /// Where it begins in the file, and the order of its first segments.
    base: u64,
    least: u32,
    pub(super) rank: usize,
    /// For each process.
    segments: Box<[[OnceLock<Mapping>; SEGMENTS]]>,
    /// This process has mapped none of its own segments from this index up.
    own_segments: AtomicUsize,
    /// The start and end of each free range of this process's addresses. None spans two segments.
    free: Mutex<BTreeMap<u64, u64>>,
    /// Those of its addresses that are free once another process has released their pages.
    lingering: Mutex<Vec<Range<u64>>>,
    /// Set before it is retired, so that a group which is made later stages what lies here.
    lends: AtomicBool,
    retired: AtomicBool,
    home: Home,
}

impl Heap {
    pub(crate) fn for_slices(file: Arc<File>, rank: usize, size: usize) -> Arc<Self> {
        Self::new(file, (0, LEAST_FOR_SLICES), rank, size)
    }

    pub(super) fn for_blocks(file: Arc<File>, base: u64, rank: usize, size: usize) -> Arc<Self> {
        Self::new(file, (base, ORDERS.start), rank, size)
    }

    fn new(file: Arc<File>, (base, least): (u64, u32), rank: usize, size: usize) -> Arc<Self> {
        Arc::new(Self {
            file,
            base,
            least,
            rank,
            lingering: Mutex::default(),
            segments: (0..size).map(|_| Default::default()).collect(),
            own_segments: AtomicUsize::new(0),
            free: Mutex::new(
                (least..ORDERS.end)
                    .map(|order| (1 << order, 2 << order))
                    .collect(),
            ),
            lends: AtomicBool::new(true),
            retired: AtomicBool::new(false),
            home: Home::here(),
        })
    }

    /// Where an address of `process` lies in the file.
    fn offset(&self, process: usize, address: u64) -> u64 {
        let (start, processes) = (1 << address.ilog2(), self.segments.len() as u64);
        self.base
            + (start - (1 << self.least)) * processes
            + start * process as u64
            + (address - start)
    }

    #[inline]
    pub(super) fn address_of(&self, memory: Span) -> Option<u64> {
        let used = (self.least - ORDERS.start) as usize..self.own_segments.load(Relaxed);
        let own = self.segments[self.rank]
            .get(used)
            .filter(|_| self.lends.load(Relaxed))?;
        own.iter().find_map(|segment| {
            let Span { start, len } = segment.get()?.span();
            let offset = memory.start.addr().wrapping_sub(start.addr());
            (offset < len && memory.len <= len - offset).then(|| (len + offset) as u64)
        })
    }

    /// The memory at any `address` that `process` gave.
    #[inline]
    pub(super) fn resolve(&self, process: usize, address: u64, len: usize) -> Result<Span> {
        let fits = |order: &u32| {
            (self.least..ORDERS.end).contains(order) && len as u64 <= (2 << order) - address
        };
        let Some(order) = address.checked_ilog2().filter(fits) else {
            return Err(corrupt(format_args!(
                "{len} bytes at the address {address}"
            )));
        };
        let segment = &self.segments[process][(order - ORDERS.start) as usize];
        let mapping = match segment.get() {
            Some(mapping) => mapping,
            None => {
                let mapping = self.map(process, order)?;
                segment.get_or_init(|| mapping)
            }
        };
        let start = (address - (1 << order)) as usize;
        Ok(mapping.span().cut(start..start + len))
    }

    /// As [`Self::resolve`], for whole pages.
    pub(super) fn resolve_pages(&self, process: usize, address: u64, len: usize) -> Result<Span> {
        match address.is_multiple_of(whole_pages(1) as u64) {
            true => self.resolve(process, address, len),
            false => Err(corrupt(format_args!("a block at the address {address}"))),
        }
    }

    /// Ends this process's use of pages that `creator` has [disowned](Lease::disown), and whose first
    /// word is not zero. If it `is_last`, they are released, which the creator sees by that word.
    pub(super) fn let_go(&self, creator: usize, addresses: Range<u64>, is_last: bool) {
        let start = self.offset(creator, addresses.start);
        if is_last {
            self.file
                .release(start..start + (addresses.end - addresses.start), true);
        }
        if creator == self.rank {
            self.lingering.lock().push(addresses);
        }
    }

    #[cold]
    fn map(&self, process: usize, order: u32) -> Result<Mapping> {
        let len = 1usize.checked_shl(order).ok_or_else(no_room)?;
        Mapping::new(&self.file, self.offset(process, 1 << order), len)
    }

    pub(crate) fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Lease> {
        let is_released =
            |it: &mut Range<u64>| self.file.read(self.offset(self.rank, it.start)) == Some([0; 8]);
        // Reserving waits for a release that is still under way.
        self.lingering
            .lock()
            .extract_if(.., is_released)
            .for_each(|addresses| self.give_back(addresses));
        let len = whole_pages(bytes);
        let mut lease = Lease {
            heap: self.clone(),
            addresses: self.take(len as u64).ok_or_else(no_room)?,
            memory: Span::EMPTY,
        };
        let (address, order) = (lease.addresses.start, lease.addresses.start.ilog2());
        (self.file).extend_to(self.offset(self.rank, 1 << order) + (1 << order))?;
        self.file.reserve(lease.place())?;
        lease.memory = self.resolve(self.rank, address, len)?;
        (self.own_segments).fetch_max((order - ORDERS.start) as usize + 1, Relaxed);
        Ok(lease)
    }

    /// Takes the first free range that is long enough.
    fn take(&self, len: u64) -> Option<Range<u64>> {
        let mut free = self.free.lock();
        let (&start, &end) = free.iter().find(|&(start, end)| end - start >= len)?;
        free.remove(&start);
        if start + len < end {
            free.insert(start + len, end);
        }
        Some(start..start + len)
    }

    /// Joins the range to its free neighbours, except across the powers of two between segments.
    fn give_back(&self, Range { mut start, mut end }: Range<u64>) {
        let mut free = self.free.lock();
        if !end.is_power_of_two() {
            end = free.remove(&end).unwrap_or(end);
        }
        if let Some((&before, &until)) = free.range(..start).next_back()
            && until == start
            && !start.is_power_of_two()
        {
            start = before;
        }
        free.insert(start, end);
    }

    /// Another process may yet write to this one's memory. So what is allocated stops being shared,
    /// and no memory is used again. Every group must have ended.
    pub(crate) fn retire(&self) {
        let free = self.free.lock();
        if self.is_retired() {
            return;
        }
        for (order, segment) in ORDERS.zip(&self.segments[self.rank]) {
            let Some(mapping) = segment.get() else {
                continue;
            };
            let (base, end) = (1u64 << order, 2u64 << order);
            let mut from = base;
            for (&gap, &after) in free.range(base..end).chain([(&end, &end)]) {
                if from < gap {
                    let pages = mapping
                        .span()
                        .cut((from - base) as usize..(gap - base) as usize);
                    // SAFETY: allocations are whole pages, and this is where they lie in the file.
                    unsafe { unshare(&self.file, pages, self.offset(self.rank, from)) };
                }
                from = after;
            }
        }
        self.retired.store(true, Release);
    }

    /// Call this before listing the groups that must end for it to be [retired](Self::retire).
    pub(crate) fn stop_lending(&self) {
        self.lends.store(false, Relaxed);
    }

    pub(super) fn is_retired(&self) -> bool {
        self.retired.load(Acquire)
    }
}

fn no_room() -> Error {
    let message = "the shared heap has no room so large: an allocation can have up to 1 TiB";
    Error::new(ErrorKind::OutOfMemory, message)
}

pub(crate) struct Lease {
    heap: Arc<Heap>,
    addresses: Range<u64>,
    memory: Span,
}

impl Lease {
    /// Zeros at first, which no other lease has, and which the heap keeps mapped.
    pub(super) fn span(&self) -> Span {
        self.memory
    }

    pub(super) fn address(&self) -> u64 {
        self.addresses.start
    }

    /// Leaves the pages as they are when this is dropped.
    pub(super) fn disown(&mut self) {
        self.addresses.end = self.addresses.start;
    }

    fn place(&self) -> Range<u64> {
        let start = self.heap.offset(self.heap.rank, self.addresses.start);
        start..start + (self.addresses.end - self.addresses.start)
    }
}

#[cfg(any(test, fuzzing))]
impl Heap {
    /// The first and the last of the `len` bytes at `address`, which a test has not let anyone write.
    pub(crate) fn ends(&self, process: usize, address: u64, len: usize) -> Result<[u8; 2]> {
        let span = self.resolve(process, address, len)?;
        // SAFETY: a span that was resolved is mapped, which is what the tests check.
        Ok([0, len - 1].map(|at| unsafe { span.cut(at..at + 1).start.read_volatile() }))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let heap = &self.heap;
        if !self.addresses.is_empty()
            && !heap.home.is_elsewhere()
            && heap.file.release(self.place(), self.memory.len != 0)
            && !heap.is_retired()
        {
            heap.give_back(self.addresses.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn heap() -> Arc<Heap> {
        Heap::for_slices(File::new("test").unwrap(), 1, 3)
    }

    #[test]
    fn an_address_that_no_rank_would_give_is_an_error() {
        let heap = heap();
        let lease = heap.allocate(100).unwrap();
        let address = heap.address_of(lease.span().cut(8..20)).unwrap();
        assert_eq!(
            heap.resolve(1, address, 12).unwrap().start.addr(),
            lease.span().start.addr() + 8
        );
        // Out of range, across the end of a segment, and in segments that the file does not reach.
        let bad = [
            (1, 0, 1),
            (1, u64::MAX, 1),
            (1, address, 1 << 24),
            (1, address, usize::MAX),
            (1, 1 << 30, 1),
            (2, address, 1),
        ];
        for (process, address, len) in bad {
            let error = heap.resolve(process, address, len).unwrap_err();
            assert!(error.to_string().contains("damaged"), "{error}");
        }
    }

    #[test]
    fn a_late_write_by_another_process_does_not_reach_a_retired_heap() {
        let heap = heap();
        let mut leases =
            Vec::from([1, 9000, 5000, 20 << 20].map(|len| heap.allocate(len).unwrap()));
        leases.remove(1);
        // Writing to the file is what another process's mapping does.
        let write_last = |lease: &Lease, byte| {
            rustix::io::pwrite(&heap.file, &[byte], lease.place().end - 1).unwrap();
        };
        leases.iter().for_each(|lease| write_last(lease, 1));
        heap.retire();
        for lease in &leases {
            write_last(lease, 2);
            // SAFETY: the lease has these bytes.
            let last = unsafe { lease.memory.start.add(lease.memory.len - 1).read() };
            assert_eq!(last, 1);
        }
    }

    #[test]
    fn freed_ranges_join_up_again_unless_the_heap_is_retired() {
        let heap = heap();
        let whole = heap.free.lock().clone();
        let mut leases = [9 << 20, 7 << 20, 1, 5000, 1].map(|bytes| heap.allocate(bytes).ok());
        for index in [3, 1, 2, 4, 0] {
            drop(leases[index].take().unwrap());
        }
        assert_eq!(*heap.free.lock(), whole);

        heap.retire();
        let start = || heap.allocate(1).unwrap().addresses.start;
        assert_ne!(start(), start());
    }
}
