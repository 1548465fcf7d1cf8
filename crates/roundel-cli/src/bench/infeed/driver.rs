//! The driver's calls that the benchmark makes itself, from the library that Roundel opens.

use cudarc::driver::sys::{self, CUdeviceptr, CUfunction, CUmodule, CUresult, CUstream};
use libloading::Library;
use roundel::{Error, ErrorKind, Result};
use std::ffi::{CStr, c_char, c_uint, c_void};

macro_rules! entry_points {
    ($($name:ident($($type:ty),*);)*) => {
        #[allow(non_snake_case, reason = "the driver's names")]
        #[derive(Clone, Copy)]
        pub(super) struct Driver {
            $(pub(super) $name: unsafe extern "C" fn($($type),*) -> Status,)*
        }

        $(const _: unsafe fn($($type),*) -> CUresult = sys::$name;)*

        impl Driver {
            pub(super) fn load() -> Result<Self> {
                // SAFETY: a library of that name is the driver, which may be loaded at any time.
                let library = unsafe { Library::new(roundel::__private::CUDA_LIBRARY) };
                let library = std::mem::ManuallyDrop::new(library.map_err(Error::other)?);
                Ok(Self {$(
                    // SAFETY: the signature is that of cudarc's binding, and the library stays loaded.
                    $name: *unsafe { library.get(stringify!($name).as_bytes()) }.map_err(Error::other)?,
                )*})
            }
        }
    };
}

entry_points! {
    cuGetErrorName(CUresult, *mut *const c_char);
    cuModuleLoadData(*mut CUmodule, *const c_void);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuStreamSynchronize(CUstream);
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    cuLaunchKernel(
        CUfunction, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, CUstream,
        *mut *mut c_void, *mut *mut c_void
    );
}

/// A `CUresult`, of any value.
#[must_use]
#[repr(transparent)]
pub(super) struct Status(u32);

impl Driver {
    pub(super) fn check(&self, Status(code): Status) -> Result<()> {
        type Describe<Code> = unsafe extern "C" fn(Code, *mut *const c_char) -> Status;
        if code == 0 {
            return Ok(());
        }
        let mut text = std::ptr::null();
        // SAFETY: the enum is a `u32`, and the driver takes any value. On success it gives a static string.
        let name = unsafe {
            let name =
                std::mem::transmute::<Describe<CUresult>, Describe<u32>>(self.cuGetErrorName);
            (name(code, &raw mut text).0 == 0 && !text.is_null()).then(|| CStr::from_ptr(text))
        };
        let name = name.map_or(format!("error {code}").into(), CStr::to_string_lossy);
        Err(Error::new(
            ErrorKind::Device,
            format!("the CUDA driver gave {name}"),
        ))
    }
}
