//! Feeds batches to a GPU, where a small PTX kernel adds them up. Each batch is uploaded while the
//! kernel works on those before it.
//!
//! ```sh
//! cargo run --release --example cuda_infeed
//! ```

use std::ffi::c_void;
use std::process::ExitCode;
use std::sync::mpsc;

use cudarc::driver::{result, sys};
use roundel::device::cuda::Launch;
use roundel::task::Pool;
use roundel::{Device, Error, Feed, Result, Shape};

const PTX: &str = concat!(include_str!("accumulate.ptx"), "\0");
const BLOCKS: u32 = 4;
const THREADS: u32 = 256;
const LEN: usize = (BLOCKS * THREADS) as usize;
const STEPS: usize = 100;

fn main() -> ExitCode {
    match run() {
        Ok(total) => {
            println!("the sum of {STEPS} batches starts {:?}", &total[..4]);
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<Vec<f32>> {
    let pool = Pool::builder().build()?;
    let gpu = Device::cuda(pool.spawner()).build()?;
    let kernel = Kernel::load(&gpu)?;
    // With room for four batches, the host is never more than four steps ahead of the GPU.
    let infeed = Feed::infeed(&gpu)
        .budget(4 * LEN * size_of::<f32>())
        .build()?;

    std::thread::scope(|scope| {
        scope.spawn(|| infeed.close_after(|| load_batches(&infeed)));
        // An error on either side closes the feed, and so ends the other.
        infeed.close_after(|| {
            let mut total = gpu.copy_from(&[0f32; LEN])?;
            while let Some(batch) = infeed.pop()? {
                let step = gpu.execute("accumulate").donate(total).read(&batch);
                total = step.launch(move |launch: &Launch| kernel.launch(launch))?;
            }
            total.to_vec()
        })
    })
}

/// Writes each batch straight into pinned memory.
fn load_batches(infeed: &Feed) -> Result<()> {
    let (infeed, shape) = (infeed.without_zeroing(), Shape::of::<f32>([LEN])?);
    for step in 0..STEPS {
        let mut slot = infeed.reserve(&shape)?;
        for (index, value) in slot.view::<&mut [f32]>()?.iter_mut().enumerate() {
            *value = (step + index) as f32;
        }
        slot.push()?;
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct Kernel(sys::CUfunction);

// SAFETY: the driver's handles may be used on any thread.
unsafe impl Send for Kernel {}

impl Kernel {
    /// Loads the kernel in an execution, where the GPU's context is current. It lasts as long as `gpu`.
    fn load(gpu: &Device) -> Result<Self> {
        let (sender, kernel) = mpsc::channel();
        let load = move |_: &Launch| {
            // SAFETY: the text ends in a zero.
            let module =
                unsafe { result::module::load_data(PTX.as_ptr().cast()) }.map_err(Error::other)?;
            // SAFETY: the module is loaded.
            let function = unsafe { result::module::get_function(module, c"accumulate".into()) };
            let _ = sender.send(Self(function.map_err(Error::other)?));
            Ok(())
        };
        gpu.execute("load").launch(load)?.wait()?;
        kernel.recv().map_err(Error::other)
    }

    /// Puts the kernel on the execution's stream, which already waits for the batch's upload.
    fn launch(self, launch: &Launch) -> Result<()> {
        let (mut total, mut batch) = (launch.outputs()[0].ptr(), launch.inputs()[0].ptr());
        let mut parameters: [*mut c_void; 2] = [(&raw mut total).cast(), (&raw mut batch).cast()];
        let (grid, block, stream) = (
            (BLOCKS, 1, 1),
            (THREADS, 1, 1),
            launch.stream().as_raw().cast(),
        );
        // SAFETY: these are the kernel's parameters, and both arrays have an element for each thread.
        unsafe { result::launch_kernel(self.0, grid, block, 0, stream, &mut parameters) }
            .map_err(Error::other)
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    fn check() {
        let expected = (0..LEN).map(|index| (STEPS * index + STEPS * (STEPS - 1) / 2) as f32);
        assert_eq!(run().unwrap(), expected.collect::<Vec<_>>());
    }

    #[test]
    fn the_sum_is_right_on_the_stand_in() {
        cuda_stand_in::run(check);
    }

    #[test]
    fn the_sum_is_right_on_a_gpu_if_there_is_one() {
        if roundel::device::cuda::device_count().unwrap() > 0 {
            check();
        }
    }
}
