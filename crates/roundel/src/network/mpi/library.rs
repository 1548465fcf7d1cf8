//! Finds an MPI library.

use std::env;
use std::error::Error as _;
use std::ffi::{CStr, OsStr, c_int};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL};

use super::abi::{Calls, Handle};
use crate::{Error, ErrorKind, Result};

const STANDARD: &str = "libmpi_abi.so.1";
const MPICH: &str = "libmpi.so.12";
const OLD_OPEN_MPI: &str = "libmpi.so.40";
const CHOICE: &str = "ROUNDEL_MPI_LIBRARY";
const ADVICE: &str = "ranks on several hosts need an MPI library with the standard ABI of MPI 5: \
    `pip install mpich` gives one, and so do `impi-rt` and Open MPI 6. Start the job with its mpiexec";

pub(super) enum Found {
    Standard(Calls<usize>),
    Mpich(Calls<c_int>),
}

/// Two libraries cannot share one launcher, so one that the program has loaded comes first.
pub(super) fn find() -> Result<Found> {
    // SAFETY: a library of each name has that ABI.
    let (standard, mpich) = unsafe { (loaded(STANDARD), loaded(MPICH)) };
    match (standard, mpich) {
        (Some(_), Some(mpich)) if mpich.is_initialized() => return Ok(Found::Mpich(mpich)),
        (Some(standard), _) => return Ok(Found::Standard(standard)),
        (None, Some(mpich)) => return Ok(Found::Mpich(mpich)),
        (None, None) => {}
    }
    if open(Path::new(OLD_OPEN_MPI), libc::RTLD_NOLOAD).is_ok() {
        return Err(unusable(&format!(
            "the program has loaded {OLD_OPEN_MPI}, which is older"
        )));
    }
    if let Some(path) = env::var_os(CHOICE).filter(|path| !path.is_empty()) {
        let failed = |cause| unusable(&format!("{CHOICE} is {}, but {cause}", path.display()));
        return load(Path::new(&path)).map_err(failed);
    }
    let folder = launcher_folder();
    let beside = |name| {
        folder
            .as_ref()
            .map(|it| it.join(name))
            .filter(|it| it.exists())
    };
    load(&beside(STANDARD).unwrap_or(STANDARD.into())).map_err(|cause| {
        match beside(MPICH)
            .or(beside(OLD_OPEN_MPI))
            .filter(|_| beside(STANDARD).is_none())
        {
            Some(older) => unusable(&format!("{} is older", older.display())),
            None => unusable(&format!("{cause}. {CHOICE} can give its path")),
        }
    })
}

/// The first line of the description of the library that [`find`] gives, and its path.
pub(crate) fn identify_mpi() -> Result<(String, PathBuf)> {
    /// `MPI_MAX_LIBRARY_VERSION_STRING`, in both ABIs.
    const LONGEST: usize = 8192;
    type Describe = unsafe extern "C" fn(*mut u8, &mut c_int) -> c_int;
    let loaded = |name: &OsStr| open(Path::new(name), libc::RTLD_NOLOAD);
    let library = match find()? {
        Found::Mpich(_) => loaded(MPICH.as_ref()),
        Found::Standard(_) => {
            loaded(STANDARD.as_ref()).or_else(|_| loaded(&env::var_os(CHOICE).unwrap_or_default()))
        }
    }?;
    let mut text = vec![0; LONGEST];
    // SAFETY: that is the call's type, it may be made before MPI starts, and it has all the room
    // that it may use. `Dl_info` is valid as zeros, and its name lives as long as the library.
    let path = unsafe {
        let describe = library.get::<Describe>(b"MPI_Get_library_version".as_slice());
        let describe = *describe.map_err(|_| unusable("it does not say what it is"))?;
        describe(text.as_mut_ptr(), &mut 0);
        let mut place: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(describe as *const _, &raw mut place);
        (!place.dli_fname.is_null()).then(|| CStr::from_ptr(place.dli_fname).to_bytes())
    };
    let line = text.split(|byte| b"\0\n".contains(byte)).next();
    let line = String::from_utf8_lossy(line.unwrap_or_default());
    let words: Vec<_> = line.split_whitespace().collect();
    Ok((
        words.join(" "),
        OsStr::from_bytes(path.unwrap_or_default()).into(),
    ))
}

fn unusable(why: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("{ADVICE}. Here {why}"))
}

/// Where the libraries are that go with the first `mpiexec` on the path.
fn launcher_folder() -> Option<PathBuf> {
    let path = env::var_os("PATH")?;
    let launcher = env::split_paths(&path).find_map(|it| it.join("mpiexec").canonicalize().ok())?;
    Some(launcher.parent()?.parent()?.join("lib"))
}

/// The library is never unloaded.
fn open(path: &Path, flags: c_int) -> Result<ManuallyDrop<Library>> {
    // SAFETY: an MPI library's initialisers are made to run in any program.
    match unsafe { Library::open(Some(path), RTLD_LAZY | RTLD_LOCAL | flags) } {
        Ok(library) => Ok(ManuallyDrop::new(library)),
        Err(cause) => {
            let reason = cause
                .source()
                .map_or(cause.to_string(), ToString::to_string);
            Err(Error::other(format!("it cannot be loaded: {reason}")))
        }
    }
}

/// # Safety
/// A library called `name` must have the ABI of `H`.
unsafe fn loaded<H: Handle>(name: &str) -> Option<Calls<H>> {
    let library = open(Path::new(name), libc::RTLD_NOLOAD).ok()?;
    // SAFETY: the caller's promise is the same.
    unsafe { Calls::find(&library) }.ok()
}

fn load(path: &Path) -> Result<Found> {
    type Version = unsafe extern "C" fn(&mut c_int, &mut c_int) -> c_int;
    let (library, mut major, mut minor) = (open(path, 0)?, -1, -1);
    // SAFETY: that is the call's type in every ABI, and it may be made at any time.
    unsafe {
        if let Ok(version) = library.get::<Version>(b"MPI_Abi_get_version".as_slice()) {
            version(&mut major, &mut minor);
        }
    }
    if major != 1 {
        return Err(Error::other("it does not have version 1 of that ABI"));
    }
    // SAFETY: it has said that it has the standard ABI.
    unsafe { Calls::find(&library) }.map(Found::Standard)
}
