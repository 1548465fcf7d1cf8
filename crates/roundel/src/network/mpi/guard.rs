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
use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use super::abi::{Calls, Handle};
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
static USES_UCX: AtomicBool = AtomicBool::new(false);
static ORIGINALS: OnceLock<Originals> = OnceLock::new();

/// Those of [`Calls::inner`].
#[repr(C)]
struct Originals {
    report_error: Option<unsafe extern "C" fn(usize, usize, c_int) -> c_int>,
    /// It gives a request, 0 if the send has ended, or a negative status.
    ucx_send: Option<unsafe extern "C" fn(usize, usize, usize, u64, usize) -> isize>,
    ucx_progress: Option<unsafe extern "C" fn(usize) -> u32>,
}

/// An error that belongs to the whole library can come back from any call.
pub(super) fn call<H: Handle>(
    calls: &Calls<H>,
    name: &str,
    connects: usize,
    call: impl FnOnce() -> c_int,
) -> Result<()> {
    let _turn = TURNS.get().map(Mutex::lock);
    let _inside = enter();
    check_open()?;
    REFUSAL.set(None);
    calls.check(name, as_ours(connects, call))
}

/// Whether UCX has refused a send in this thread's last call. In any but a send, that may be the program's.
pub(super) fn check_not_refused() -> Result<()> {
    let refused = |status| {
        Error::new(
            ErrorKind::System,
            format!("MPI_Isend failed with code {status} from UCX"),
        )
    };
    REFUSAL.take().map(refused).map_or(Ok(()), Err)
}

/// Keeps MPI from being finalised until the result is dropped.
pub(super) fn enter() -> impl Sized {
    Counted::new(&INSIDE)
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

/// Whether a call of ours has been seen to use UCX. A library may be built with it, and choose another.
pub(super) fn uses_ucx() -> bool {
    USES_UCX.load(SeqCst)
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
    // SAFETY: those are the types of the functions, in every library that has them.
    ORIGINALS.get_or_init(|| unsafe { std::mem::transmute(calls.inner) });
    let ours = [report_error as *const (), ucx_send as _, ucx_progress as _];
    let is_fabric = |path: &[u8]| {
        let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or(path);
        name.ends_with(b"-fi.so") || name.starts_with(b"libfabric")
    };
    let choose = |file: &[u8], name: &[u8], address| match name {
        b"connect" if is_fabric(file) => Some(connect as *const () as usize),
        _ if address == calls.finalize as usize => Some(finalise as usize),
        _ => (calls.inner.iter().position(|&it| it != 0 && it == address))
            .map(|it| ours[it] as usize),
    };
    // SAFETY: each has the type of the one that it stands for, and does not unwind.
    unsafe { redirect(&choose) };
}

unsafe extern "C" fn report_error(comm: usize, call: usize, code: c_int) -> c_int {
    let original = ORIGINALS
        .wait()
        .report_error
        .filter(|_| CONNECTS.get().is_none());
    // SAFETY: the arguments were meant for it.
    original.map_or(code, |original| unsafe { original(comm, call, code) })
}

unsafe extern "C" fn ucx_send(to: usize, data: usize, len: usize, tag: u64, how: usize) -> isize {
    // SAFETY: the arguments were meant for it.
    let sent = (ORIGINALS.wait().ucx_send).map_or(-1, |it| unsafe { it(to, data, len, tag, how) });
    if sent < 0 && CONNECTS.get().is_some() {
        REFUSAL.set(Some(sent));
        return 0;
    }
    sent
}

unsafe extern "C" fn ucx_progress(worker: usize) -> u32 {
    if !uses_ucx() && CONNECTS.get().is_some() {
        USES_UCX.store(true, SeqCst);
    }
    // SAFETY: the argument was meant for it.
    (ORIGINALS.wait().ucx_progress).map_or(0, |original| unsafe { original(worker) })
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
