//! Finds an MPI library.

use std::env;
use std::error::Error as _;
use std::ffi::{CStr, OsStr, c_int};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL};

use super::abi::Calls;
use crate::{Error, ErrorKind, Result};

/// MPICH's own ABI comes first. That is the one that mpi4py loads, so a later import shares the copy.
/// MPICH 5.0.1 has the last name.
const NAMES: [&str; 3] = [MPICH, "libmpi_abi.so.1", "libmpi_abi.so.0"];
const MPICH: &str = "libmpi.so.12";
const OLD_OPEN_MPI: &str = "libmpi.so.40";
const CHOICE: &str = "ROUNDEL_MPI_LIBRARY";
const ADVICE: &str = "ranks on several hosts need an MPI library with the ABI of MPICH or of MPI 5: \
    `pip install mpich` gives one, and so do `impi-rt` and Open MPI 6. Start the job with its mpiexec";

pub(super) enum Found {
    Standard(Calls<usize>),
    Mpich(Calls<c_int>),
}

struct Loaded {
    calls: Found,
    /// The first line of what it says of itself.
    description: String,
    path: PathBuf,
}

pub(super) fn find() -> Result<Found> {
    search().map(|library| library.calls)
}

/// The description of the library that [`find`] gives, and its path.
pub(crate) fn identify_mpi() -> Result<(String, PathBuf)> {
    search().map(|library| (library.description, library.path))
}

fn search() -> Result<Loaded> {
    // Two libraries cannot share one launcher, so one that the program has loaded comes first.
    let loaded = NAMES
        .iter()
        .filter_map(|name| load(name.as_ref(), libc::RTLD_NOLOAD).ok());
    let is_idle = |library: &Loaded| match &library.calls {
        Found::Standard(calls) => !calls.is_initialized(),
        Found::Mpich(calls) => !calls.is_initialized(),
    };
    if let Some(library) = loaded.min_by_key(is_idle) {
        return Ok(library);
    }
    if open(Path::new(OLD_OPEN_MPI), libc::RTLD_NOLOAD).is_ok() {
        return Err(unusable(&format!(
            "the program has loaded {OLD_OPEN_MPI}, which is older"
        )));
    }
    if let Some(path) = env::var_os(CHOICE).filter(|path| !path.is_empty()) {
        let failed = |cause| unusable(&format!("{CHOICE} is {}, but {cause}", path.display()));
        return load(Path::new(&path), 0).map_err(failed);
    }
    let beside = launcher_folder()
        .into_iter()
        .flat_map(|it| NAMES.map(|name| it.join(name)));
    let anywhere = NAMES[1..].iter().map(PathBuf::from);
    // Another library would abort the job as it started.
    let is_set = |name| env::var_os(name).is_some();
    let needs_open_mpi = is_set("OMPI_COMM_WORLD_RANK") && !is_set("PMI_FD") && !is_set("PMI_PORT");
    let mut reason = None;
    for path in beside.filter(|it| it.exists()).chain(anywhere) {
        let why = match load(&path, 0) {
            Ok(it) if !needs_open_mpi || it.description.contains("Open MPI") => return Ok(it),
            Ok(it) => format!("Open MPI started the job, but it is {}", it.description),
            Err(cause) => cause.to_string(),
        };
        reason.get_or_insert(format!("{} was tried, and {why}", path.display()));
    }
    Err(unusable(&format!(
        "{}. {CHOICE} can give a path",
        reason.unwrap_or_default()
    )))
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

fn load(path: &Path, flags: c_int) -> Result<Loaded> {
    /// `MPI_MAX_LIBRARY_VERSION_STRING`, in both ABIs.
    const LONGEST: usize = 8192;
    type Version = unsafe extern "C" fn(&mut c_int, &mut c_int) -> c_int;
    type Describe = unsafe extern "C" fn(*mut u8, &mut c_int) -> c_int;
    let (library, mut major, mut text) = (open(path, flags)?, -1, vec![0; LONGEST]);
    // SAFETY: that is the call's type in every ABI, and it may be made at any time.
    unsafe {
        if let Ok(version) = library.get::<Version>(b"MPI_Abi_get_version".as_slice()) {
            version(&mut major, &mut -1);
        }
    }
    let calls = match major {
        // SAFETY: it has said that it has the standard ABI.
        1 => Found::Standard(unsafe { Calls::find(&library) }?),
        // SAFETY: a library of that name has MPICH's ABI.
        _ if path.ends_with(MPICH) => Found::Mpich(unsafe { Calls::find(&library) }?),
        _ => {
            return Err(Error::other(
                "it does not have version 1 of the standard ABI",
            ));
        }
    };
    // SAFETY: that is the call's type, it may be made before MPI starts, and it has all the room
    // that it may use. `Dl_info` is valid as zeros, and its name lives as long as the library.
    let path = unsafe {
        let describe = library.get::<Describe>(b"MPI_Get_library_version".as_slice());
        let describe = *describe.map_err(|_| Error::other("it does not say what it is"))?;
        describe(text.as_mut_ptr(), &mut 0);
        let mut place: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(describe as *const _, &raw mut place);
        (!place.dli_fname.is_null()).then(|| CStr::from_ptr(place.dli_fname).to_bytes())
    };
    let line = text.split(|byte| b"\0\n".contains(byte)).next();
    let line = String::from_utf8_lossy(line.unwrap_or_default());
    Ok(Loaded {
        calls,
        description: line.split_whitespace().collect::<Vec<_>>().join(" "),
        path: OsStr::from_bytes(path.unwrap_or_default()).into(),
    })
}
