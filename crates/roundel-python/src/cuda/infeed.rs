//! A GPU's infeed of trees.
//!
//! The host cannot read an item once it has been sent, so its layout cannot travel inside it. The item
//! is a tuple of its leaves and of an empty array, whose last dimension is a ticket for the layout.

use std::collections::HashMap;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use roundel::__private::prelude::*;
use roundel::feed::Slot;
use roundel::{Buffer, Result, Shape};

use crate::feed::Layout;
use crate::lock;

/// The layouts of the items that are queued.
#[derive(Default)]
pub(crate) struct Uploads {
    tickets: AtomicU32,
    layouts: Mutex<HashMap<usize, Arc<Layout>>>,
}

impl Uploads {
    /// The shape of the next item that has `layout`.
    pub(crate) fn next_shape(&self, layout: &Layout) -> Result<Shape> {
        let ticket = self.tickets.fetch_add(1, Relaxed) as usize;
        let leaves = layout.leaves().iter().cloned().map(Shape::from);
        Shape::tuple(leaves.chain([Shape::of::<u8>([0, ticket])?]))
    }

    /// Has `fill` write each leaf of `slot`, in its host form, and starts the upload.
    pub(crate) fn send(
        &self,
        mut slot: Slot<'_>,
        layout: Arc<Layout>,
        mut fill: impl FnMut(usize, &mut [u8]),
    ) -> Result<()> {
        let output = slot.output();
        let ticket = ticket_of(output.shape());
        for (index, (leaf, array)) in output.into_leaves().zip(layout.leaves()).enumerate() {
            if array.dtype().is_packed() {
                let mut unpacked = vec![0; array.host_bytes()];
                fill(index, &mut unpacked);
                array.pack(&unpacked, leaf.into_bytes()?);
            } else {
                fill(index, leaf.into_bytes()?);
            }
        }
        lock(&self.layouts).insert(ticket, layout);
        (slot.push()).inspect_err(|_| drop(lock(&self.layouts).remove(&ticket)))
    }

    /// The layout and the leaves of an item that has been received.
    pub(crate) fn open(&self, item: Buffer) -> Result<(Arc<Layout>, Vec<Buffer>)> {
        let layout = lock(&self.layouts).remove(&ticket_of(item.shape()));
        let mut leaves = item.into_leaves()?;
        leaves.pop();
        Ok((layout.expect("each item's sender left its layout"), leaves))
    }
}

fn ticket_of(item: &Shape) -> usize {
    item.leaves()
        .last()
        .expect("an item ends in its ticket")
        .dims()[1]
}
