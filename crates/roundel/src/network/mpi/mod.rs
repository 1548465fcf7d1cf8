//! MPI as the engine between hosts, for a job that an MPI launcher started.

mod abi;
mod library;
mod meetings;
mod receives;
mod session;
mod wire;

pub(crate) use library::identify_mpi;
pub(crate) use session::{check_home, start};
