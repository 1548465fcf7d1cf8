//! What the library detects of the machine. This is `roundel info` as data.

use std::path::PathBuf;

use crate::Result;
use crate::device::cuda;

/// The machine, as this process sees it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Platform {
    /// How many workers a pool has by default, given the affinity and the quota.
    pub usable_cores: usize,
    /// The cores that the affinity allows. Linux only.
    pub allowed_cores: Option<usize>,
    /// How many cores' worth of time the control group gives, if that is limited.
    pub core_quota: Option<f64>,
    /// The instruction set of the reduction kernels: `AVX-512`, `AVX2`, `NEON` or `portable`.
    pub simd: &'static str,
    /// The CUDA driver, or why there is none to use.
    pub cuda: Result<CudaDriver>,
    /// The MPI library that a job on several hosts would use, or why there is none.
    pub mpi: Result<MpiLibrary>,
}

/// NVIDIA's driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CudaDriver {
    /// The latest version of CUDA that it supports, major and minor, if it says.
    pub version: Option<(u32, u32)>,
    /// How many GPUs it shows this process.
    pub devices: usize,
}

/// A library that implements MPI.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MpiLibrary {
    /// The first line of its own description.
    pub version: String,
    /// Where it was loaded from.
    pub path: PathBuf,
}

impl Platform {
    /// Loads the CUDA driver and the MPI library, if there are any. It starts CUDA, but not MPI.
    pub fn detect() -> Self {
        let driver = |(version, devices)| CudaDriver { version, devices };
        #[cfg(target_os = "linux")]
        let (allowed_cores, core_quota, mpi) = (
            (rustix::thread::sched_getaffinity(None).ok()).map(|cores| cores.count() as usize),
            crate::collective::join::limits::core_quota(),
            crate::network::mpi::identify_mpi(),
        );
        #[cfg(not(target_os = "linux"))]
        let (allowed_cores, core_quota, mpi) = (
            None,
            None,
            Err(crate::Error::new(
                crate::ErrorKind::Unsupported,
                "groups of processes need Linux",
            )),
        );
        Self {
            usable_cores: crate::wait::usable_cores(),
            allowed_cores,
            core_quota,
            simd: crate::tensor::simd_path(),
            cuda: cuda::identify().map(driver),
            mpi: mpi.map(|(version, path)| MpiLibrary { version, path }),
        }
    }
}
