//! Giving work to a stream, in order with every other use of the memory that it touches.

use std::borrow::Cow;
use std::sync::Arc;

use smallvec::SmallVec;

use super::context::{Context, Current, Event};
use super::fence::Fence;
use super::memory::DeviceMemory;
use super::watcher::{Flight, Watcher};
use super::{Gpu, Stream, lasting};
use crate::device::Device;
use crate::error::Result;
use crate::task::Spawner;
use crate::trace::{self, Event as TraceEvent};

/// One of a device's streams, and the thread that watches it.
pub(super) struct Lane {
    pub(super) stream: Stream,
    watcher: Watcher,
    context: Arc<Context>,
}

impl Lane {
    pub(super) fn new(context: &Arc<Context>, name: &str, spawner: &Spawner) -> Result<Self> {
        Self::over(context, name, spawner, || context.create_stream())
    }

    /// A lane whose stream stays valid after it.
    pub(super) fn lasting(context: &Arc<Context>, name: &str, spawner: &Spawner) -> Result<Self> {
        Self::over(context, name, spawner, || {
            lasting::borrow(context.ordinal())
        })
    }

    fn over(
        context: &Arc<Context>,
        name: &str,
        spawner: &Spawner,
        stream: impl FnOnce() -> Result<Stream>,
    ) -> Result<Self> {
        Ok(Self {
            watcher: Watcher::start(format!("cuda{}-{name}", context.ordinal()), spawner)?,
            stream: stream()?,
            context: context.clone(),
        })
    }

    /// Lets `enqueue` give work to the stream, with the context current, and records a fence after it.
    ///
    /// An error is given at once, and is the fence's outcome too. Even then some of the work may be
    /// running until the fence has passed.
    pub(super) fn submit(
        &self,
        device: &Device,
        name: impl Into<Cow<'static, str>>,
        enqueue: impl FnOnce(&mut Work<'_>) -> Result<()>,
    ) -> (Fence, Result<()>) {
        let mut flight = Flight::new(device, name.into());
        flight.enqueued = self.context.enter().and_then(|driver| {
            enqueue(&mut Work {
                driver,
                stream: self.stream,
                flight: &mut flight,
            })
        });
        // SAFETY: the lane owns the stream.
        let recorded = unsafe { flight.record(self.stream) };
        flight.enqueued = flight.enqueued.and(recorded);
        let submitted = (flight.fence.clone(), flight.enqueued.clone());
        self.watcher.watch(flight);
        submitted
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        if lasting::take_back(self.stream) {
            return;
        }
        // SAFETY: the lane owns the stream.
        (self.context).free(|driver| unsafe { driver.cuStreamDestroy_v2(self.stream.handle()) });
    }
}

impl Flight {
    fn new(device: &Device, name: Cow<'static, str>) -> Self {
        Self {
            _span: trace::background(device, || {
                TraceEvent::new("gpu", &name).text("device", device)
            }),
            name,
            device: device.clone(),
            fence: Fence::default(),
            enqueued: Ok(()),
            upstream: SmallVec::new(),
            kept: SmallVec::new(),
        }
    }

    /// # Safety
    ///
    /// `stream` is a live stream of the device.
    unsafe fn record(&self, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        let event = unsafe { Event::record(&self.device.gpu().context, stream) }?;
        self.fence.set_event(event, stream);
        Ok(())
    }

    fn note_read(&mut self, memory: &DeviceMemory) {
        self.kept.push(memory.keep());
        memory.note_read(self.fence.clone());
    }
}

/// Work being given to a stream. The memory that it names stays borrowed until its fence is recorded.
pub(super) struct Work<'a> {
    pub(super) driver: Current<'a>,
    pub(super) stream: Stream,
    flight: &'a mut Flight,
}

impl Work<'_> {
    /// Keeps `memory` until the work has ended. Dropping it must run none of the user's code.
    pub(super) fn keep(&mut self, memory: Arc<dyn Send + Sync>) {
        self.flight.kept.push(memory);
    }

    /// Puts what follows after the writer of `memory`, and later writers after it. Gives the address.
    pub(super) fn read(&mut self, memory: &DeviceMemory) -> Result<u64> {
        self.flight.note_read(memory);
        self.after_writer(memory)?;
        Ok(memory.ptr())
    }

    /// Puts what follows after every use of `memory`, and later uses after it. Gives the address.
    pub(super) fn write(&mut self, memory: &mut DeviceMemory) -> Result<u64> {
        self.keep(memory.keep());
        self.after_writer(memory)?;
        for reader in memory.readers() {
            // SAFETY: the lane owns the stream.
            unsafe { order(&self.driver, self.stream, &reader) }?;
        }
        memory.note_write(self.flight.fence.clone());
        Ok(memory.ptr())
    }

    fn after_writer(&mut self, memory: &DeviceMemory) -> Result<()> {
        let Some(writer) = memory.writer() else {
            return Ok(());
        };
        if let Some(outcome) = writer.outcome() {
            return outcome.clone();
        }
        self.flight.upstream.push(writer.clone());
        // SAFETY: the lane owns the stream.
        unsafe { order(&self.driver, self.stream, writer) }
    }
}

/// Puts the later work of `stream` after `fence`. The host waits only if there is no event to wait for.
///
/// # Safety
///
/// `stream` is a live stream of the current context.
unsafe fn order(driver: &Current<'_>, stream: Stream, fence: &Fence) -> Result<()> {
    match fence.event() {
        _ if fence.outcome().is_some() => Ok(()),
        Some((_, recorded_on)) if *recorded_on == stream => Ok(()),
        // SAFETY: the caller's promise. The event may belong to any context.
        Some((event, _)) => unsafe { driver.cuStreamWaitEvent(stream.handle(), event.raw(), 0) },
        None => {
            let _ = fence.wait().inspect_err(crate::Error::leave_unread);
            Ok(())
        }
    }
}

/// Streams that are not ours.
impl Device {
    /// Puts the later work of `stream` after the writer of `memory`.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream of this GPU's primary context.
    pub(crate) unsafe fn begin_export(&self, memory: &DeviceMemory, stream: Stream) -> Result<()> {
        let driver = self.gpu().context.enter()?;
        // SAFETY: the caller's promise.
        (memory.writer()).map_or(Ok(()), |writer| unsafe { order(&driver, stream, writer) })
    }

    /// Counts all that a consumer has queued so far as a read of `memory`.
    ///
    /// Its stream may have been destroyed by now, so an event is recorded only on one that is known
    /// to last. Otherwise the read ends when the whole context has been seen to finish its work.
    pub(crate) fn end_export<'a>(
        &self,
        memory: impl Iterator<Item = &'a DeviceMemory>,
        stream: Option<Stream>,
    ) {
        let Gpu {
            compute, exports, ..
        } = self.gpu();
        let mut flight = Flight::new(self, "the use of an export".into());
        memory.for_each(|memory| flight.note_read(memory));
        if let Some(stream) = stream.filter(|&it| it.is_legacy() || it == compute.stream) {
            // SAFETY: both streams last as long as the device. Without an event the slower wait serves.
            let _ = unsafe { flight.record(stream) };
        }
        exports.watch(flight);
    }
}
