//! What the back end asks of the driver, and what it does without one.

use roundel::Runtime;
use roundel::task::Pool;

use crate::*;

fn open(ordinal: usize) -> Result<Device> {
    Device::cuda(Pool::builder().workers(1).build()?.spawner())
        .ordinal(ordinal)
        .build()
}

#[test]
fn with_no_driver_asking_for_a_gpu_is_a_clear_error() {
    if cuda_stand_in::has_real_driver() {
        return println!("skipped: this machine has a driver");
    }
    assert_eq!(cuda::device_count().unwrap(), 0);
    assert_fails(open(0), ErrorKind::Unsupported, "libcuda");
    assert_fails(
        Runtime::builder().cuda_devices([0]).build(),
        ErrorKind::Unsupported,
        "libcuda",
    );
}

#[test]
fn an_absent_gpu_is_a_clear_error_and_skips_the_suite() {
    Setup::stand_in().with("devices 0").runs(1).run(|_| {
        assert_fails(open(0), ErrorKind::Unsupported, "");
        on_gpus_if_any(|_| panic!("there is no GPU to run on"));
    });
}

#[test]
fn a_broken_driver_is_an_error_and_fails_the_suite() {
    let broken = Setup::stand_in().with("fail cuInit 0 100 CUDA_ERROR_SYSTEM_DRIVER_MISMATCH");
    broken.runs(1).run(|_| {
        assert_fails(
            open(0),
            ErrorKind::Device,
            "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH",
        );
        assert!(std::panic::catch_unwind(|| on_gpus_if_any(|_| Ok(()))).is_err());
    });
}

#[test]
fn one_gpu_serves_two_devices_and_has_no_neighbour() {
    Setup::stand_in().with("devices 1").run(|_| {
        assert_fails(open(1), ErrorKind::Unsupported, "1");
        on_gpus_if_any(|rig| {
            let there = rig
                .scaled(&rig.first.copy_from(&[1u32])?, 2)?
                .copy_to(&rig.second)?;
            assert_eq!(values(&rig.scaled(&there, 2)?), [4]);
            collectives::all_reduce(&rig)
        });
    });
}

#[test]
fn counting_the_gpus_does_not_initialise_the_driver() {
    Setup::stand_in().with("devices 3").runs(1).run(|_| {
        assert_eq!(cuda::device_count().unwrap(), 3);
        assert_eq!(control::count("cuInit"), 0);
        let _gpu = open(2).unwrap();
        assert_eq!(cuda::device_count().unwrap(), 3);
    });
}

#[test]
fn a_count_is_right_if_another_thread_initialises_the_driver_meanwhile() {
    extern "C" fn initialise() {
        // SAFETY: the count has loaded the driver, and that is the call's type.
        unsafe {
            let driver = libloading::Library::new("libcuda.so.1").unwrap();
            let init = driver.get::<extern "C" fn(u32) -> u32>(b"cuInit".as_slice());
            assert_eq!(init.unwrap()(0), 0);
        }
    }
    Setup::stand_in().with("devices 3").runs(1).run(|_| {
        // SAFETY: the handler runs in this process, just before the fork.
        unsafe { libc::pthread_atfork(Some(initialise), None, None) };
        assert_eq!(cuda::device_count().unwrap(), 3);
    });
}

#[test]
fn the_child_that_counts_runs_none_of_the_programs_signal_handlers() {
    use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

    static PIPE: AtomicI32 = AtomicI32::new(-1);
    extern "C" fn handle(_: i32) {
        // SAFETY: the pipe is open, and the byte is static.
        unsafe { libc::write(PIPE.load(Relaxed), b"!".as_ptr().cast(), 1) };
    }
    extern "C" fn interrupt() {
        // SAFETY: the signal has a handler.
        unsafe { libc::raise(libc::SIGUSR1) };
    }
    Setup::stand_in().with("devices 3").runs(1).run(|_| {
        let (reader, writer) = std::io::pipe().unwrap();
        PIPE.store(std::os::fd::AsRawFd::as_raw_fd(&writer), Relaxed);
        // SAFETY: both handlers make only calls that are safe after a signal or a fork.
        unsafe {
            libc::signal(libc::SIGUSR1, handle as *const () as usize);
            libc::pthread_atfork(None, None, Some(interrupt));
        }
        assert_eq!(cuda::device_count().unwrap(), 3);
        interrupt();
        drop(writer);
        assert_eq!(std::io::read_to_string(reader).unwrap(), "!");
    });
}

#[test]
#[ignore = "it takes the 30 seconds for which a child is awaited"]
fn a_stuck_child_is_given_up_however_many_signals_come() {
    extern "C" fn ignore(_: i32) {}
    extern "C" fn stick() {
        std::thread::sleep(Duration::from_secs(60));
    }
    Setup::stand_in().with("devices 3").runs(1).run(|_| {
        // SAFETY: both handlers make only calls that are safe after a signal or a fork.
        unsafe {
            libc::signal(libc::SIGUSR1, ignore as *const () as usize);
            libc::pthread_atfork(None, None, Some(stick));
        }
        let (start, counting) = (Instant::now(), std::thread::spawn(cuda::device_count));
        while !counting.is_finished() {
            let thread = std::os::unix::thread::JoinHandleExt::as_pthread_t(&counting);
            // SAFETY: the thread has not been joined.
            unsafe { libc::pthread_kill(thread as _, libc::SIGUSR1) };
            std::thread::sleep(Duration::from_millis(100));
        }
        assert_eq!(counting.join().unwrap().unwrap(), 3);
        assert!(start.elapsed() < Duration::from_secs(50));
    });
}

#[test]
fn the_compute_stream_outlives_its_device_and_serves_the_next() {
    let compute_stream = |gpu: &Device| {
        let (sender, stream) = std::sync::mpsc::channel();
        let tell = move |launch: &cuda::Launch| sender.send(launch.stream()).map_err(Error::other);
        gpu.execute("tell").launch(tell).unwrap().wait().unwrap();
        stream.recv().unwrap()
    };
    Setup::stand_in().runs(1).run(|_| {
        let pool = Pool::builder().workers(1).build().unwrap();
        let open = |ordinal| {
            Device::cuda(pool.spawner())
                .ordinal(ordinal)
                .build()
                .unwrap()
        };
        let first = compute_stream(&open(0));
        eventually("the device has gone", || control::count("streams") == 1);

        let (other, next, beside) = (open(1), open(0), open(0));
        let streams = [&other, &next, &beside].map(compute_stream);
        assert_eq!(streams.map(|it| it == first), [false, true, false]);
    });
}

/// How many waits [`pipeline`] needs.
const WAITS: u64 = 5;

/// Queues all of a pipeline while the GPUs stand still, which shows that the host waits for none of it.
fn pipeline(rig: &Rig) -> Result<()> {
    let (infeed, outfeed) = (&rig.runtime.infeeds()[0], &rig.runtime.outfeeds()[1]);
    let updated = control::holding(|| {
        infeed.push_slice(&shape("u32[2]"), &[1u32, 2])?;
        let batch = infeed.pop()?.unwrap();
        // The kernel waits for the upload, the copy for the kernel, the next kernel for the copy,
        // and the download for that.
        let doubled = rig.scaled(&batch, 2)?;
        outfeed.push(&rig.scaled(&doubled.copy_to(&rig.second)?, 2)?)?;
        // The donation waits for the copy, which reads on another stream.
        let updated = rig.add(&doubled, &rig.scaled(&doubled, 2)?)?;
        let queued = || ["cuLaunchKernel", "cuMemcpyDtoHAsync_v2"].map(control::count);
        eventually("all is queued", || queued() == [4, 1]);
        Ok::<_, Error>(updated)
    })?;
    assert_eq!(control::count("cuStreamWaitEvent"), WAITS);
    assert_eq!(values(&outfeed.pop()?.unwrap()), [4, 8]);
    assert_eq!(values(&updated), [6, 12]);
    Ok(())
}

#[test]
fn streams_are_ordered_on_the_gpu_without_the_host() {
    on_stand_in(|rig| {
        pipeline(&rig)?;
        assert_eq!(
            ["cuStreamSynchronize", "cuCtxSynchronize"].map(control::count),
            [0, 0]
        );
        Ok(())
    });
}

#[test]
fn the_stand_in_catches_the_removal_of_any_one_stream_wait() {
    Setup::stand_in()
        .runs(WAITS)
        .catches("race: nothing orders", |wait| {
            let rig = Rig::cuda([0, 1]).unwrap();
            control::drop_waits(wait, 1);
            pipeline(&rig).unwrap();
        });
}
