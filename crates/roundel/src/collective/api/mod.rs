//! The methods of [`Communicator`].

mod buffers;
mod communicator;
mod groups;
mod joining;
#[cfg(target_os = "linux")]
pub(crate) mod processes;
mod receives;
mod started;
mod subdivide;

pub use communicator::Communicator;
pub use joining::CommunicatorBuilder;
pub use receives::PostedReceive;
