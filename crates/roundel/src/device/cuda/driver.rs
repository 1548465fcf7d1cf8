//! The driver library, loaded when it is first needed, and its errors.
//!
//! cudarc's bindings check our signatures at compile time. The calls go through a table of our own,
//! for three reasons. cudarc prefers `libcuda.so`, which is often the toolkit's stub. It panics on a
//! missing symbol. And it returns a status as an enum, which a newer driver's unknown code would make
//! undefined.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::null;
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUcontext, CUdevice, CUdeviceptr, CUevent, CUresult, CUstream};
use libloading::Library;

use super::child::ask_child;
use crate::error::{Error, ErrorKind, Result};

/// The name that only the driver installs, and by which the CUDA runtime opens it too.
pub(crate) const CUDA_LIBRARY: &str = if cfg!(windows) {
    "nvcuda.dll"
} else {
    "libcuda.so.1"
};

const SUCCESS: u32 = CUresult::CUDA_SUCCESS as u32;
const OUT_OF_MEMORY: u32 = CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32;
const NOT_INITIALIZED: u32 = CUresult::CUDA_ERROR_NOT_INITIALIZED as u32;
const NO_DEVICE: u32 = CUresult::CUDA_ERROR_NO_DEVICE as u32;
/// The toolkit has a library of the same name to link against, which does nothing.
const STUB_LIBRARY: u32 = CUresult::CUDA_ERROR_STUB_LIBRARY as u32;

macro_rules! entry_points {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        #[allow(non_snake_case, reason = "the driver's names")]
        pub(super) struct Driver {
            $($name: unsafe extern "C" fn($($type),*) -> u32,)*
            library: Library,
        }

        $(const _: unsafe fn($($type),*) -> CUresult = sys::$name;)*

        #[allow(non_snake_case, reason = "the driver's names")]
        impl Driver {
            /// # Safety
            ///
            /// `library` is the driver.
            unsafe fn resolve(library: Library) -> Result<Self> {
                Ok(Self {$(
                    // SAFETY: the signature is that of cudarc's binding, whose status is a `u32`.
                    $name: *unsafe { library.get(stringify!($name).as_bytes()) }
                        .map_err(|_| missing(stringify!($name)))?,
                )* library })
            }

            $(
                /// # Safety
                ///
                /// As the driver documents for this call.
                #[allow(dead_code, reason = "a few are called for their bare status")]
                pub(super) unsafe fn $name(&self, $($argument: $type),*) -> Result<()> {
                    // SAFETY: the caller's promise.
                    self.check(stringify!($name), unsafe { (self.$name)($($argument),*) })
                }
            )*
        }
    };
}

entry_points! {
    cuInit(flags: c_uint);
    cuGetErrorName(status: CUresult, text: *mut *const c_char);
    cuGetErrorString(status: CUresult, text: *mut *const c_char);
    cuDeviceGetCount(count: *mut c_int);
    cuDeviceGet(device: *mut CUdevice, ordinal: c_int);
    cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: CUdevice);
    cuDevicePrimaryCtxRelease_v2(device: CUdevice);
    cuCtxPushCurrent_v2(context: CUcontext);
    cuCtxPopCurrent_v2(context: *mut CUcontext);
    cuCtxSynchronize();
    cuCtxEnablePeerAccess(peer: CUcontext, flags: c_uint);
    cuStreamCreate(stream: *mut CUstream, flags: c_uint);
    cuStreamDestroy_v2(stream: CUstream);
    cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint);
    cuEventCreate(event: *mut CUevent, flags: c_uint);
    cuEventDestroy_v2(event: CUevent);
    cuEventRecord(event: CUevent, stream: CUstream);
    cuEventSynchronize(event: CUevent);
    cuMemAlloc_v2(start: *mut CUdeviceptr, len: usize);
    cuMemFree_v2(start: CUdeviceptr);
    cuMemHostAlloc(start: *mut *mut c_void, len: usize, flags: c_uint);
    cuMemFreeHost(start: *mut c_void);
    cuMemsetD8Async(to: CUdeviceptr, value: u8, len: usize, stream: CUstream);
    cuMemcpyHtoDAsync_v2(to: CUdeviceptr, from: *const c_void, len: usize, stream: CUstream);
    cuMemcpyDtoHAsync_v2(to: *mut c_void, from: CUdeviceptr, len: usize, stream: CUstream);
    cuMemcpyDtoDAsync_v2(to: CUdeviceptr, from: CUdeviceptr, len: usize, stream: CUstream);
    cuMemcpyPeerAsync(
        to: CUdeviceptr,
        to_context: CUcontext,
        from: CUdeviceptr,
        from_context: CUcontext,
        len: usize,
        stream: CUstream
    );
}

/// `cuGetErrorName` or `cuGetErrorString`.
type Describe<Status> = unsafe extern "C" fn(Status, *mut *const c_char) -> u32;

impl Driver {
    /// The initialised driver. It is [`ErrorKind::Unsupported`] if there is none, or it has no GPU.
    pub(super) fn get() -> Result<&'static Self> {
        let driver = Self::load()?;
        // SAFETY: it takes no pointer, and may be repeated.
        driver.check_init(unsafe { (driver.cuInit)(0) })?;
        Ok(driver)
    }

    /// The driver, which may not have been initialised.
    fn load() -> Result<&'static Self> {
        static DRIVER: OnceLock<Driver> = OnceLock::new();
        if let Some(driver) = DRIVER.get() {
            return Ok(driver);
        }
        // SAFETY: a library of that name is the driver, which may be loaded at any time.
        let library = (!cfg!(miri)).then(|| unsafe { Library::new(CUDA_LIBRARY) });
        let Some(Ok(library)) = library else {
            let message = format!(
                "CUDA is not available: the NVIDIA driver's library, {CUDA_LIBRARY}, was not found"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        };
        // SAFETY: as above.
        let driver = unsafe { Self::resolve(library) }?;
        Ok(DRIVER.get_or_init(|| driver))
    }

    fn check_init(&self, status: u32) -> Result<()> {
        if let NO_DEVICE | STUB_LIBRARY = status {
            let message = format!("CUDA is not available: {}", self.error("cuInit", status));
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        self.check("cuInit", status)
    }

    /// Counts the GPUs without initialising the driver here, after which no forked child could use it.
    pub(super) fn count_without_init() -> Result<usize> {
        let driver = Self::load()?;
        let count = || {
            let mut count = 0;
            // SAFETY: the pointer is to a local.
            let status = unsafe { (driver.cuDeviceGetCount)(&raw mut count) };
            (status, u32::try_from(count).unwrap_or(0))
        };
        let init_and_count = || {
            // SAFETY: it takes no pointer, and may be repeated.
            let (initialised, (counted, count)) = (unsafe { (driver.cuInit)(0) }, count());
            [initialised, counted, count]
        };
        let [initialised, counted, count] = match count() {
            // If another thread initialises the driver before the fork, the child cannot use it.
            (NOT_INITIALIZED, _) => ask_child(init_and_count)
                .filter(|answer| {
                    !matches!(
                        answer,
                        [NOT_INITIALIZED, ..] | [SUCCESS, NOT_INITIALIZED, _]
                    )
                })
                .unwrap_or_else(init_and_count),
            _ => init_and_count(),
        };
        driver.check_init(initialised)?;
        driver.check("cuDeviceGetCount", counted)?;
        Ok(count as usize)
    }

    pub(super) fn device_count(&self) -> Result<usize> {
        let mut count = 0;
        // SAFETY: the pointer is to a local.
        unsafe { self.cuDeviceGetCount(&raw mut count) }?;
        Ok(usize::try_from(count).unwrap_or(0))
    }

    /// Major and minor. Nothing else needs this call, so a driver may lack it.
    #[cfg(not(roundel_loom))]
    pub(super) fn version(&self) -> Option<(u32, u32)> {
        type Call = unsafe extern "C" fn(&mut c_int) -> u32;
        let mut version = 0;
        // SAFETY: that is the call's type.
        let status = unsafe {
            let call = self.library.get::<Call>(b"cuDriverGetVersion".as_slice());
            call.ok()?(&mut version)
        };
        let version = u32::try_from(version).ok().filter(|_| status == SUCCESS)?;
        Some((version / 1000, version % 1000 / 10))
    }

    #[inline]
    fn check(&self, call: &str, status: u32) -> Result<()> {
        match status {
            SUCCESS => Ok(()),
            _ => Err(self.error(call, status)),
        }
    }

    #[cold]
    fn error(&self, call: &str, status: u32) -> Error {
        let name =
            describe(self.cuGetErrorName, status).unwrap_or_else(|| format!("error {status}"));
        let message = match describe(self.cuGetErrorString, status) {
            Some(meaning) => format!("{call} gave {name}: {meaning}"),
            None => format!("{call} gave {name}"),
        };
        match status {
            OUT_OF_MEMORY => Error::new(ErrorKind::OutOfMemory, message),
            _ => Error::new(ErrorKind::Device, message),
        }
    }
}

fn describe(call: Describe<CUresult>, status: u32) -> Option<String> {
    let mut text = null();
    // SAFETY: the enum is a `u32`, and the driver takes any value. On success it gives a static string.
    unsafe {
        let call = std::mem::transmute::<Describe<CUresult>, Describe<u32>>(call);
        (call(status, &raw mut text) == SUCCESS && !text.is_null())
            .then(|| CStr::from_ptr(text).to_string_lossy().into_owned())
    }
}

fn missing(symbol: &str) -> Error {
    let message = format!("the CUDA driver is too old or damaged: it has no {symbol}");
    Error::new(ErrorKind::Device, message)
}
