//! Asks the driver a question in a forked child, so that this process stays as it was.

/// What `question` gives in a child, or `None` if none can be had or it does not answer.
///
/// `question` must call nothing but the driver, since another thread may have held any lock of ours.
#[cfg(target_os = "linux")]
pub(super) fn ask_child(question: impl FnOnce() -> [u32; 3]) -> Option<[u32; 3]> {
    use std::io::{ErrorKind, Read, Write};
    use std::os::unix::net::UnixStream;
    use std::time::Duration;

    use rustix::io::retry_on_intr;
    use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

    /// A driver can take several seconds to start on a machine with many GPUs.
    const PATIENCE: Duration = Duration::from_secs(30);

    let (mut ours, mut theirs) = UnixStream::pair().ok()?;
    ours.set_read_timeout(Some(PATIENCE)).ok()?;
    // SAFETY: the child calls only the driver, which may be started after a fork, and `write`. It never
    // returns. If it finds a lock of the driver's held, it is killed below.
    let forked = unsafe { libc::fork() };
    if forked == 0 {
        let _ = theirs.write_all(bytemuck::bytes_of(&question()));
        // SAFETY: it runs none of the parent's exit handlers.
        unsafe { libc::_exit(0) };
    }
    drop(theirs);
    let (child, mut answer) = (Pid::from_raw(forked.max(0))?, [0; 3]);
    let heard = ours.read_exact(bytemuck::bytes_of_mut(&mut answer));
    if (heard.as_ref()).is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
        let _ = kill_process(child, Signal::KILL);
    }
    // This fails only if the program reaps its children itself.
    let _ = retry_on_intr(|| waitpid(Some(child), WaitOptions::empty()));
    heard.ok().map(|()| answer)
}

#[cfg(not(target_os = "linux"))]
pub(super) fn ask_child(_question: impl FnOnce() -> [u32; 3]) -> Option<[u32; 3]> {
    None
}
