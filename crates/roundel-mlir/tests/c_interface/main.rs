//! The C interface, called as compiled code calls it.

#![expect(
    clippy::undocumented_unsafe_blocks,
    reason = "every block plays the part of C code"
)]

mod embedding;
mod inline;
mod objects;
mod tasks;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ffi::c_void;

use roundel_mlir::abi::*;
use roundel_mlir::{RawToken, RawValue};

/// A closure as a handle and the function that resumes it.
fn coroutine<F: FnOnce() + Send + 'static>(body: F) -> (*mut c_void, Resume) {
    unsafe extern "C" fn resume<F: FnOnce()>(handle: *mut c_void) {
        let body = unsafe { Box::from_raw(handle.cast::<F>()) };
        body();
    }
    (Box::into_raw(Box::new(body)).cast(), Some(resume::<F>))
}

fn execute(body: impl FnOnce() + Send + 'static) {
    let (handle, resume) = coroutine(body);
    unsafe { mlirAsyncRuntimeExecute(handle, resume) }
}

fn after(token: RawToken, body: impl FnOnce() + Send + 'static) {
    let (handle, resume) = coroutine(body);
    unsafe { mlirAsyncRuntimeAwaitTokenAndExecute(token, handle, resume) }
}

/// What `async.execute` compiles to.
fn launch(body: impl FnOnce() + Send + 'static) -> RawToken {
    let token = mlirAsyncRuntimeCreateToken();
    execute(move || {
        body();
        unsafe { mlirAsyncRuntimeEmplaceToken(token) }
    });
    token
}

/// Awaits `token`, drops a reference, and says whether it failed.
fn join(token: RawToken) -> bool {
    unsafe {
        mlirAsyncRuntimeAwaitToken(token);
        let failed = mlirAsyncRuntimeIsTokenError(token);
        mlirAsyncRuntimeDropRef(token.as_ptr(), 1);
        failed
    }
}

unsafe fn bytes<'a>(value: RawValue, len: usize) -> &'a mut [u8] {
    unsafe { std::slice::from_raw_parts_mut(mlirAsyncRuntimeGetValueStorage(value).cast(), len) }
}

thread_local! {
    /// Bytes allocated by this thread, less those that it freed.
    static BALANCE: Cell<isize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        BALANCE.set(BALANCE.get().wrapping_add_unsigned(layout.size()));
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        BALANCE.set(BALANCE.get().wrapping_sub_unsigned(layout.size()));
        unsafe { System.dealloc(block, layout) }
    }
}
