//! A driver's errors fail what depends on them, and hang nothing.

use cudarc::driver::sys::CUresult::{self, CUDA_ERROR_ECC_UNCORRECTABLE, CUDA_ERROR_UNKNOWN};

use crate::*;

/// A little of everything. Wrong data is a panic, and never an error.
fn workload(rig: &Rig) -> Result<()> {
    let x = rig.first.copy_from(&[1u32, 2])?;
    let there = rig.scaled(&x, 2)?.copy_to(&rig.second)?;
    let sum = rig.add(rig.scaled(&there, 2)?, &there.copy_to(&rig.second)?)?;
    assert_eq!(sum.copy_to(&rig.host)?.to_vec::<u32>()?, [6, 12]);
    feeds::stream(rig, 2)?;
    collectives::all_reduce(rig)
}

/// Requires success, or the driver's message.
fn unless<T>(error: CUresult, outcome: Result<T>) -> Option<T> {
    let check = |failure: Error| {
        assert!(
            failure.to_string().contains(&format!("{error:?}")),
            "{failure:?}"
        )
    };
    outcome.map_err(check).ok()
}

/// Fails the first call of a function in one run, the second in the next, and so on. Such an error
/// is not sticky, so the devices must work afterwards, and free what they took.
fn each_call_fails(function: &str) {
    Setup::stand_in().sweep(|skip| {
        control::fail(function, skip, 1, CUDA_ERROR_UNKNOWN);
        if let Some(rig) = unless(CUDA_ERROR_UNKNOWN, Rig::cuda([0, 1])) {
            unless(CUDA_ERROR_UNKNOWN, workload(&rig));
            if control::count("injected") > 0 {
                workload(&rig).unwrap();
            }
        }
        // Nothing can be freed without the context.
        if function != "cuCtxPushCurrent_v2" {
            assert_nothing_is_left();
        }
    });
}

macro_rules! each_call_fails {
    ($($test:ident: $function:literal;)*) => {$(
        #[test]
        fn $test() {
            each_call_fails($function);
        }
    )*};
}

each_call_fails! {
    retaining_a_context_fails: "cuDevicePrimaryCtxRetain";
    making_a_context_current_fails: "cuCtxPushCurrent_v2";
    creating_a_stream_fails: "cuStreamCreate";
    creating_an_event_fails: "cuEventCreate";
    recording_an_event_fails: "cuEventRecord";
    waiting_on_a_stream_fails: "cuStreamWaitEvent";
    waiting_on_the_host_fails: "cuEventSynchronize";
    allocating_fails: "cuMemAlloc_v2";
    pinning_fails: "cuMemHostAlloc";
    zeroing_fails: "cuMemsetD8Async";
    an_upload_fails: "cuMemcpyHtoDAsync_v2";
    a_download_fails: "cuMemcpyDtoHAsync_v2";
    a_copy_on_one_gpu_fails: "cuMemcpyDtoDAsync_v2";
    a_copy_between_gpus_fails: "cuMemcpyPeerAsync";
    a_launch_fails: "cuLaunchKernel";
    enabling_peer_access_fails: "cuCtxEnablePeerAccess";
}

#[test]
fn a_gpu_faults_in_any_operation() {
    Setup::stand_in().sweep(|skip| {
        let rig = Rig::cuda([0, 1]).unwrap();
        control::fail("operations", skip, 1, CUDA_ERROR_ECC_UNCORRECTABLE);
        let outcome = unless(CUDA_ERROR_ECC_UNCORRECTABLE, workload(&rig));
        // The workload's results depend on all of its operations.
        assert_eq!(outcome.is_none(), control::count("injected") > 0);
    });
}

#[test]
fn a_fault_reaches_work_that_was_queued_on_another_gpu_and_spares_the_rest() {
    cuda_stand_in::run(|| {
        let rig = Rig::cuda([0, 1]).unwrap();
        let (dependent, independent) = control::holding(|| {
            let lost = rig
                .scaled(&rig.first.copy_from(&[1u32]).unwrap(), 2)
                .unwrap();
            let dependent = rig.scaled(&lost.copy_to(&rig.second).unwrap(), 2).unwrap();
            let independent = rig
                .scaled(&rig.second.copy_from(&[1u32]).unwrap(), 2)
                .unwrap();
            eventually("all is queued", || control::count("cuLaunchKernel") == 3);
            control::fault(0, CUDA_ERROR_ECC_UNCORRECTABLE);
            (dependent, independent)
        });
        assert_fails(
            dependent.to_vec::<u32>(),
            ErrorKind::Device,
            "uncorrectable ECC error",
        );
        assert_eq!(values(&independent), [2]);
    });
}

/// Faults the first GPU with a kernel, while a result, a read, both feeds and a sender depend on it.
fn a_kernel_faults(rig: Rig) -> Result<()> {
    let (infeed, item) = (
        Feed::infeed(&rig.first).budget(64).build()?,
        shape("u32[16]"),
    );
    let (outfeed, kernel) = (&rig.runtime.outfeeds()[0], rig.kernel(&rig.first).unwrap());
    infeed.push_slice(&item, &[1u32; 16])?;
    let batch = infeed.pop()?.unwrap();
    let busy = rig::Busy::reading(&batch)?;
    let execution = rig.first.execute("stray").read(&batch).output(&item);
    let lost = execution
        .launch(move |launch: &cuda::Launch| kernel.launch(launch.stream().as_raw(), 0, 0, 1, 1))?;
    let (later, read) = (rig.scaled(&lost, 2)?, lost.start_read([0u32; 16]));
    outfeed.push(&later)?;
    drop(batch);
    std::thread::scope(|scope| {
        let next = scope.spawn(|| {
            infeed.push_slice(&item, &[2u32; 16])?;
            infeed.pop()?.unwrap().ready()?.wait()
        });
        eventually("the sender blocks", || infeed.stats().blocked_senders == 1);
        drop(busy);
        let message = "an illegal memory access was encountered";
        assert_fails(lost.ready()?.wait(), ErrorKind::Device, message);
        assert_fails(later.to_vec::<u32>(), ErrorKind::Device, message);
        assert_fails(read.wait(), ErrorKind::Device, message);
        assert_fails(outfeed.pop(), ErrorKind::Device, message);
        assert_fails(next.join().unwrap(), ErrorKind::Device, message);
        let fresh = rig.first.copy_from(&[1u32]).and_then(|x| x.to_vec::<u32>());
        assert_fails(fresh, ErrorKind::Device, message);
        Ok(())
    })
}

mod a_kernel_faults {
    use super::*;

    // A ruined context frees nothing, so this does not look for leaks.
    #[test]
    fn stand_in() {
        cuda_stand_in::run(|| on_gpus_if_any(a_kernel_faults));
    }

    #[test]
    fn real() {
        Setup::real().run(|_| on_gpus_if_any(a_kernel_faults));
    }
}
