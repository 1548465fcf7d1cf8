//! Lets a forked child make pools and cells of its own, and keeps it out of its parent's pools.
//!
//! Two tables are shared by the whole process. If another thread held the lock of one at a fork, the
//! child would find it held for ever. So the thread that forks holds them all meanwhile.

/// Call it before taking one of those locks.
pub(super) fn guard_shared_tables() {
    #[cfg(all(target_os = "linux", not(any(roundel_loom, miri))))]
    linux::install();
}

#[cfg(all(target_os = "linux", not(any(roundel_loom, miri))))]
mod linux {
    use std::any::Any;
    use std::cell::Cell;
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::Relaxed;

    use crate::task::{pool, recycle};

    thread_local! {
        static HELD: Cell<Option<Box<dyn Any>>> = const { Cell::new(None) };
    }

    fn lock_all() -> Box<dyn Any> {
        let pools = pool::directory::pools();
        let depots: [_; recycle::CLASSES] = std::array::from_fn(recycle::depot);
        Box::new((pools, depots))
    }

    extern "C" fn before() {
        let _ = HELD.try_with(|held| held.set(Some(lock_all())));
    }

    extern "C" fn after() {
        let _ = HELD.try_with(Cell::take);
    }

    extern "C" fn in_child() {
        after();
        pool::forget_inherited();
    }

    pub(super) fn install() {
        static INSTALLED: AtomicBool = AtomicBool::new(false);
        if !INSTALLED.load(Relaxed) && !INSTALLED.swap(true, Relaxed) {
            // SAFETY: the handlers do not unwind, and no thread forks while it has one of the locks.
            unsafe { libc::pthread_atfork(Some(before), Some(after), Some(in_child)) };
        }
    }

    #[cfg(test)]
    mod tests {
        use std::sync::mpsc;
        use std::time::Duration;

        use super::*;

        #[test]
        fn a_child_finds_the_tables_unlocked() {
            let (locked, holder_has_them) = mpsc::channel();
            let holder = std::thread::spawn(move || {
                let _guards = lock_all();
                locked.send(()).unwrap();
                std::thread::sleep(Duration::from_millis(100));
            });
            holder_has_them.recv().unwrap();
            let mut status = -1;
            // SAFETY: the child only takes those locks and exits, or is ended by its alarm.
            unsafe {
                let child = libc::fork();
                if child == 0 {
                    libc::alarm(30);
                    drop(lock_all());
                    libc::_exit(0);
                }
                libc::waitpid(child, &raw mut status, 0);
            }
            holder.join().unwrap();
            assert_eq!(status, 0);
        }
    }
}
