//! The C interface. `include/roundel_mlir.h` declares it and says what each call does.
//!
//! # Safety
//! A call that takes an object needs the caller to have a reference to it. A call that takes
//! `resume` needs `resume(handle)` to be valid once, later, on any thread. In a task that has outlasted
//! a wait for it, as by resolving its token early, a blocking await may return on another thread: such
//! a task must hold nothing across it that belongs to one thread.

#![expect(missing_docs, clippy::missing_safety_doc, reason = "see above")]

use std::ffi::c_void;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use roundel::__private::foreign::{Continuation, Object};
use roundel::{Error, ErrorKind, Result};

use crate::default_pool::with_spawner;
use crate::raw::{RawGroup, RawToken, RawValue, object};
use crate::{complain, pin};

/// Resumes a coroutine, given its handle.
pub type Resume = Option<unsafe extern "C" fn(handle: *mut c_void)>;

/// Defines each function under its own C name, and [`symbols`] over them all.
macro_rules! c_interface {
    ($(pub $($qualifier:ident)+ ($($parameters:tt)*) $(-> $result:ty)? $body:block)*) => {
        $(c_interface!(@define $($qualifier)+ ($($parameters)*) $(-> $result)? $body);)*

        /// The name and address of every function here, to register with a JIT compiler.
        pub fn symbols() -> Vec<(&'static str, *const c_void)> {
            vec![$(c_interface!(@entry $($qualifier)+)),*]
        }
    };
    // An await may return on another thread, so no caller may keep the address of a thread's local.
    (@define unsafe fn $($rest:tt)*) => { #[unsafe(no_mangle)] #[inline(never)] pub unsafe extern "C" fn $($rest)* };
    (@define fn $($rest:tt)*) => { #[unsafe(no_mangle)] #[inline(never)] pub extern "C" fn $($rest)* };
    (@entry unsafe fn $name:ident) => { c_interface!(@entry fn $name) };
    (@entry fn $name:ident) => { (stringify!($name), $name as *const c_void) };
}

c_interface! {
    pub unsafe fn mlirAsyncRuntimeAddRef(pointer: *mut c_void, count: i64) {
        if let Some((object, count)) = object(pointer).zip(reference_count(count)) {
            // SAFETY: the caller has a reference.
            unsafe { object.add_references(count) }
        }
    }

    pub unsafe fn mlirAsyncRuntimeDropRef(pointer: *mut c_void, count: i64) {
        if let Some((object, count)) = object(pointer).zip(reference_count(count)) {
            // SAFETY: the caller has these references.
            unsafe { object.drop_references(count) }
        }
    }

    pub fn mlirAsyncRuntimeCreateToken() -> RawToken {
        RawToken(Object::new_token().as_ptr())
    }

    pub fn mlirAsyncRuntimeCreateValue(bytes: i64) -> RawValue {
        RawValue(Object::new_value(size(bytes, "a value"), complain).as_ptr())
    }

    pub fn mlirAsyncRuntimeCreateGroup(tokens: i64) -> RawGroup {
        RawGroup(Object::new_group(size(tokens, "a group").inspect_err(|it| complain(it))).as_ptr())
    }

    pub unsafe fn mlirAsyncRuntimeAddTokenToGroup(token: RawToken, group: RawGroup) -> i64 {
        // SAFETY: the caller has a reference to each.
        let add = |(group, token): (Object, Object)| unsafe { group.add(token) }.map_err(complain).ok();
        object(group.0).zip(object(token.0)).and_then(add).map_or(-1, |place| place as i64)
    }

    pub unsafe fn mlirAsyncRuntimeEmplaceToken(token: RawToken) {
        // SAFETY: the caller's promise.
        unsafe { settle(token.0, Ok(())) }
    }

    pub unsafe fn mlirAsyncRuntimeEmplaceValue(value: RawValue) {
        // SAFETY: the caller's promise.
        unsafe { settle(value.0, Ok(())) }
    }

    pub unsafe fn mlirAsyncRuntimeSetTokenError(token: RawToken) {
        // SAFETY: the caller's promise.
        unsafe { settle(token.0, Err(Error::other("compiled code set the token to an error"))) }
    }

    pub unsafe fn mlirAsyncRuntimeSetValueError(value: RawValue) {
        // SAFETY: the caller's promise.
        unsafe { settle(value.0, Err(Error::other("compiled code set the value to an error"))) }
    }

    pub unsafe fn mlirAsyncRuntimeIsTokenError(token: RawToken) -> bool {
        // SAFETY: the caller has a reference.
        object(token.0).is_none_or(|token| unsafe { token.is_resolved() && token.has_error() })
    }

    pub unsafe fn mlirAsyncRuntimeIsValueError(value: RawValue) -> bool {
        // SAFETY: the caller has a reference, and a value is a token too.
        unsafe { mlirAsyncRuntimeIsTokenError(RawToken(value.0)) }
    }

    pub unsafe fn mlirAsyncRuntimeIsGroupError(group: RawGroup) -> bool {
        // SAFETY: the caller has a reference.
        object(group.0).is_none_or(|group| unsafe { group.has_error() })
    }

    pub unsafe fn mlirAsyncRuntimeAwaitToken(token: RawToken) {
        // SAFETY: the caller's promise.
        unsafe { wait(token.0) }
    }

    pub unsafe fn mlirAsyncRuntimeAwaitValue(value: RawValue) {
        // SAFETY: the caller's promise.
        unsafe { wait(value.0) }
    }

    pub unsafe fn mlirAsyncRuntimeAwaitAllInGroup(group: RawGroup) {
        // SAFETY: the caller's promise.
        unsafe { wait(group.0) }
    }

    pub unsafe fn mlirAsyncRuntimeGetValueStorage(value: RawValue) -> *mut c_void {
        // SAFETY: the caller has a reference, and has awaited a value that is not its own.
        object(value.0).map_or(std::ptr::null_mut(), |value| unsafe { value.storage() }.cast())
    }

    pub unsafe fn mlirAsyncRuntimeExecute(handle: *mut c_void, resume: Resume) {
        // SAFETY: the caller's promise.
        unsafe { execute(None, handle, resume) }
    }

    pub unsafe fn mlirAsyncRuntimeAwaitTokenAndExecute(token: RawToken, handle: *mut c_void, resume: Resume) {
        // SAFETY: the caller's promise.
        unsafe { execute(object(token.0), handle, resume) }
    }

    pub unsafe fn mlirAsyncRuntimeAwaitValueAndExecute(value: RawValue, handle: *mut c_void, resume: Resume) {
        // SAFETY: the caller's promise.
        unsafe { execute(object(value.0), handle, resume) }
    }

    pub unsafe fn mlirAsyncRuntimeAwaitAllInGroupAndExecute(group: RawGroup, handle: *mut c_void, resume: Resume) {
        // SAFETY: the caller's promise.
        unsafe { execute(object(group.0), handle, resume) }
    }

    // LLVM spells it so.
    pub fn mlirAsyncRuntimGetNumWorkerThreads() -> i64 {
        with_spawner(|spawner| spawner.worker_count()) as i64
    }

    pub fn mlirAsyncRuntimePrintCurrentThreadId() {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        thread_local!(static ID: u64 = NEXT.fetch_add(1, Relaxed));
        // SAFETY: the format fits its argument. C's buffer keeps this in order with the program's prints.
        unsafe { libc::printf(c"Current thread id: %llu\n".as_ptr(), ID.with(|id| *id)) };
    }
}

#[inline]
fn reference_count(count: i64) -> Option<usize> {
    let positive = usize::try_from(count).ok().filter(|&count| count > 0);
    if positive.is_none() {
        complain(format_args!(
            "expected a positive count of references, found {count}"
        ));
    }
    positive
}

#[inline]
fn size(size: i64, of: &str) -> Result<usize> {
    let negative = |_| {
        Error::new(
            ErrorKind::InvalidArgument,
            format!("{of} cannot have size {size}"),
        )
    };
    usize::try_from(size).map_err(negative)
}

#[inline]
unsafe fn settle(pointer: *mut c_void, outcome: Result<()>) {
    // SAFETY: a pending object has a reference kept for this, and otherwise the caller has one.
    if object(pointer).is_some_and(|object| !unsafe { object.settle(outcome) }) {
        complain("a token or value was resolved twice, or by code that does not own it: ignored");
    }
}

#[inline]
unsafe fn wait(pointer: *mut c_void) {
    if let Some(object) = object(pointer) {
        // SAFETY: the caller has a reference.
        unsafe { object.wait() }
    }
}

#[inline]
unsafe fn execute(after: Option<Object>, handle: *mut c_void, resume: Resume) {
    let Some(resume) = resume else {
        return complain("expected a function to resume, found a null pointer");
    };
    pin::keep_mapped(resume as *const c_void);
    with_spawner(|spawner| {
        // SAFETY: the caller vouches for the call, and has a reference to the object.
        unsafe {
            let continuation = Continuation::new(handle, resume, spawner);
            match after {
                Some(object) => object.then(continuation),
                None => continuation.start(),
            }
        }
    });
}
