//! The pool for compiled code that is not inside a runtime: started at first use, ended at exit.

use std::ffi::OsString;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use roundel::__private::prelude::*;
use roundel::__private::{PerProcess, foreign};
use roundel::task::{Executor, Job, Pool, Spawner};
use roundel::{Error, Result};

use crate::{complain, pin};

const THREADS: &str = "ROUNDEL_THREADS";

/// A forked child starts a pool of its own.
static SPAWNER: PerProcess<OnceLock<Spawner>> = PerProcess::new();
static POOL: PerProcess<Mutex<Option<Arc<Pool>>>> = PerProcess::new();

/// Lets `use_it` have the thread's current spawner, or else the default pool's.
#[inline]
pub(crate) fn with_spawner<T>(use_it: impl FnOnce(&Spawner) -> T) -> T {
    Spawner::with_current(|current| {
        use_it(current.unwrap_or_else(|| SPAWNER.get().get_or_init(start)))
    })
}

fn start() -> Spawner {
    let configured =
        configured_pool(std::env::var_os(THREADS).unwrap_or_default()).or_else(|error| {
            complain(format_args!("{error}; using the default number of workers"));
            Pool::builder().build()
        });
    let pool = match configured {
        Ok(pool) => pool,
        Err(error) => {
            complain(format_args!(
                "{error}; tasks will run on the threads that start them"
            ));
            return Spawner::new(OnTheSpot);
        }
    };
    let spawner = pool.spawner().clone();
    *lock() = Some(pool.into());
    pin::keep_mapped(at_exit as *const _);
    // SAFETY: this library has just been pinned, so the handler stays mapped.
    unsafe { libc::atexit(at_exit) };
    spawner
}

fn configured_pool(text: OsString) -> Result<Pool> {
    if text.is_empty() {
        return Pool::builder().build();
    }
    let workers = text.to_str().and_then(|text| text.trim().parse().ok());
    let workers = workers.ok_or_else(|| Error::other(format!("expected a number, found {text:?}")));
    let pool = workers.and_then(|workers| Pool::builder().workers(workers).build());
    pool.map_err(|error| error.context(THREADS))
}

struct OnTheSpot;

impl Executor for OnTheSpot {
    fn execute(&self, job: Job) {
        job.run();
    }
}

fn lock() -> MutexGuard<'static, Option<Arc<Pool>>> {
    POOL.get().lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits for the tasks that can still finish. Says whether that was all of them.
pub(crate) fn drain() -> bool {
    let pool = lock().clone();
    pool.is_some_and(|pool| foreign::drain(&pool))
}

/// Tasks that are blocked for good are left where they are, and the threads with them.
extern "C" fn at_exit() {
    if drain() {
        let pool = lock().take();
        drop(pool);
        // The deques keep a record of each thread. Those of the workers that have just ended are
        // reachable only through tagged pointers until this, which leak checkers report.
        crossbeam_epoch::pin().flush();
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::os::unix::ffi::OsStringExt;

    use super::*;

    /// Digits between spaces, with or without a plus.
    fn model(bytes: &[u8]) -> Option<u32> {
        let text = str::from_utf8(bytes).ok()?.trim();
        let mut digits = text.strip_prefix('+').unwrap_or(text).chars();
        let add =
            |number: u32, digit: char| number.checked_mul(10)?.checked_add(digit.to_digit(10)?);
        digits.try_fold(0, add).filter(|it| (1..=4096).contains(it))
    }

    #[test]
    fn fuzz_any_setting_gives_its_workers_or_an_error_that_names_it() {
        let snags = "0|0|1|2|7| |\n|+|-|.|x|\u{2003}|\u{663}|\x1b[2J|4097|18446744073709551617";
        let snags: Vec<_> = snags
            .split('|')
            .map(str::as_bytes)
            .chain([&[0xff][..]])
            .collect();
        let (mut random, mut accepted) = (fastrand::Rng::with_seed(0), 0);
        for _ in 0..2000 {
            let parts = (0..random.usize(1..4)).map(|_| *random.choice(&snags).unwrap());
            let bytes = parts.collect::<Vec<_>>().concat();
            let expected = model(&bytes);
            if expected.is_some_and(|workers| workers > 27) {
                continue;
            }
            match (configured_pool(OsString::from_vec(bytes.clone())), expected) {
                (Ok(pool), Some(workers)) => {
                    assert!(format!("{pool:?}").contains(&format!("workers: {workers},")));
                    accepted += 1;
                }
                (Err(error), None) => {
                    let message = error.to_string();
                    assert!(message.starts_with(THREADS), "{message}");
                    assert!(!message.contains(char::is_control), "{message:?}");
                }
                outcome => panic!("{bytes:?} gave {outcome:?}"),
            }
        }
        assert!(accepted > 100, "{accepted}");
    }
}
