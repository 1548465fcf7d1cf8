//! Ranks that are threads of one process, and so can all reach each other's memory.

use std::sync::{Arc, OnceLock};

use foldhash::HashMap;

use super::block::{Backing, Block, Layout};
use super::corrupt;
use super::host::{Host, Settings, Space};
use super::offers::Offers;
use super::operands::Span;
use super::slot::ALIGN;
use crate::collective::op::{JobRank, LocalRank};
use crate::wait::sync::Mutex;
use crate::wait::usable_cores;
use crate::{Error, ErrorKind, Result};

const CELL_BYTES: usize = 8 << 10;

/// Aligned zeros, which are used only through the span.
pub(super) struct Zeros {
    pub(super) span: Span,
    _memory: Vec<u8>,
}

impl Zeros {
    /// Aligning by hand lets the allocator give fresh pages, of which few may ever be touched.
    pub(super) fn new(len: usize) -> Result<Self> {
        let mut memory =
            bytemuck::try_zeroed_vec::<u8>(len.saturating_add(ALIGN)).map_err(|()| {
                Error::new(
                    ErrorKind::OutOfMemory,
                    format!("the allocator refused {len} bytes"),
                )
            })?;
        let start = (memory.as_mut_ptr()).map_addr(|address| address.next_multiple_of(ALIGN));
        Ok(Self {
            span: Span { start, len },
            _memory: memory,
        })
    }
}

/// A group's block. Its causes are kept as they are, and so keep their sources.
pub(super) struct Private {
    memory: Zeros,
    layout: Layout,
    pub(super) causes: Box<[[OnceLock<Error>; 2]]>,
}

impl Private {
    fn view(self: Arc<Self>) -> Block {
        // SAFETY: this owns the zeros, and gives them out only in this way.
        unsafe { Block::new(self.memory.span, self.layout, Backing::Threads(self)) }
    }
}

pub(super) struct Threads {
    memory: Zeros,
    /// The blocks that have been made, each with how many ranks have yet to open it.
    unopened: Mutex<HashMap<u64, (Arc<Private>, usize)>>,
    /// For each rank, by address.
    pub(super) offers: Box<[Offers]>,
}

impl Host {
    /// The views of `size` threads, in order.
    pub(crate) fn threads(size: usize, settings: Settings) -> Result<Vec<Arc<Self>>> {
        let threads = Arc::new(Threads {
            memory: Zeros::new(size * Self::rank_bytes(CELL_BYTES))?,
            unopened: Mutex::default(),
            offers: (0..size).map(|_| Offers::default()).collect(),
        });
        let (ranks, cores): (Arc<[_]>, _) = (JobRank::all(size).collect(), usable_cores() / size);
        let view = |rank| {
            let (memory, space) = (
                (threads.memory.span, CELL_BYTES),
                Space::Threads(threads.clone()),
            );
            // SAFETY: the space owns the zeros, and each rank gets one view.
            unsafe { Self::new(memory, space, rank, ranks.clone(), cores, settings) }
        };
        Ok(LocalRank::all(size).map(view).collect())
    }
}

impl Threads {
    pub(super) fn create_block(&self, layout: Layout) -> Result<(Block, u64)> {
        let causes = (0..layout.ranks).map(|_| Default::default()).collect();
        let block = Arc::new(Private {
            memory: Zeros::new(layout.bytes())?,
            layout,
            causes,
        });
        let address = Arc::as_ptr(&block).addr() as u64;
        if layout.ranks > 1 {
            (self.unopened.lock()).insert(address, (block.clone(), layout.ranks - 1));
        }
        Ok((block.view(), address))
    }

    pub(super) fn open_block(&self, address: u64, ranks: usize) -> Result<Block> {
        let mut unopened = self.unopened.lock();
        let found = unopened
            .get_mut(&address)
            .filter(|it| it.0.layout.ranks == ranks);
        let (block, left) = found.ok_or_else(|| corrupt("the address of no block"))?;
        let block = block.clone();
        *left -= 1;
        if *left == 0 {
            unopened.remove(&address);
        }
        Ok(block.view())
    }
}
