//! Streams that are never destroyed, for those whose handles other libraries get.
//!
//! A caching allocator, such as torch's, remembers the stream of each block and uses it long after the
//! step that gave it. So such a stream outlives its device, and serves the GPU's next one.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::Stream;
use super::context::Context;
use crate::error::Result;
use crate::wait::fork::PerProcess;

struct Entry {
    /// Releasing the primary context would destroy the stream.
    context: Arc<Context>,
    stream: Stream,
    is_lent: bool,
}

fn entries() -> MutexGuard<'static, Vec<Entry>> {
    static ENTRIES: PerProcess<Mutex<Vec<Entry>>> = PerProcess::new();
    ENTRIES.get().lock().unwrap_or_else(PoisonError::into_inner)
}

/// A stream of that GPU which no device has.
pub(super) fn borrow(ordinal: usize) -> Result<Stream> {
    let is_spare = |it: &&mut Entry| !it.is_lent && it.context.ordinal() == ordinal;
    if let Some(spare) = entries().iter_mut().find(is_spare) {
        spare.is_lent = true;
        return Ok(spare.stream);
    }
    let context = Context::retain(ordinal)?;
    let stream = context.create_stream()?;
    entries().push(Entry {
        context,
        stream,
        is_lent: true,
    });
    Ok(stream)
}

/// Takes `stream` back, if it came from [`borrow`].
pub(super) fn take_back(stream: Stream) -> bool {
    let mut entries = entries();
    let entry = entries.iter_mut().find(|it| it.stream == stream);
    entry.map(|it| it.is_lent = false).is_some()
}
