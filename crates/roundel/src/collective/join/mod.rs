//! Launchers, and how the processes of a job find each other.

mod job_id;
pub(crate) mod launcher;

pub use job_id::JobId;

#[cfg(target_os = "linux")]
pub(crate) mod door;
#[cfg(target_os = "linux")]
pub(crate) mod file;
#[cfg(target_os = "linux")]
pub(crate) mod guest;
#[cfg(target_os = "linux")]
pub(crate) mod handshake;
#[cfg(target_os = "linux")]
pub(crate) mod hosts;
#[cfg(target_os = "linux")]
pub(crate) mod limits;
#[cfg(target_os = "linux")]
pub(crate) mod listener;
#[cfg(target_os = "linux")]
pub(crate) mod wire;
