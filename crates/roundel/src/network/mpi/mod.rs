//! MPI as the engine between hosts, for a job that an MPI launcher started.

mod abi;
mod guard;
mod imports;
mod library;
mod meetings;
mod requests;
mod session;
mod wire;

pub(crate) use library::identify_mpi;
pub(crate) use session::{check_home, start};

use std::sync::mpsc::{Receiver, channel};

use crate::{Error, Result};

/// Runs `work` on a thread that nothing has to wait for.
fn detach<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<Receiver<T>> {
    let (tell, told) = channel();
    let thread = std::thread::Builder::new().name(name.to_owned());
    let spawned = thread.spawn(move || _ = tell.send(work()));
    (spawned.map(|_| told)).map_err(|cause| Error::from(cause).context("cannot start a thread"))
}
