//! Asks the driver a question in a forked child, so that this process stays as it was.

/// What `question` gives in a child, or `None` if none can be had or it does not answer.
///
/// `question` must call nothing but the driver, since another thread may have held any lock of ours.
#[cfg(target_os = "linux")]
pub(super) fn ask_child(question: impl FnOnce() -> [u32; 3]) -> Option<[u32; 3]> {
    use std::io::{ErrorKind, Read, Write};
    use std::os::unix::net::UnixStream;
    use std::time::{Duration, Instant};

    use rustix::io::retry_on_intr;
    use rustix::process::{
        Pid, Signal, WaitOptions, kill_process, set_parent_process_death_signal, waitpid,
    };

    /// A driver can take several seconds to start on a machine with many GPUs.
    const PATIENCE: Duration = Duration::from_secs(30);

    let (mut ours, mut theirs) = UnixStream::pair().ok()?;
    // SAFETY: the child calls only the driver, which may be started after a fork, and the system. It never
    // returns. If it finds a lock of the driver's held, it is killed below.
    let forked = unsafe { fork_with_signals_blocked() };
    if forked == 0 {
        let _ = set_parent_process_death_signal(Some(Signal::KILL));
        let _ = theirs.write_all(bytemuck::bytes_of(&question()));
        // SAFETY: it runs none of the parent's exit handlers.
        unsafe { libc::_exit(0) };
    }
    drop(theirs);
    let (child, mut answer) = (Pid::from_raw(forked.max(0))?, [0; 3]);
    let deadline = Instant::now() + PATIENCE;
    // `read_exact` would start the time anew after each signal. So short an answer comes in one piece.
    let heard = loop {
        // Setting a timeout of zero fails, which ends the wait.
        let timed = ours.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())));
        match timed.and_then(|()| ours.read(bytemuck::bytes_of_mut(&mut answer))) {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            heard => break heard.ok(),
        }
    };
    if heard.is_none() {
        let _ = kill_process(child, Signal::KILL);
    }
    // This fails only if the program reaps its children itself.
    let _ = retry_on_intr(|| waitpid(Some(child), WaitOptions::empty()));
    (heard == Some(size_of_val(&answer))).then_some(answer)
}

/// A signal for the whole group, such as Ctrl-C, would otherwise run the program's handler in the child too.
///
/// # Safety
/// As for `fork`.
#[cfg(target_os = "linux")]
unsafe fn fork_with_signals_blocked() -> libc::pid_t {
    // SAFETY: a set is plain bytes, the pointers are to locals, and the caller vouches for the child.
    unsafe {
        let (mut all, mut before) = std::mem::zeroed();
        libc::sigfillset(&raw mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const all, &raw mut before);
        let forked = libc::fork();
        if forked != 0 {
            libc::pthread_sigmask(libc::SIG_SETMASK, &raw const before, std::ptr::null_mut());
        }
        forked
    }
}

#[cfg(not(target_os = "linux"))]
pub(super) fn ask_child(_question: impl FnOnce() -> [u32; 3]) -> Option<[u32; 3]> {
    None
}
