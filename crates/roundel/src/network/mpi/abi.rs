//! The few MPI calls that the engine makes, looked up at run time.
//!
//! The standard ABI of MPI 5 is the one that is looked for. That of MPICH and its relatives differs
//! only in its constants and the width of its handles, and serves if the program has loaded it.

use std::ffi::{c_char, c_int, c_void};

use libloading::os::unix::Library;

use crate::{Error, ErrorKind, Result};

/// The type of every handle in one ABI, and its constants.
pub(super) trait Handle: Copy + Default + Eq + Send + Sync + 'static {
    const WORLD: Self;
    const SELF: Self;
    const BYTE: Self;
    const ANY_SOURCE: c_int;
    const ANY_TAG: c_int;
    const THREAD_MULTIPLE: c_int;
    /// Where a [`Status`] has its source. The tag follows.
    const SOURCE: usize;
}

/// The standard ABI, whose handles are pointers that are never followed.
impl Handle for usize {
    const WORLD: Self = 0x101;
    const SELF: Self = 0x102;
    const BYTE: Self = 0x247;
    const ANY_SOURCE: c_int = -1;
    const ANY_TAG: c_int = -2;
    const THREAD_MULTIPLE: c_int = 4096;
    const SOURCE: usize = 0;
}

/// The ABI of MPICH.
impl Handle for c_int {
    const WORLD: Self = 0x4400_0000;
    const SELF: Self = 0x4400_0001;
    const BYTE: Self = 0x4c00_010d;
    const ANY_SOURCE: c_int = -2;
    const ANY_TAG: c_int = -1;
    const THREAD_MULTIPLE: c_int = 3;
    const SOURCE: usize = 2;
}

/// Long enough for either ABI.
pub(super) type Status = [c_int; 8];

pub(super) type DeleteAttribute<H> = extern "C" fn(H, c_int, *mut c_void, *mut c_void) -> c_int;

/// Functions that some libraries call, which the [guard](super::guard) stands in for.
const INNER: [&str; 3] = [
    "MPIR_Err_return_comm",
    "ucp_tag_send_nbx",
    "ucp_worker_progress",
];

macro_rules! calls {
    ($($field:ident = $symbol:literal ($($argument:ty),*);)*) => {
        /// Each returns 0, or an error code.
        pub(super) struct Calls<H: Handle> {
            $(pub(super) $field: unsafe extern "C" fn($($argument),*) -> c_int,)*
            /// The addresses of [`INNER`], or 0.
            pub(super) inner: [usize; 3],
        }

        impl<H: Handle> Calls<H> {
            /// # Safety
            /// `library` must have the ABI of `H`, and must never be unloaded.
            pub(super) unsafe fn find(library: &Library) -> Result<Self> {
                let missing = |symbol| Error::new(ErrorKind::Unsupported, format!("it has no {symbol}"));
                Ok(Self {
                    // SAFETY: these are the types that the standard gives the calls.
                    $($field: *unsafe { library.get($symbol.as_bytes()) }.map_err(|_| missing($symbol))?,)*
                    // SAFETY: any symbol has an address.
                    inner: INNER.map(|name| unsafe { library.get::<usize>(name) }.map_or(0, |it| *it)),
                })
            }
        }
    };
}

calls! {
    initialized = "MPI_Initialized" (&mut c_int);
    finalized = "MPI_Finalized" (&mut c_int);
    init_thread = "MPI_Init_thread" (*mut c_void, *mut c_void, c_int, &mut c_int);
    query_thread = "MPI_Query_thread" (&mut c_int);
    finalize = "MPI_Finalize" ();
    error_string = "MPI_Error_string" (c_int, *mut c_char, &mut c_int);
    rank = "MPI_Comm_rank" (H, &mut c_int);
    size = "MPI_Comm_size" (H, &mut c_int);
    duplicate = "MPI_Comm_dup" (H, &mut H);
    create_error_handler = "MPI_Comm_create_errhandler" (extern "C" fn(*mut H, *mut c_int), &mut H);
    set_error_handler = "MPI_Comm_set_errhandler" (H, H);
    create_key = "MPI_Comm_create_keyval" (*const c_void, DeleteAttribute<H>, &mut c_int, *mut c_void);
    set_attribute = "MPI_Comm_set_attr" (H, c_int, *mut c_void);
    start_send = "MPI_Isend" (*const u8, c_int, H, c_int, c_int, H, &mut H);
    start_receive = "MPI_Irecv" (*mut u8, c_int, H, c_int, c_int, H, &mut H);
    probe = "MPI_Iprobe" (c_int, c_int, H, &mut c_int, &mut Status);
    cancel = "MPI_Cancel" (&mut H);
    test_any = "MPI_Testany" (c_int, *mut H, &mut c_int, &mut c_int, &mut Status);
    test = "MPI_Test" (&mut H, &mut c_int, &mut Status);
}

impl<H: Handle> Calls<H> {
    /// Turns the `code` that `call` returned into a result.
    pub(super) fn check(&self, call: &str, code: c_int) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let (mut text, mut len) = ([0u8; 4096], 0);
        // SAFETY: the text is longer than `MPI_MAX_ERROR_STRING` in either ABI.
        unsafe { (self.error_string)(code, text.as_mut_ptr().cast(), &mut len) };
        let text = String::from_utf8_lossy(text.get(..len as usize).unwrap_or_default());
        // MPICH gives a line for each of its functions, and the cause in the last.
        let text = text.lines().last().unwrap_or_default();
        let message = format!("{call} failed with code {code}: {text}");
        Err(Error::new(ErrorKind::System, message))
    }

    pub(super) fn is_initialized(&self) -> bool {
        let mut flag = 0;
        // SAFETY: this call may be made at any time.
        unsafe { (self.initialized)(&mut flag) };
        flag != 0
    }
}
