//! From trees of Python's to items.

use std::sync::Arc;

use pyo3::prelude::*;
use roundel::__private::prelude::*;
use roundel::Result;
use roundel::buffer::Usage;
use roundel::task::Token;
use roundel::tensor::ArrayShape;

use super::channel::would_block;
use super::{Channel, Layout, Patience, tree};
use crate::array::Array;
use crate::buffer::Buffer;
use crate::error::{OrRaise, invalid};
use crate::wait::{Listener, SHORT_COPY, blocking};

pub(super) fn push(channel: &Channel, item: &Bound<'_, PyAny>, patience: Patience) -> PyResult<()> {
    let py = item.py();
    // A leaf is `None` in `arrays` if it is a buffer that is not defined yet.
    let (mut arrays, mut pending) = (Vec::new(), Vec::new());
    let words = tree::flatten(item, &mut |leaf| {
        if let Ok(buffer) = leaf.cast::<Buffer>()
            && !channel.goes_to_gpu()
            && let Some(usage) = buffer.get().pending_usage(py)?
        {
            pending.push((arrays.len(), usage));
            arrays.push(None);
            return Ok(buffer.get().array().clone());
        }
        let array = Array::of(leaf)?;
        let shape = array.shape().clone();
        arrays.push(Some(array));
        Ok(shape)
    })?;
    let layout = channel.layout_to_send(words).or_raise(py)?;
    let fill = |leaf: usize, bytes: &mut [u8]| {
        if let Some(array) = &arrays[leaf] {
            array.read(bytes);
        }
    };
    if !pending.is_empty() {
        return blocking(py, || send_later(channel, layout, patience, fill, pending))?.or_raise(py);
    }
    if layout.len() <= SHORT_COPY {
        let sent = channel.send(&layout, Patience::None, fill);
        if !would_block(&sent) {
            return sent.or_raise(py);
        }
    }
    blocking(py, || channel.send(&layout, patience, fill))?.or_raise(py)
}

/// Gives an item its place now, and copies its `pending` leaves when they are defined.
fn send_later(
    channel: &Channel,
    layout: Arc<Layout>,
    patience: Patience,
    fill: impl FnMut(usize, &mut [u8]),
    pending: Vec<(usize, Usage)>,
) -> Result<()> {
    let slot = channel.reserve(&layout, &layout.shape, patience)?;
    let (item, mut writer) = channel.feed().device().allocate(&layout.shape)?;
    layout.write(writer.output()?.into_bytes()?, fill);
    slot.push_buffer(&item)?;
    let defined = Token::all(pending.iter().map(|(_, usage)| usage.token()));
    defined.on_ready(move |outcome| {
        let copied = outcome.and_then(|()| {
            let item = writer.output()?.into_bytes()?;
            for (leaf, usage) in pending {
                let stored = usage.input()?.bytes()?;
                layout.leaves()[leaf].unpack(stored, &mut item[layout.range(leaf)]);
            }
            Ok(())
        });
        writer.complete(copied);
    });
    Ok(())
}

pub(super) fn push_stacked(
    channel: &Channel,
    items: &Bound<'_, PyAny>,
    patience: Patience,
) -> PyResult<()> {
    let (py, mut arrays) = (items.py(), Vec::<Array>::new());
    let words = tree::flatten(items, &mut |leaf| {
        let array = Array::of(leaf)?;
        let row = row_of(array.shape(), arrays.first().unwrap_or(&array).shape());
        arrays.push(array);
        row.or_raise(py)
    })?;
    let layout = channel.layout_to_send(words).or_raise(py)?;
    let count = arrays.first().map(|first| first.shape().dims()[0]);
    let count = count.ok_or_else(|| invalid("expected stacked arrays, found no array"));
    let count = count.or_raise(py)?;
    let send_all = || -> Result<()> {
        let stacks = (arrays.iter().map(Array::contiguous)).collect::<Result<Vec<_>>>()?;
        let mut listener = Listener::default();
        for row in 0..count {
            let fill = |leaf: usize, bytes: &mut [u8]| {
                bytes.copy_from_slice(&stacks[leaf][row * bytes.len()..][..bytes.len()]);
            };
            let mut sent = channel.send(&layout, Patience::None, fill);
            if would_block(&sent) {
                sent = (listener.check()).and_then(|()| channel.send(&layout, patience, fill));
            }
            sent.map_err(|error| error.context(format_args!("sent {row} of {count} items")))?;
        }
        Ok(())
    };
    blocking(py, send_all)?.or_raise(py)
}

/// The shape of one row of `stack`, which must have as many rows as the `first` stack.
fn row_of(stack: &ArrayShape, first: &ArrayShape) -> Result<ArrayShape> {
    match stack.dims() {
        [] => Err(invalid(format!(
            "expected items stacked along a first dimension, found {stack}"
        ))),
        [rows, row @ ..] if *rows == first.dims()[0] => ArrayShape::new(stack.dtype(), row),
        _ => Err(invalid(format!(
            "expected stacks of one length, found {first} and {stack}"
        ))),
    }
}
