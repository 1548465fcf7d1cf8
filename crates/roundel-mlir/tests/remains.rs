//! What is left when a continuation has run, or when the process exits.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::c_void;
use std::process::{Command, Stdio};
use std::ptr::null_mut;
use std::sync::Barrier;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicIsize, AtomicUsize};
use std::time::{Duration, Instant};

use roundel::task::{Pool, Token, spawn};
use roundel_mlir::abi::*;

struct Counting;

static LIVE_BLOCKS: AtomicIsize = AtomicIsize::new(0);

// SAFETY: it only passes the calls on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE_BLOCKS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        LIVE_BLOCKS.fetch_sub(1, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_continuation_with_no_token_of_its_own_frees_what_it_awaited() {
    const ROUNDS: usize = 100_000;
    static RESUMED: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn resume(_: *mut c_void) {
        RESUMED.fetch_add(1, Relaxed);
    }
    let before = LIVE_BLOCKS.load(Relaxed);
    let pool = Pool::builder().workers(1).build().unwrap();
    for _ in 0..ROUNDS {
        // SAFETY: the token is used while this has a reference, and `resume` needs no handle.
        pool.spawner().enter(|| unsafe {
            let token = mlirAsyncRuntimeCreateToken();
            mlirAsyncRuntimeAwaitTokenAndExecute(token, null_mut(), Some(resume));
            mlirAsyncRuntimeEmplaceToken(token);
            mlirAsyncRuntimeDropRef(token.as_ptr(), 1);
        });
    }
    drop(pool);
    assert_eq!(RESUMED.load(Relaxed), ROUNDS);
    // Some thousands of freed nodes are kept for reuse.
    let kept = LIVE_BLOCKS.load(Relaxed) - before;
    assert!(kept < ROUNDS as isize / 2, "{kept} blocks are left");
}

/// Runs `body` in a process of its own, by running `test` again there, and gives its exit code.
fn exit_code_of(test: &str, body: fn()) -> Option<i32> {
    const CHILD: &str = "ROUNDEL_TEST_CHILD";
    if std::env::var_os(CHILD).is_some() {
        body();
        std::process::exit(0);
    }
    let mut child = (Command::new(std::env::current_exe().unwrap()).args(["--exact", test]))
        .envs([(CHILD, "1"), ("ROUNDEL_THREADS", "1")])
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    let give_up = Instant::now() + Duration::from_secs(60);
    while child.try_wait().unwrap().is_none() {
        if Instant::now() > give_up {
            child.kill().unwrap();
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    child.wait().unwrap().code()
}

#[test]
fn a_task_can_exit_the_process() {
    extern "C" fn exit(_: *mut c_void) {
        std::process::exit(3);
    }
    // SAFETY: `exit` needs no handle.
    let on_a_worker = || unsafe {
        mlirAsyncRuntimeExecute(null_mut(), Some(exit));
        mlirAsyncRuntimeAwaitToken(mlirAsyncRuntimeCreateToken());
    };
    let code = exit_code_of("a_task_can_exit_the_process", on_a_worker);
    assert_eq!(code, Some(3));
}

#[test]
#[cfg_attr(roundel_asan, ignore = "the leak check sees only the stack that exits")]
fn a_task_that_its_waiter_runs_can_exit_the_process() {
    static HELD: Barrier = Barrier::new(2);
    extern "C" fn hold_the_worker(_: *mut c_void) {
        HELD.wait();
        HELD.wait();
    }
    extern "C" fn exit(_: *mut c_void) {
        std::process::exit(3);
    }
    // SAFETY: neither task needs a handle, and the token has a reference.
    let on_its_waiter = || unsafe {
        mlirAsyncRuntimeExecute(null_mut(), Some(hold_the_worker));
        HELD.wait();
        let token = mlirAsyncRuntimeCreateToken();
        mlirAsyncRuntimeExecute(null_mut(), Some(exit));
        mlirAsyncRuntimeAwaitToken(token);
    };
    let test = "a_task_that_its_waiter_runs_can_exit_the_process";
    assert_eq!(exit_code_of(test, on_its_waiter), Some(3));
}

#[test]
fn exit_leaves_a_task_that_is_blocked_inside_its_waiter() {
    static STARTED: Barrier = Barrier::new(2);
    extern "C" fn outer(_: *mut c_void) {
        let inner = spawn(|| {
            let (_resolver, never) = Token::pending();
            STARTED.wait();
            never.wait()
        });
        inner.wait().unwrap();
    }
    let test = "exit_leaves_a_task_that_is_blocked_inside_its_waiter";
    let code = exit_code_of(test, || {
        // SAFETY: `outer` needs no handle.
        unsafe { mlirAsyncRuntimeExecute(null_mut(), Some(outer)) };
        STARTED.wait();
    });
    assert_eq!(code, Some(0));
}
