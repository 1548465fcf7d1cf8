//! A GPU, to which an item is brought by a copy from pinned memory.

use super::driver::Driver;
use super::measure::Target;
use roundel::device::cuda::Launch;
use roundel::task::Spawner;
use roundel::{Buffer, Device, Error, Result, Shape};
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::mpsc;
use std::time::{Duration, Instant};

const PTX: &str = concat!(include_str!("sum.ptx"), "\0");
const THREADS: usize = 256;
const MAX_BLOCKS: usize = 512;

pub(super) struct Gpu {
    device: Device,
    driver: Driver,
    /// The address of a `CUfunction`, which lasts as long as the device.
    kernel: usize,
}

impl Gpu {
    pub(super) fn open(spawner: &Spawner, ordinal: usize) -> Result<Self> {
        let device = Device::cuda(spawner).ordinal(ordinal).build()?;
        let driver = Driver::load()?;
        let (sender, kernel) = mpsc::channel();
        let load = move |_: &Launch| {
            let (mut module, mut kernel) = (null_mut(), null_mut());
            // SAFETY: the context is current, the texts end in a zero, and the pointers are to locals.
            unsafe {
                driver.check((driver.cuModuleLoadData)(
                    &raw mut module,
                    PTX.as_ptr().cast(),
                ))?;
                driver.check((driver.cuModuleGetFunction)(
                    &raw mut kernel,
                    module,
                    c"sum".as_ptr(),
                ))?;
            }
            (sender.send(kernel.expose_provenance())).map_err(Error::other)
        };
        device.execute("load").launch(load)?.wait()?;
        let kernel = kernel.recv().map_err(Error::other)?;
        Ok(Self {
            device,
            driver,
            kernel,
        })
    }
}

impl Target for Gpu {
    fn device(&self) -> &Device {
        &self.device
    }

    /// Roundel only lends the memory and the stream. Between the two readings of the clock there is
    /// nothing but the driver.
    fn bare(&self, words: usize, slots: usize, items: usize) -> Result<Duration> {
        let ring = Shape::of::<u32>([slots, words])?;
        let (pinned, writer) = self.device.pinned().expect("it is a GPU").allocate(&ring)?;
        writer.finish();
        let (source, size) = (pinned.view::<u32>()?, 4 * words);
        let driver = self.driver;
        let (sender, time) = mpsc::channel();
        let copy = move |launch: &Launch| {
            let (stream, target) = (launch.stream().as_raw().cast(), launch.outputs()[0].ptr());
            // SAFETY: the stream is live, and its context is current.
            let drain = || driver.check(unsafe { (driver.cuStreamSynchronize)(stream) });
            drain()?;
            let start = Instant::now();
            let queued = (0..items)
                .map(|number| number % slots)
                .try_for_each(|slot| {
                    let (to, from) = (
                        target + (slot * size) as u64,
                        source[slot * words..].as_ptr(),
                    );
                    // SAFETY: both rings have this slot, and are kept until the stream has been drained.
                    driver.check(unsafe {
                        (driver.cuMemcpyHtoDAsync_v2)(to, from.cast(), size, stream)
                    })
                });
            queued.and(drain())?;
            sender.send(start.elapsed()).map_err(Error::other)
        };
        self.device
            .execute("bare")
            .output(ring)
            .launch(copy)?
            .ready()?
            .wait()?;
        time.recv().map_err(Error::other)
    }

    fn step(&self, total: Buffer, batch: &Buffer, mut passes: u32) -> Result<Buffer> {
        let (driver, kernel) = (self.driver, self.kernel);
        let sum = move |launch: &Launch| {
            let count = launch.inputs()[0].shape().element_count();
            let blocks = count.div_ceil(THREADS).min(MAX_BLOCKS);
            let mut wide = [
                launch.outputs()[0].ptr(),
                launch.inputs()[0].ptr(),
                count as u64,
            ];
            let [total, batch, count] = wide
                .each_mut()
                .map(|value| (&raw mut *value).cast::<c_void>());
            // SAFETY: these are the kernel's parameters, and it stays within the two arrays.
            let launched = unsafe {
                (driver.cuLaunchKernel)(
                    std::ptr::with_exposed_provenance_mut(kernel),
                    blocks as u32,
                    1,
                    1,
                    THREADS as u32,
                    1,
                    1,
                    0,
                    launch.stream().as_raw().cast(),
                    [total, batch, count, (&raw mut passes).cast()].as_mut_ptr(),
                    null_mut(),
                )
            };
            driver.check(launched)
        };
        Ok(self
            .device
            .execute("sum")
            .donate(total)
            .read(batch)
            .launch(sum)?)
    }
}
