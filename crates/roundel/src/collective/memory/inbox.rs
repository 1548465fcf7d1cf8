//! A rank's bounded queue of cells, which any rank can push to. All its groups share it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::host::Host;
use super::operands::Span;
use super::protocol::{CellState, Cursor, Queue, Tickets};
use super::slot::ALIGN;

/// The words that say what a cell holds. Their meaning is the sender's and receiver's affair.
pub(crate) type Words = [u64; 5];

/// The start of a cell. A payload of a few bytes follows at once, and shares the cache line.
#[repr(C)]
struct Head {
    state: CellState,
    words: [AtomicU64; 5],
}

/// Any rank's inbox.
#[derive(Clone, Copy)]
pub(crate) struct Cells<'a> {
    tickets: &'a Tickets,
    start: *mut u8,
    capacity: usize,
}

impl<'a> Cells<'a> {
    #[inline]
    pub(super) const fn bytes(capacity: usize) -> usize {
        size_of::<Tickets>() + Self::CELLS * (ALIGN + capacity)
    }

    /// # Safety
    /// `memory` must be aligned, have [`Self::bytes`], outlive the result, and be nothing but an inbox.
    #[inline]
    pub(super) unsafe fn new(memory: Span, capacity: usize) -> Self {
        Self {
            // SAFETY: an inbox starts with this atomic, for which any bits are valid.
            tickets: unsafe { &*memory.start.cast() },
            start: memory.start,
            capacity,
        }
    }

    #[inline]
    fn cell(self, index: usize) -> Span {
        let len = ALIGN + self.capacity;
        Span {
            start: self
                .start
                .wrapping_add(size_of::<Tickets>() + index % Self::CELLS * len),
            len,
        }
    }

    #[inline]
    fn head(self, index: usize) -> &'a Head {
        // SAFETY: a cell is aligned and starts with these atomics, for which any bits are valid.
        unsafe { &*self.cell(index).start.cast() }
    }

    /// Where a payload of `len` bytes lies, if it fits. A long one is aligned, which copies faster.
    #[inline]
    fn payload(self, index: usize, len: usize) -> Option<Span> {
        let start = if len <= ALIGN - size_of::<Head>() {
            size_of::<Head>()
        } else {
            ALIGN
        };
        (len <= self.capacity).then(|| self.cell(index).cut(start..start + len))
    }

    /// Returns false if the inbox is full.
    #[inline]
    pub(crate) fn push(self, words: Words, payload: &[u8]) -> bool {
        self.push_with(|index| {
            let room = self.payload(index, payload.len()).expect("it fits");
            // SAFETY: the queue gives this thread the cell until this closure returns.
            unsafe { room.copy_from(Span::of(payload)) };
            for (word, value) in self.head(index).words.iter().zip(words) {
                word.store(value, Relaxed);
            }
        })
    }

    /// The words of the cell that was filled last, and then its state and the inbox's tickets.
    #[cfg(all(any(test, fuzzing), target_os = "linux"))]
    pub(crate) fn newest_words(self) -> [&'a AtomicU64; 7] {
        let head = self.head((self.tickets.word().load(Relaxed) as usize).wrapping_sub(1));
        let [a, b, c, d, e] = &head.words;
        [a, b, c, d, e, head.state.word(), self.tickets.word()]
    }
}

impl Queue for Cells<'_> {
    const CELLS: usize = 16;

    #[inline]
    fn tickets(&self) -> &Tickets {
        self.tickets
    }

    #[inline]
    fn state(&self, index: usize) -> &CellState {
        &self.head(index).state
    }
}

/// The reading end of a rank's own inbox.
pub(crate) struct Inbox {
    host: Arc<Host>,
    cursor: Cursor,
}

/// The oldest cell, which stays in the inbox unless it is [freed](Self::free).
pub(crate) struct Cell<'a> {
    pub(crate) words: Words,
    cells: Cells<'a>,
    index: usize,
    cursor: &'a mut Cursor,
}

impl Inbox {
    /// # Panics
    /// If the rank has had one before.
    pub(crate) fn new(host: Arc<Host>) -> Self {
        assert!(!host.is_read.swap(true, Relaxed), "an inbox has one reader");
        Self {
            host,
            cursor: Cursor::default(),
        }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.host
            .cells(self.host.rank)
            .oldest(&self.cursor)
            .is_none()
    }

    #[inline]
    pub(crate) fn peek(&mut self) -> Option<Cell<'_>> {
        let cells = self.host.cells(self.host.rank);
        let index = cells.oldest(&self.cursor)?;
        let words = cells
            .head(index)
            .words
            .each_ref()
            .map(|word| word.load(Relaxed));
        Some(Cell {
            words,
            cells,
            index,
            cursor: &mut self.cursor,
        })
    }
}

impl Cell<'_> {
    #[inline]
    pub(crate) fn payload(&mut self, len: usize) -> Option<&mut [u8]> {
        // SAFETY: a full cell is its only reader's until that frees it.
        (self.cells.payload(self.index, len)).map(|payload| unsafe { payload.bytes_mut() })
    }

    #[inline]
    pub(crate) fn free(self) {
        self.cells.free(self.index, self.cursor);
    }
}
