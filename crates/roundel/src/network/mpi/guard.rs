//! Makes each call into MPI, and sees that it returns.
//!
//! MPI's interface is not enough for that, so four of the library's habits are changed by
//! [redirecting](super::imports) a function. All but the last change only inside Roundel's own calls.
//!
//! - MPICH marks an error of the network as fatal, and then aborts the job whatever handler is set.
//! - It follows a null pointer if UCX refuses a send.
//! - libfabric connects inside a send if a connection has broken, and MPICH has it try for ever.
//! - `MPI_Finalize` turns MPICH's locks off before it runs any callback, with other threads inside.

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use super::abi::{Calls, Handle, ReportError, UcxSend};
use super::imports::redirect;
use crate::network::Counted;
use crate::wait::sync::Mutex;
use crate::{Error, ErrorKind, Result};

thread_local! {
    /// Inside a call of ours, how many more connections it may begin.
    static CONNECTS: Cell<Option<usize>> = const { Cell::new(None) };
    /// The status of a send that UCX has refused in it.
    static REFUSAL: Cell<Option<isize>> = const { Cell::new(None) };
}

static INSIDE: AtomicUsize = AtomicUsize::new(0);
static TURNS: OnceLock<Mutex<()>> = OnceLock::new();
static CLOSED: AtomicBool = AtomicBool::new(false);
static REPORT_ERROR: OnceLock<ReportError> = OnceLock::new();
static UCX_SEND: OnceLock<UcxSend> = OnceLock::new();

/// An error that belongs to the whole library can come back from any call.
pub(super) fn call<H: Handle>(
    calls: &Calls<H>,
    name: &str,
    connects: usize,
    call: impl FnOnce() -> c_int,
) -> Result<()> {
    let _turn = TURNS.get().map(Mutex::lock);
    let _inside = Counted::new(&INSIDE);
    check_open()?;
    let code = as_ours(connects, call);
    let refused = |status| {
        Error::new(
            ErrorKind::System,
            format!("{name} failed with code {status} from UCX"),
        )
    };
    (REFUSAL.take()).map_or_else(|| calls.check(name, code), |status| Err(refused(status)))
}

/// For the calls that start and end MPI.
pub(super) fn as_ours<T>(connects: usize, calls: impl FnOnce() -> T) -> T {
    CONNECTS.set(Some(connects));
    let outcome = calls();
    CONNECTS.set(None);
    outcome
}

pub(super) fn check_open() -> Result<()> {
    match CLOSED.load(SeqCst) {
        true => Err(Error::new(ErrorKind::Closed, "MPI has been finalised")),
        false => Ok(()),
    }
}

/// For a library that has stopped locking.
pub(super) fn take_turns() {
    TURNS.get_or_init(Mutex::default);
}

/// Allows no more calls. Returns false while some thread is still in one.
pub(super) fn close() -> bool {
    CLOSED.store(true, SeqCst);
    INSIDE.load(SeqCst) == 0
}

/// Call it again when MPI has loaded its providers. The program's calls of `MPI_Finalize` go to `finalise`.
pub(super) fn install<H: Handle>(calls: &Calls<H>, finalise: extern "C" fn() -> c_int) {
    let report = (calls.report_error).map(|it| *REPORT_ERROR.get_or_init(|| it) as usize);
    let ucx = (calls.ucx_send).map(|it| *UCX_SEND.get_or_init(|| it) as usize);
    let is_fabric =
        |file: &[u8]| file.ends_with(b"-fi.so") || file.windows(9).any(|it| it == b"libfabric");
    let choose = |file: &[u8], name: &[u8], address| match name {
        b"connect" if is_fabric(file) => Some(connect as *const () as usize),
        _ if Some(address) == ucx => Some(ucx_send as *const () as usize),
        _ if Some(address) == report => Some(report_error as *const () as usize),
        _ => (address == calls.finalize as usize).then_some(finalise as usize),
    };
    // SAFETY: each has the type of the one that it stands for, and does not unwind.
    unsafe { redirect(&choose) };
}

unsafe extern "C" fn report_error(comm: *mut c_void, call: *const c_char, code: c_int) -> c_int {
    match (CONNECTS.get(), REPORT_ERROR.get()) {
        // SAFETY: the arguments were meant for it.
        (None, Some(original)) => unsafe { original(comm, call, code) },
        _ => code,
    }
}

unsafe extern "C" fn ucx_send(to: usize, data: usize, len: usize, tag: u64, how: usize) -> isize {
    // SAFETY: the arguments were meant for it.
    let sent = UCX_SEND
        .get()
        .map_or(-1, |original| unsafe { original(to, data, len, tag, how) });
    if sent < 0 && CONNECTS.get().is_some() {
        REFUSAL.set(Some(sent));
        return 0;
    }
    sent
}

unsafe extern "C" fn connect(socket: c_int, to: *const libc::sockaddr, len: u32) -> c_int {
    if CONNECTS.replace(CONNECTS.get().map(|left| left.saturating_sub(1))) == Some(0) {
        // SAFETY: that is this thread's `errno`.
        unsafe { *libc::__errno_location() = libc::ECONNREFUSED };
        return -1;
    }
    // SAFETY: the arguments were meant for it.
    unsafe { libc::connect(socket, to, len) }
}
